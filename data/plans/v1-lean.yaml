# v1's models, phones and rows. Phones that compute the same bits share their quality scores: see docs/sharing.md.
# Run `execubench run p1 --track fingerprints` first. Add a ceiling to run it.
share_quality: true
models:
  - LFM2.5-1.2B-Instruct@8k
  - LFM2.5-1.2B-Instruct-heretic@8k
  - LFM2.5-2.6B@8k
  - LFM2.5-2.6B-heretic@8k
  - Qwen3-0.6B@8k
  - Qwen3-1.7B@8k
  - Qwen3-4B@8k
  - Qwen3-4B-Instruct-2507@8k
  - Qwen2.5-0.5B-Instruct@8k
  - Qwen2.5-1.5B-Instruct@8k
  - Qwen2.5-3B-Instruct@8k
  - Qwen2.5-Math-1.5B-Instruct@8k
  - Llama-3.2-1B-Instruct@8k
  - Llama-3.2-3B-Instruct@8k
  - SmolLM2-135M-Instruct@8k
  - SmolLM2-360M-Instruct@8k
devices: [farm:s25-ultra, farm:pixel-10]
workloads: [speed]
farm: {campaign: v1-lean}
tracks:
  - name: quality
    devices: farm:tier-a
    workloads:
      - {name: gsm8k, rows: 300}
      - {name: ifeval, rows: 300}
      - {name: multi-if, rows: 100}
      - {name: bfcl, rows: 60}
      - {name: retrievalqa, rows: 250}
    assume: {generations: 2800}
  - name: agreement
    devices: [farm:tier-a+, farm:tier-b, farm:tier-c]
    workloads:
      - {name: gsm8k, rows: 40}
      - {name: ifeval, rows: 40}
      - {name: multi-if, rows: 40}
      - {name: "bfcl:simple_python", rows: 40}
      - {name: "retrievalqa:context", rows: 40}
    assume: {generations: 300}
  - name: speed
    devices: farm:all
    assume: {minutes: 15}
  - name: window-sweep
    models:
      - SmolLM2-135M-Instruct@2k
      - SmolLM2-135M-Instruct@4k
      - SmolLM2-135M-Instruct@8k
      - SmolLM2-135M-Instruct@16k
      - SmolLM2-135M-Instruct@32k
      - Qwen3-1.7B@2k
      - Qwen3-1.7B@4k
      - Qwen3-1.7B@8k
      - Qwen3-1.7B@16k
      - Qwen3-1.7B@32k
      - LFM2.5-1.2B-Instruct@2k
      - LFM2.5-1.2B-Instruct@4k
      - LFM2.5-1.2B-Instruct@8k
      - LFM2.5-1.2B-Instruct@16k
      - LFM2.5-1.2B-Instruct@32k
    assume: {minutes: 15}
  - name: long-context
    models: [
      LFM2.5-1.2B-Instruct@8k, LFM2.5-1.2B-Instruct@largest,
      LFM2.5-1.2B-Instruct-heretic@8k, LFM2.5-1.2B-Instruct-heretic@largest,
      LFM2.5-2.6B@8k, LFM2.5-2.6B@largest,
      LFM2.5-2.6B-heretic@8k, LFM2.5-2.6B-heretic@largest,
      Qwen3-0.6B@8k, Qwen3-0.6B@largest,
      Qwen3-1.7B@8k, Qwen3-1.7B@largest,
      Qwen3-4B@8k, Qwen3-4B@largest,
      Qwen3-4B-Instruct-2507@8k, Qwen3-4B-Instruct-2507@largest,
      Qwen2.5-0.5B-Instruct@8k, Qwen2.5-0.5B-Instruct@largest,
      Qwen2.5-1.5B-Instruct@8k, Qwen2.5-1.5B-Instruct@largest,
      Qwen2.5-3B-Instruct@8k, Qwen2.5-3B-Instruct@largest,
      Qwen2.5-Math-1.5B-Instruct@8k, Qwen2.5-Math-1.5B-Instruct@largest,
      Llama-3.2-1B-Instruct@8k, Llama-3.2-1B-Instruct@largest,
      Llama-3.2-3B-Instruct@8k, Llama-3.2-3B-Instruct@largest,
      SmolLM2-135M-Instruct@8k, SmolLM2-135M-Instruct@largest,
      SmolLM2-360M-Instruct@8k, SmolLM2-360M-Instruct@largest,
    ]
    workloads: [long-context]
    assume: {minutes: 20}
