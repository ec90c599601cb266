# What `execubench run` does unless told otherwise: under three minutes on two cores.
models: [default]
workloads:
  # Five launches, since a median gets its interval from five jobs up.
  - {name: speed, prompt_tokens: [128, 512], steps: [64], rows: 2, replicates: 5}
  - smoke
  # A taste of each. So few rows give wide intervals; the `quality` plan has more.
  - {name: gsm8k, rows: 5}
  - {name: ifeval, rows: 3}
  - {name: "bfcl:simple_python", rows: 4, tool_format: prompted}
