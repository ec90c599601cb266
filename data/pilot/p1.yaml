# A checkup and eight experiments to run before a campaign. `execubench pilot check p1` says what still blocks it.
models: [SmolLM2-135M-Instruct@8k]
devices: farm:tier-a
workloads:
  - {name: speed, prompt_tokens: [128, 512], steps: [64], rows: 5}
max_device_minutes: 1100
farm: {campaign: p1}
tracks:
  # Run these first, with `--track checkup`. They are the jobs of `execubench checkup`, on tiny models.
  - name: checkup-aar
    models: &tiny ../self_test/tiny.pte
    workloads: &short [{name: speed, prompt_tokens: [32], steps: [64], rows: 5}]
    protocol: &at-once {cooldown: never}
  - {name: checkup-builtin, models: *tiny, workloads: *short, protocol: *at-once, engine: builtin}
  - {name: checkup-gpu, models: ../self_test/vulkan.pte, workloads: [{name: tensor, rows: 2}], protocol: *at-once}
  - {name: checkup-sustained, models: *tiny, workloads: [{name: sustained, minutes: 0.25}], protocol: *at-once}

  # Run this next, with `--track fingerprints`. Do the phones compute the same bits, and do those that do give the same
  # replies? v1-lean assumes both. The results list the classes, and how many replies differ between any two phones.
  - name: fingerprints
    devices: farm:all
    workloads: [fingerprint, {name: smoke, rows: 5}]
  # 1. Does the engine meet the contract?
  - name: contract
    workloads: [contract]
  # 2. Does fixed-performance mode steady the speeds?
  - name: fixed-performance-off
    models: &both [SmolLM2-135M-Instruct@8k, Qwen3-1.7B@8k]
  - name: fixed-performance-on
    models: *both
    protocol: {fixed_performance: true}
  # 3. How far do units of one model differ? Each replicate is a run, and most runs get another unit.
  - name: units
    replicates: 3
  # 4. Does a phone say the same twice? Compare `text_sha256` in the two jobs' scores.parquet.
  - name: determinism
    models: [Qwen3-1.7B@8k]
    devices: [farm:s25-ultra, farm:pixel-10]
    workloads: [smoke]
    replicates: 2
  # 5. What does sampling cost? These share a unit with the 250 ms of fixed-performance-off.
  - name: sampling-1s
    devices: farm:s25-ultra
    protocol: {sample_period_ms: 1000}
  - name: sampling-off
    devices: farm:s25-ultra
    protocol: {sample_period_ms: null}
  # 6. What survives a job that Device Farm ends at its time limit?
  - name: time-limit
    devices: farm:pixel-10
    workloads: [{name: speed, rows: 100}]
    protocol: {killed_after_minutes: 5}
  # 7. How far is the built-in engine from the library that apps ship? fixed-performance-off has the latter's speeds.
  - name: engines
    models: *both
    engine: builtin
