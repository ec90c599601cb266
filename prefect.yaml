# For `prefect deploy --all`; deployments/README.md says how. Written by `make schemas`.
name: execubench
pull: []
deployments:
- name: measure
  entrypoint: execubench.flows.short_forms.measure
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
  schedules: []
- name: compare-builds
  entrypoint: execubench.flows.short_forms.compare_builds
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
  schedules: []
- name: benchmark
  entrypoint: execubench.flows.benchmark.benchmark
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
    plan: "# What `execubench run` does unless told otherwise: under three minutes\
      \ on two cores.\nmodels: [default]\nworkloads:\n  # Five launches, since a median\
      \ gets its interval from five jobs up.\n  - {name: speed, prompt_tokens: [128,\
      \ 512], steps: [64], rows: 2, replicates: 5}\n  - smoke\n  # A taste of each.\
      \ So few rows give wide intervals; the `quality` plan has more.\n  - {name:\
      \ gsm8k, rows: 5}\n  - {name: ifeval, rows: 3}\n  - {name: \"bfcl:simple_python\"\
      , rows: 4, tool_format: prompted}\n"
  schedules: []
- name: compare
  entrypoint: execubench.flows.compare.compare
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
    plan: 'a: threads=1

      b: threads=2

      models: [default]

      '
  schedules: []
- name: probe
  entrypoint: execubench.flows.upkeep.probe
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
  schedules: []
- name: pull
  entrypoint: execubench.flows.upkeep.pull
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
  schedules: []
- name: report
  entrypoint: execubench.flows.upkeep.report
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
  schedules: []
- name: reconcile
  entrypoint: execubench.flows.upkeep.reconcile
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
  schedules: []
- name: nightly-scan
  entrypoint: execubench.flows.nightly.nightly_scan
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
    organisation: experimentalmachines
    benchmark_new: false
  schedules:
  - cron: 17 3 * * *
    timezone: UTC
