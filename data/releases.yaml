# Facts about each earlier release, by which `verify` checks what it wrote. Add an entry when the version is raised.
#   grading: the version of its grading rules
#   page:    the hash of a run's page without its figures, from `verification.checker.page_parts`
#   fields:  the fields that it wrote for each kind of object. Its results need no others.
#   wording: words of today's formulas, each with those that it had in their place
#   lacks:   pages that it did not write
"0.2.0":
  lacks: [index.html]
  wording:
    "; with a picture or a clip, / prefill_ms": ""
    "the job's highest hwm_kib or rss_kib + swap_kib, / 1024":
      "the job's highest hwm_kib (or rss_kib, where there is none), / 1024"
    "(the job's highest hwm_kib or rss_kib + swap_kib - load.baseline_rss_kib of job.json) / 1024":
      "(the job's highest hwm_kib - load.baseline_rss_kib of job.json) / 1024"
  grading: 2
  page: 48e03a2d69b4421a07f79aaff8a0c73636a47228820e09a63b8389477b74f337
  fields:
    Summary: format_version run_id created execubench pages_sha256 analysis_sha256 grading median_method precision label
      plan_limits sources rejected models devices cells agreements best_threads against_references profiles
    Agreement: a b metric rows texts_differ verdicts_differ difference
    BestThreads: cells metric best candidates
    Cell: model device executorch workload id bucket state reason kind max_tokens key dataset rows_planned rows_finished
      ineligible jobs units days caveats flags left_out outputs worst_rows headline metrics fingerprint shared_from
    CellKey: model_sha256 data_sha256 tokenizer_sha256 chat_template_sha256 device_id workload bucket dataset_sha256
      method_sha256 protocol_sha256 runtime
    CellProfile: stage repetitions total_ms undelegated_share operators shapes delegate_calls cell
    ClockDomain: name cpus min_khz max_khz governor source
    Core: cpu implementer part design core_class max_khz source
    DatasetIdentity: name sha256 origin licence
    DeviceRecord: format_version id kind model os os_version fingerprint_sha256 unit facts cores clock_domains
      npu_libraries temperatures
    Estimate: value reason n interval
    Fact: value provenance source
    Interval: low high method
    MemoryPrediction: peak_bytes lower_bound_bytes terms reason
    Metric: value reason n interval statistic unit better provenance percentiles by_job unflagged
    ModelIdentity: name origin sha256 bytes tokenizer_sha256 chat_template_sha256 window data_sha256 data_bytes backends
      memory kv_cache
    PlanLimits: max_memory_mib max_first_token_ms min_decode_tps min_score enforce
    ProfileRow: name calls ms share
    RuntimeIdentity: executorch executorch_declared torch engine engine_version engine_sha256 threads timing_source
      cache_mode environment backend_options
    SharedFrom: cell device fingerprint audit_jobs audited_rows
    Temperature: name type celsius status
    Grid: format_version run_id created jobs gaps limits references precision label plan_limits
    Gap: model device executorch workload state reason bucket ineligible
    GridJob: model device executorch workload job_id replicate origin
    Limit: model device executorch workload metric at_most
    ComparisonResults: format_version run_id created execubench pages_sha256 a b paired margin margins require_identical
      grading models
    AccuracyChange: name a b texts_differ change
    ArmFigures: runtime launches median_ms load_ms memory_mib memory_range_mib file_bytes settings error
    ComparisonRow: model device measured_as verdict reason fails_in evidence_lost pairs ratio log_ratio_sd stages design
      gates a b memory outputs accuracy operators flagged_launches contended_launches stand_in folder manifest_sha256
    Gate: name verdict margin finding
    Margins: prefill decode memory accuracy outputs size
    OperatorChange: stage name a_calls b_calls a_ms b_ms
    Outputs: state detail largest_difference new_not_finite first_difference
    Ratio: value low high
    TokenDifference: row token characters
    Publication: format_version run_id execubench pages_sha256 withheld scrubbed files
    PublishedFile: path bytes sha256 source source_sha256
    Conditions: allowed_cpus clock_domains screen power low_power_mode sampled_by_commands
    Load: load_ms baseline_rss_kib baseline_footprint_kib
    MetricHistory: format_version runs series
    Series: model device workload bucket max_tokens threads engine metric unit points
    Point: run created label executorch model_sha256 value low high n contended change before causes
    row of cells: cell model device executorch workload bucket state metric value low high unit statistic
      interval_method better provenance reason n jobs units days threads unflagged_n unflagged_value p25 p50 p75 p95 p99
      device_id timing_source model_sha256 dataset_sha256 protocol_sha256 measured_on fingerprint date run label kind
      median_of_jobs
    row of data/requests: job_id model device line step started_ns first_sample_line last_sample_line flags outputs
      workload bucket row status finish_reason left_out ttft_ms prefill_tps decode_tps latency_ms launch_peak_mib
      client_ttft_ms e2e_ms longest_gap_ms prompt_tokens decode_steps rss_mean_mib rss_mib anon_mib file_mib swap_mib
      pss_mib soc_c skin_c battery_c thermal_status other_load_cores core_wait_share clock_mhz
    row of data/scores: job_id model device lines hits of workload bucket row cluster metric unscored detail text_sha256
    row of requests: line step started_ns first_sample_line last_sample_line flags outputs workload bucket row status
      finish_reason left_out ttft_ms prefill_tps decode_tps latency_ms launch_peak_mib client_ttft_ms e2e_ms
      longest_gap_ms prompt_tokens decode_steps rss_mean_mib rss_mib anon_mib file_mib swap_mib pss_mib soc_c skin_c
      battery_c thermal_status other_load_cores core_wait_share clock_mhz
    page: run date answer cells texts jobs rejected models devices sections legend raw history
    page.answer: title columns rows has_limits warnings problems remarks
    page.answer.columns: name label is_score unit better
    page.answer.rows: model device setting state threads limits meets_limits cells figures
    page.answer.rows.figures.*: cell metric text mark
    page.cells: model device executorch workload id bucket state reason kind max_tokens dataset rows_planned
      rows_finished jobs units days caveats flags left_out worst_rows headline fingerprint shared_from setting notes
      metrics label cap peak short_setting further recorded_workload device_id protocol
    page.cells.metrics.*: text value range n statistic unit provenance interval unflagged reason formula from
    page.jobs.*: model device executorch workload job_id replicate state failure sha256 view
    page.jobs.*.sha256: job.json requests.jsonl samples.jsonl server.log
    page.jobs.*.view: facts memory curves speeds observations conversations formulas log requests.jsonl samples.jsonl
    page.jobs.*.view.facts: state failure started runtime load conditions missing_sensors
    page.jobs.*.view.memory.terms: tables constants planned packed_weights tokenizer loading running
    page.jobs.*.view.curves: rss_kib soc_c skin_c battery_c clock_mhz ceiling_mhz
    page.jobs.*.view.speeds: decode_tps prefill_tps latency_ms
    page.jobs.*.view.conversations: cell work row lines has_text verdict expected why scores flags
    page.models: name origin sha256 bytes tokenizer_sha256 chat_template_sha256 window data_sha256 data_bytes backends
      kv_cache
    page.devices: id kind model os os_version facts
    page.history: model device workload bucket threads engine unit subject points
    page.history.points: run created label executorch model_sha256 value low high n contended change before causes said
