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
    plan:
      models:
      - model: default
      workloads:
      - name: speed
        rows: 2
        replicates: 5
        prompt_tokens:
        - 128
        - 512
        steps:
        - 64
      - name: smoke
      - name: gsm8k
        rows: 5
      - name: ifeval
        rows: 3
      - name: bfcl:simple_python
        rows: 4
        tool_format: prompted
  schedules: []
- name: compare
  entrypoint: execubench.flows.compare.compare
  work_pool:
    name: execubench
  parameters:
    store: '{{ $EXECUBENCH_STORE }}'
    plan:
      a: {}
      b: {}
      models:
      - model: default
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
