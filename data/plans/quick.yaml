# What `execubench run` does unless told otherwise: a few minutes on two cores.
models: [default]
workloads:
  # Five launches, since a median gets its interval from five jobs up.
  - {name: speed, prompt_tokens: [128, 512], steps: [64], rows: 2, replicates: 5}
  - smoke
  - {name: gsm8k, rows: 8}
