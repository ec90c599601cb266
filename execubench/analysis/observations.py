"""The values behind a cell's metrics, each with the raw lines that it came from. `trace` shows these."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from execubench.analysis.metrics import LLM_ONLY, PER_JOB, PER_REQUEST, TENSOR_ONLY
from execubench.analysis.parsing.readings import sampled_peak_mib
from execubench.analysis.pooling import CellPart
from execubench.store.raw import JOB, REQUESTS, SAMPLES

SAMPLE_LINES = ("first_sample_line", "last_sample_line")


class Observation(NamedTuple):
    job_id: str
    file: str
    lines: Sequence[int]
    value: float
    of: float = 1
    row: str = ""
    cluster: str = ""
    flags: Sequence[str] = ()
    detail: str | None = None


@dataclass
class Evidence:
    observations: list[Observation] = field(default_factory=list)
    why_none: str = "no request gave a value"


def collect(cell_parts: Sequence[CellPart]) -> dict[str, Evidence]:
    """Gather a cell's observations by metric, with the scores first."""
    metrics: dict[str, Evidence] = defaultdict(Evidence)
    for cell_part in cell_parts:
        for name, found in _observe(cell_part):
            evidence = metrics[name]
            if isinstance(found, Observation):
                evidence.observations.append(found)
            elif found:
                evidence.why_none = found
    return dict(metrics)


Finding = tuple[str, Observation | str | None]
"""A metric's name with a value, or with the reason for having none."""


def _observe(cell_part: CellPart) -> Iterator[Finding]:
    yield from _scores(cell_part)
    if cell_part.bucket.kind != "check":
        yield from _requests(cell_part)
        yield from _job(cell_part)
        yield from _footprint(cell_part)
    if cell_part.bucket.kind == "quality":
        chosen = cell_part.rows_planned + len(cell_part.bucket.ineligible)
        yield "eligible", Observation(cell_part.job.job_id, JOB, (), cell_part.rows_planned, chosen)


def _scores(cell_part: CellPart) -> Iterator[Finding]:
    flags_at = {request["line"]: request["flags"] for request in cell_part.requests}
    for score in cell_part.scores:
        if not score["of"]:
            yield score["metric"], score["unscored"]
            continue
        flags = sorted({flag for line in score["lines"] for flag in flags_at[line]})
        about = (score["row"], score["cluster"], flags, score["detail"])
        yield (
            score["metric"],
            Observation(cell_part.job.job_id, REQUESTS, score["lines"], score["hits"], score["of"], *about),
        )


def _requests(cell_part: CellPart) -> Iterator[Finding]:
    job_id = cell_part.job.job_id
    requests = cell_part.requests
    for name, metric in PER_REQUEST.items():
        if name in (LLM_ONLY if cell_part.bucket.is_tensor else TENSOR_ONLY):
            continue
        yield name, cell_part.job.missing_sensors.get(metric.sensor or "")
        file, first, last = (SAMPLES, *SAMPLE_LINES) if metric.from_samples else (REQUESTS, "line", "line")
        for request in requests:
            if not request["left_out"] and request[name] is not None:
                lines = range(request[first], request[last] + 1)
                yield name, Observation(job_id, file, lines, request[name], 1, request["row"], "", request["flags"])
    for request in requests if cell_part.bucket.kind == "speed" else ():
        reason = request["left_out"]
        yield (
            "kept",
            Observation(job_id, REQUESTS, [request["line"]], float(not reason), row=request["row"], detail=reason),
        )


def _job(cell_part: CellPart) -> Iterator[Finding]:
    job = cell_part.job
    peak = cell_part.peak_sample
    yield from ((name, job.missing_sensors.get(metric.sensor or "")) for name, metric in PER_JOB.items())
    if job.load and job.load.load_ms is not None:
        yield "load_ms", Observation(job.job_id, JOB, (), job.load.load_ms)
    if (memory := job.spec.model.memory) and memory.peak_bytes:
        yield "predicted_memory_mib", Observation(job.job_id, JOB, (), memory.peak_bytes / 2**20)
    else:
        yield "predicted_memory_mib", memory.reason if memory else "the job recorded no prediction"
    if not peak:
        return
    peak_mib = sampled_peak_mib(peak)
    yield "peak_rss_mib", Observation(job.job_id, SAMPLES, [peak["line"]], peak_mib)
    baseline_kib = job.load.baseline_rss_kib if job.load else None
    if peak["hwm_kib"] and baseline_kib:
        growth_mib = peak_mib - baseline_kib / 1024
        detail = f"baseline_rss_kib {baseline_kib}"
        yield "model_memory_mib", Observation(job.job_id, SAMPLES, [peak["line"]], growth_mib, detail=detail)


def _footprint(cell_part: CellPart) -> Iterator[Finding]:
    job = cell_part.job
    peak = cell_part.footprint_sample
    if not peak:
        return
    peak_mib = peak["peak_footprint_kib"] / 1024
    yield "peak_footprint_mib", Observation(job.job_id, SAMPLES, [peak["line"]], peak_mib)
    if job.load and (baseline_kib := job.load.baseline_footprint_kib):
        growth_mib = peak_mib - baseline_kib / 1024
        detail = f"baseline_footprint_kib {baseline_kib}"
        yield "model_footprint_mib", Observation(job.job_id, SAMPLES, [peak["line"]], growth_mib, detail=detail)
