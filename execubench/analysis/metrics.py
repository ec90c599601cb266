"""Every metric's unit, direction and formula. Scores are defined beside their graders."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from execubench.engines.timing import find_timing
from execubench.pte.memory import FORMULA
from execubench.schemas.base import Provenance
from execubench.schemas.sample import SENSORS, Sensor
from execubench.schemas.summary import Better
from execubench.workloads.registry import find_workload


@dataclass(frozen=True)
class Definition:
    formula: str
    unit: str
    better: Better = "lower"
    statistic: Literal["median", "max", "mean"] = "median"
    provenance: Provenance = "measured"
    from_samples: bool = False
    sensor: str | None = None
    """The entry of a job's ``missing_sensors`` that explains a null."""
    is_exponential: bool = False
    pools_many: bool = False
    """Each value stands for minutes of work, so even one is a result."""


def _highest(field: str, sensor: Sensor) -> Definition:
    formula = f"the highest {field} among the request's samples"
    if sensor.per_unit != 1:
        formula += f", / {sensor.per_unit}"
    return Definition(formula, sensor.unit, statistic="max", from_samples=True, sensor=field)


PER_REQUEST = {
    "ttft_ms": Definition("{prefill}", "ms"),
    "encoder_ms": Definition("encoder_ns / 1e6", "ms"),
    "prefill_ms": Definition("{prefill} - encoder_ns / 1e6", "ms", provenance="derived"),
    "prefill_tps": Definition(
        "1000 * (prompt_tokens - cached_tokens) / {prefill}; with a picture or a clip, / prefill_ms",
        "tok/s",
        "higher",
        provenance="derived",
    ),
    "decode_tps": Definition("1000 * (sampled_tokens - 1) / {decode}", "tok/s", "higher", provenance="derived"),
    "latency_ms": Definition(
        "the median of execution.latencies_ms after the warm-ups; without those, total_ms / all executions", "ms"
    ),
    "launch_peak_mib": Definition("execution.peak_kib / 1024", "MiB", statistic="max"),
    "gpu_memory_mib": Definition("gpu.peak_bytes / 2^20", "MiB", statistic="max"),
    "client_ttft_ms": Definition("(first_text_ns - started_ns) / 1e6", "ms"),
    "e2e_ms": Definition("(ended_ns - started_ns) / 1e6", "ms"),
    "longest_gap_ms": Definition("the largest step between successive token_times_ns, / 1e6", "ms"),
    "prompt_tokens": Definition("prompt_tokens", "tokens", "neither"),
    "decode_steps": Definition("sampled_tokens - 1", "tokens", "neither"),
    "rss_mean_mib": Definition(
        "the time-weighted mean of rss_kib over the request's samples (trapezoids), / 1024",
        "MiB",
        provenance="derived",
        from_samples=True,
        sensor="rss_kib",
    ),
    **{sensor.metric: _highest(field, sensor) for field, sensor in SENSORS.items() if sensor.metric},
    "other_load_cores": Definition(
        "the growth of busy_ms less that of engine_run_ms, / the time between the samples; over half a second or more",
        "cores",
        provenance="derived",
        from_samples=True,
        sensor="engine_run_ms",
    ),
    "core_wait_share": Definition(
        "the growth of engine_wait_ms / that of engine_wait_ms + engine_run_ms; over half a second or more",
        "share",
        provenance="derived",
        from_samples=True,
        sensor="engine_wait_ms",
    ),
    "clock_mhz": Definition(
        "the median current_khz of the fastest clock domain that the engine may use, during decode, / 1000",
        "MHz",
        "neither",
        from_samples=True,
        sensor="clocks",
    ),
}
GPU_ONLY = {"gpu_memory_mib"}
MEDIA_ONLY = ("encoder_ms", "prefill_ms")
TENSOR_ONLY = {"latency_ms", "launch_peak_mib"}
LLM_ONLY = {"ttft_ms", "prefill_tps", "decode_tps", "client_ttft_ms", "longest_gap_ms", "prompt_tokens", "decode_steps"}
PER_JOB = {
    "load_ms": Definition("load.load_ms", "ms"),
    "peak_rss_mib": Definition(
        "the job's highest hwm_kib or rss_kib + swap_kib, / 1024", "MiB", statistic="max", sensor="rss_kib"
    ),
    "model_memory_mib": Definition(
        "(the job's highest hwm_kib or rss_kib + swap_kib - load.baseline_rss_kib of job.json) / 1024",
        "MiB",
        statistic="max",
        provenance="derived",
        sensor="hwm_kib",
    ),
    "predicted_memory_mib": Definition(f"({FORMULA}) / 2^20", "MiB", statistic="max", provenance="derived"),
}
# Only the jobs that have them list these.
PER_SOME_JOBS = {
    "first_run_ms": Definition("load.first_run_ms", "ms"),
    "cold_load_ms": Definition("load.cold_load_ms", "ms"),
    "peak_footprint_mib": Definition("the job's highest peak_footprint_kib, / 1024", "MiB", statistic="max"),
    "model_footprint_mib": Definition(
        "(the job's highest peak_footprint_kib - load.baseline_footprint_kib of job.json) / 1024",
        "MiB",
        statistic="max",
        provenance="derived",
    ),
}

_of_minutes = partial(Definition, provenance="derived", pools_many=True)
POWER = "the growth of counters_uj, or the mean of current * voltage_mv, from the first request to the last"
ABOVE_IDLE = "that less the same over meter.idle_ns of job.json"
SUSTAINED = {
    "sustained_share": _of_minutes(
        "the mean time of an execution or a turn in the first fifth / in the last, over the turns that both have",
        "rate",
        "higher",
    ),
    "sustained_tps": _of_minutes("the last fifth's decode_steps / their time", "tok/s", "higher"),
    "sustained_latency_ms": _of_minutes("the last fifth's execution.total_ms / execution.executions", "ms"),
    "seconds_to_throttle": _of_minutes(
        "the started_ns from which the rate, corrected for the cache, stays under 90% of the cold one", "s", "higher"
    ),
    "missed_frames": _of_minutes("1 - execution.executions / execution.frames", "share"),
    "power_mw": _of_minutes(POWER, "mW"),
    "power_above_idle_mw": _of_minutes(f"{POWER}; {ABOVE_IDLE}", "mW"),
    "energy_mj": _of_minutes("power_mw * the job's seconds / its executions", "mJ"),
    "energy_above_idle_mj": _of_minutes("power_above_idle_mw * the job's seconds / its executions", "mJ"),
    "energy_mj_per_token": _of_minutes("power_mw * the job's seconds / its sampled_tokens", "mJ"),
    "energy_above_idle_mj_per_token": _of_minutes("power_above_idle_mw * the job's seconds / its sampled_tokens", "mJ"),
    "battery_share": _of_minutes("the charge that was drawn / (charge_uah / level)", "rate"),
}
ENERGIES = ("energy_mj_per_token", "energy_mj")

PER_CELL = {
    "kept": Definition(
        "requests that ran as planned and gave a speed / requests", "share", "higher", "mean", "derived"
    ),
    "eligible": Definition("chosen rows that fit the window / chosen rows", "share", "higher", "mean", "derived"),
    "truncated": Definition("rows with a reply that the cap cut off / rows", "share", "lower", "mean", "derived"),
    "errors": Definition(
        "rows with a request that failed, timed out or overflowed / rows", "share", "lower", "mean", "derived"
    ),
}


def process_peak(peaks_mib: Mapping[str, float | None]) -> str:
    """Name the metric that is a process's peak memory.

    On a Mac that is its footprint, since RSS misses Metal. Elsewhere it is the higher of the sampled peak and the one
    that a launch reported, since samples can miss a short launch.
    """
    if "peak_footprint_mib" in peaks_mib:
        return "peak_footprint_mib"
    return max(("peak_rss_mib", "launch_peak_mib"), key=lambda name: peaks_mib.get(name) or 0)


def definition(workload: str, name: str, source: str) -> Definition:
    whole, _, category = name.partition(":")
    graded = find_workload(workload)
    if score := graded.scores.get(whole):
        formula = f"{score.formula}, of the {graded.category} {category}" if category else score.formula
        return Definition(
            formula, score.unit, score.better, score.statistic, "derived", is_exponential=score.is_exponential
        )
    found = (PER_REQUEST | PER_JOB | PER_SOME_JOBS | SUSTAINED | PER_CELL)[name]
    return replace(found, formula=found.formula.format_map(find_timing(source).formulas))
