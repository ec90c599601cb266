# What `publish` may pass on. Whatever is not named here stays behind, and a test fails until a new field is named.

# Of a job's folder. A log leaves only with a job that has nothing private.
files: [job.json, requests.jsonl, samples.jsonl, energy.jsonl, profile.json, "*.etdump", "probe/*", "outputs/*.bin",
  server.log]

# Under any other licence, a dataset's text is withheld.
licences: [MIT, Apache-2.0, public domain]
# Rows of tensors have this in place of a licence, and only these keys of their data leave.
tensors_licence: "none: only hashed"
tensor_data: [method, executions, inputs, outputs, profile, turn, warm_up, reset, label, answer, gives_labels, expected]

# execubench names these workloads' rows.
own_ids: [speed, tensor, sustained, smoke, fidelity, long-context, fingerprint, contract, bfcl]
# These keep their ids if the dataset is a known copy. The rows of any other workload are the user's.
dataset_ids: [gsm8k, ifeval, multi-if, retrievalqa]

# Each record's fields, by the rule under which they leave. `publish/withholding.py` has the rules.
fields:
  JobRecord:
    kept: format_version execubench sources_sha256 runner_sha256 state started ended device farm runtime caveats load
      performance_mode conditions cooldowns idle_clock_share sensor_rules missing_sensors contended files_changed
      rows_finished spec meter
    renewed: job_id cache_key
    message: failure
  JobSpec: {kept: model device_id runtime protocol workloads replicate part audit measurement_version}
  ModelIdentity:
    kept: name origin sha256 bytes tokenizer_sha256 chat_template_sha256 window data_sha256 data_bytes backends memory
      kv_cache keeps_state method
  MemoryPrediction: {kept: peak_bytes lower_bound_bytes terms reason}
  RuntimeIdentity:
    kept: executorch executorch_declared torch engine engine_version threads threads_as_in_app timing_source cache_mode
      backend_options
    engine_hash: engine_sha256
    variables: environment
  Protocol:
    kept: warmups cooldown cooldown_limit_s fixed_performance max_skin_c max_battery_c max_soc_c sample_period_ms
      heat_period_ms cache_mode request_timeout_s killed_after_minutes seed min_prefill_ms min_decode_ms
      min_decode_steps clock_tolerance_ms clock_tolerance_share clock_drop_share clock_capped_share
      contended_wait_share contended_load_share
  WorkloadSpec: {kept: name uses_chat_template buckets rows is_outline}
  Bucket: {kept: kind max_tokens method_sha256 dataset ineligible not_applicable modality shape tensors pace, bucket: name}
  Pace: {kept: minutes pause_s fps}
  Shape: {kept: prompt_tokens steps media}
  Tensors: {kept: inputs seeded outputs unused_files cut_texts}
  # The name is that of an output, from the model's file.
  TensorFacts: {kept: dtype shape smallest seeded_with name}
  DatasetIdentity: {kept: name origin licence, hash: sha256}
  Row: {kept: cool_first prompt_tokens, row: id cluster, bucket: bucket, row_data: data}
  Ineligible: {kept: prompt_tokens, row: row}
  ShardOf: {work_key: of, bucket: rows}
  AuditOf: {work_key: of, bucket: buckets}
  FarmOrigin: {kept: run rehearsal}
  Load: {kept: load_ms baseline_rss_kib baseline_footprint_kib gpu is_simulated app_threads first_run_ms cold_load_ms}
  Meter: {kept: source current_from cells wraps_uj idle_ns}
  Gpu: {kept: name driver_version is_software}
  PerformanceMode: {kept: before during after}
  Conditions: {kept: allowed_cpus clock_domains screen power low_power_mode sampled_by_commands}
  Cooldown: {kept: started_ns waited_s outcome idle_sample_ns}
  DeviceRecord:
    kept: format_version id kind model os os_version fingerprint_sha256 unit facts cores clock_domains npu_libraries
      temperatures
  Fact: {kept: value provenance source}
  Core: {kept: cpu implementer part design core_class max_khz source}
  ClockDomain: {kept: name cpus min_khz max_khz governor source}
  Temperature: {kept: name type celsius status}

  RequestRecord:
    kept: format_version phase workload step model_sha256 runtime protocol_sha256 ttft_ms prefill_tps decode_steps
      decode_tps client_ttft_ms e2e_ms latency_ms clock_disagreement status max_tokens reuse_cache ignore_eos
      started_ns first_text_ns ended_ns finish_reason prompt_tokens cached_tokens sampled_tokens uncertain execution
      decoding gpu encoder_ms prefill_ms
    renewed: job_id prompt_sha256
    bucket: bucket
    row: row
    message: error
    prompt: prompt
    messages: messages
    reply: reply
    with_prompts: notes scored calls
    numbers: engine_stats
  GpuUse: {kept: peak_bytes compiled_shaders}
  Execution: {kept: warmups executions latencies_ms total_ms outputs peak_kib differing frames}
  Output: {kept: dtype shape bytes sha256 not_finite}
  ScoredToken: {kept: token log_probability top watched}
  Decoding: {kept: encoder_ms first_token_ms other_tokens_ms sampled_tokens}
  ToolCall: {kept: name arguments}
  # A row of the table that stands in for the grading of withheld prompts. A detail can quote the expected answer.
  scores: {kept: lines hits of workload metric unscored, bucket: bucket, row: row cluster, hash: text_sha256, with_prompts: detail}

  # These files leave as they were sealed, so their fields have no other rule.
  SampleRecord:
    kept: format_version t_ns trigger rss_kib anon_kib file_kib swap_kib hwm_kib pss_kib footprint_kib
      peak_footprint_kib soc_c skin_c battery_c thermal_status engine_run_ms engine_wait_ms busy_ms cores clocks raw
  EnergyReading: {kept: format_version t_ns counters_uj current voltage_mv charge_uah level is_powered is_frozen screen}
  Clock: {kept: domain current_khz ceiling_khz hardware_max_khz}
  ProfileRecord: {kept: format_version stages instructions}
  ProfiledStage: {kept: name file method repetitions}
  ProgramInstruction: {kept: name output layers}
  Layer: {kept: kind weights}

  # A summary, the tables and the pages follow from these and the jobs.
  Grid: {kept: format_version run_id created jobs gaps limits references precision label plan_limits title device_names}
  GridJob: {kept: model device executorch workload replicate origin thresholds, renewed: job_id}
  Gap: {kept: model device executorch workload state ineligible, bucket: bucket, plan_error: reason}
  Thresholds:
    kept: min_prefill_ms min_decode_ms min_decode_steps clock_tolerance_ms clock_tolerance_share clock_drop_share
      clock_capped_share contended_wait_share contended_load_share
  Limit: {kept: model device executorch workload metric at_most at_least}
  ReferenceLink: {kept: model reference}
  Precision: {kept: target looks}
  PlanLimits: {kept: max_memory_mib max_first_token_ms min_decode_tps max_energy_mj min_score enforce}

  ComparisonRecord:
    kept: format_version state failed_launch started farm first first_difference spec
    renewed: id
    message: failure
  ComparisonSpec: {kept: arms design replicate, label: labels}
  ArmSpec: {kept: launch quality outputs profile sustained}
  Design: {kept: margin comparisons critical_t order stage_margins last_due_look}
  # Its row is one of open prompts, since a comparison with any others is refused.
  TokenDifference: {kept: row token characters}
  ComparisonResults:
    kept: format_version run_id created paired margin margins require_identical skip_gates
    renewed: execubench pages_sha256 grading models
    label: a b
  Margins: {kept: prefill decode memory accuracy smoke outputs min_cosine min_agreement perplexity size energy}
