"""The values behind a cell's metrics, each with the raw lines that it came from. `trace` shows these."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from execubench.analysis.metrics import LLM_ONLY, PER_JOB, PER_REQUEST, TENSOR_ONLY
from execubench.analysis.pooling import Share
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


def collect(shares: Sequence[Share]) -> dict[str, Evidence]:
    """By metric, with the scores first."""
    metrics: dict[str, Evidence] = defaultdict(Evidence)
    for share in shares:
        for name, found in _observe(share):
            evidence = metrics[name]
            if isinstance(found, Observation):
                evidence.observations.append(found)
            elif found:
                evidence.why_none = found
    return dict(metrics)


Finding = tuple[str, Observation | str | None]
"""A metric's name with a value, or with the reason for having none."""


def _observe(share: Share) -> Iterator[Finding]:
    yield from _scores(share)
    if share.bucket.kind != "check":
        yield from _requests(share)
        yield from _job(share)
    if share.bucket.kind == "quality":
        chosen = share.rows_planned + len(share.bucket.ineligible)
        yield "eligible", Observation(share.job.job_id, JOB, (), share.rows_planned, chosen)


def _scores(share: Share) -> Iterator[Finding]:
    flags_at = {request["line"]: request["flags"] for request in share.requests}
    for score in share.scores:
        if not score["of"]:
            yield score["metric"], score["unscored"]
            continue
        flags = sorted({flag for line in score["lines"] for flag in flags_at[line]})
        about = (score["row"], score["cluster"], flags, score["detail"])
        yield (
            score["metric"],
            Observation(share.job.job_id, REQUESTS, score["lines"], score["hits"], score["of"], *about),
        )


def _requests(share: Share) -> Iterator[Finding]:
    job_id, requests = share.job.job_id, share.requests
    for name, metric in PER_REQUEST.items():
        if name in (LLM_ONLY if share.bucket.kind == "tensor" else TENSOR_ONLY):
            continue
        yield name, share.job.missing_sensors.get(metric.sensor or "")
        file, first, last = (SAMPLES, *SAMPLE_LINES) if metric.from_samples else (REQUESTS, "line", "line")
        for request in requests:
            if not request["left_out"] and request[name] is not None:
                lines = range(request[first], request[last] + 1)
                yield name, Observation(job_id, file, lines, request[name], 1, request["row"], "", request["flags"])
    for request in requests if share.bucket.kind == "speed" else ():
        reason = request["left_out"]
        yield (
            "kept",
            Observation(job_id, REQUESTS, [request["line"]], float(not reason), row=request["row"], detail=reason),
        )


def _job(share: Share) -> Iterator[Finding]:
    job, peak = share.job, share.peak_sample
    yield from ((name, job.missing_sensors.get(metric.sensor or "")) for name, metric in PER_JOB.items())
    if job.load and job.load.load_ms is not None:
        yield "load_ms", Observation(job.job_id, JOB, (), job.load.load_ms)
    if (memory := job.spec.model.memory) and memory.peak_bytes:
        yield "predicted_memory_mib", Observation(job.job_id, JOB, (), memory.peak_bytes / 2**20)
    else:
        yield "predicted_memory_mib", memory.reason if memory else "the job recorded no prediction"
    if peak:
        yield (
            "peak_rss_mib",
            Observation(job.job_id, SAMPLES, [peak["line"]], (peak["hwm_kib"] or peak["rss_kib"]) / 1024),
        )
    if peak and peak["hwm_kib"] and job.load and (baseline := job.load.baseline_rss_kib):
        growth, detail = (peak["hwm_kib"] - baseline) / 1024, f"baseline_rss_kib {baseline}"
        yield "model_memory_mib", Observation(job.job_id, SAMPLES, [peak["line"]], growth, detail=detail)
