"""Every metric's unit, direction and formula. Scores are defined beside their graders."""

from dataclasses import dataclass, replace
from typing import Literal

from execubench.pte.memory import FORMULA
from execubench.schemas.base import Provenance
from execubench.schemas.job import TimingSource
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


def _highest(sensor: str, unit: str) -> Definition:
    formula = f"the highest {sensor} among the request's samples" + (", / 1024" if unit == "MiB" else "")
    return Definition(formula, unit, statistic="max", from_samples=True, sensor=sensor)


PER_REQUEST = {
    "ttft_ms": Definition("{prefill}", "ms"),
    "prefill_tps": Definition(
        "1000 * (prompt_tokens - cached_tokens) / {prefill}",
        "tok/s",
        "higher",
        provenance="derived",
    ),
    "decode_tps": Definition("1000 * (sampled_tokens - 1) / {decode}", "tok/s", "higher", provenance="derived"),
    "latency_ms": Definition(
        "the median of execution.latencies_ms after the warm-ups; without those, total_ms / all executions", "ms"
    ),
    "launch_peak_mib": Definition("execution.peak_kib / 1024", "MiB", statistic="max"),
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
    "rss_mib": _highest("rss_kib", "MiB"),
    "anon_mib": _highest("anon_kib", "MiB"),
    "file_mib": _highest("file_kib", "MiB"),
    "swap_mib": _highest("swap_kib", "MiB"),
    "pss_mib": _highest("pss_kib", "MiB"),
    "soc_c": _highest("soc_c", "C"),
    "skin_c": _highest("skin_c", "C"),
    "battery_c": _highest("battery_c", "C"),
    "thermal_status": _highest("thermal_status", "level"),
    "clock_mhz": Definition(
        "the median current_khz of the fastest clock domain during decode, / 1000",
        "MHz",
        "neither",
        from_samples=True,
        sensor="clocks",
    ),
}
TENSOR_ONLY = {"latency_ms", "launch_peak_mib"}
LLM_ONLY = {"ttft_ms", "prefill_tps", "decode_tps", "client_ttft_ms", "longest_gap_ms", "prompt_tokens", "decode_steps"}
PER_JOB = {
    "load_ms": Definition("load.load_ms", "ms"),
    "peak_rss_mib": Definition(
        "the job's highest hwm_kib (or rss_kib, where there is none), / 1024", "MiB", statistic="max", sensor="rss_kib"
    ),
    "model_memory_mib": Definition(
        "(the job's highest hwm_kib - load.baseline_rss_kib of job.json) / 1024",
        "MiB",
        statistic="max",
        provenance="derived",
        sensor="hwm_kib",
    ),
    "predicted_memory_mib": Definition(f"({FORMULA}) / 2^20", "MiB", statistic="max", provenance="derived"),
}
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


# The time of prefill and of decode in milliseconds, as each timing source gives them.
STAGES: dict[TimingSource, dict[str, str]] = {
    "native_monotonic": {
        "prefill": "((first_sampled_token_ns - call_start_ns) / 1e6)",
        "decode": "((call_end_ns - first_sampled_token_ns) / 1e6)",
    },
    "runner_wall_clock": {
        "prefill": "(prompt_eval_end_ms - inference_start_ms)",
        "decode": "(inference_end_ms - prompt_eval_end_ms)",
    },
    "runner_log": {},
    "execuserve_wall_clock": {"prefill": "run.prefill_ms", "decode": "run.decode_ms"},
}


def definition(workload: str, name: str, source: TimingSource) -> Definition:
    if score := find_workload(workload).scores.get(name):
        return Definition(score.formula, score.unit, score.better, "mean", "derived")
    found = (PER_REQUEST | PER_JOB | PER_CELL)[name]
    return replace(found, formula=found.formula.format_map(STAGES[source]))
