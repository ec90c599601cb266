"""Says whether a request counts, and what it measured.

Analysis, comparisons and the harness's stopping rule all ask here. The harness runs on a test host, so this module
imports neither numpy nor pyarrow.
"""

from dataclasses import dataclass

from execubench.engines.timing import derive
from execubench.schemas.job import JobSpec
from execubench.schemas.request import Derived, RequestRecord
from execubench.schemas.workload import Row
from execubench.store.raw import RawJob


@dataclass(frozen=True)
class Measurement:
    line: int
    """In ``requests.jsonl``, from 1."""
    request: RequestRecord
    derived: Derived
    """Computed afresh from the clock readings."""
    left_out: str | None
    """Why the request is no part of any timing. None if it counts."""


def measurements(raw: RawJob) -> list[Measurement]:
    """Judge every request of a job but its warm-ups. A job whose files changed under it has none."""
    if raw.job.files_changed:
        return []
    spec = raw.job.spec
    timing_source = (raw.job.runtime or spec.runtime).timing_source
    speed_rows = _speed_rows(spec)
    found = []
    for line, request in enumerate(raw.requests, 1):
        if request.phase == "warmup":
            continue
        derived = derive(request, timing_source, raw.thresholds)
        speed_row = speed_rows.get((request.workload, request.bucket, request.row))
        found.append(Measurement(line, request, derived, _left_out(request, derived, speed_row)))
    return found


def _speed_rows(spec: JobSpec) -> dict[tuple[str, str, str], Row]:
    """Return the rows of the speed buckets, by workload, bucket and id."""
    rows: dict[tuple[str, str, str], Row] = {}
    for workload in spec.workloads:
        buckets = {bucket.name for bucket in workload.buckets if bucket.kind == "speed"}
        rows |= {(workload.name, row.bucket, row.id): row for row in workload.rows if row.bucket in buckets}
    return rows


def _left_out(request: RequestRecord, derived: Derived, speed_row: Row | None) -> str | None:
    """Say why a request does not count. A speed request must have run exactly as planned."""
    if request.status != "ok":
        return request.status
    if speed_row is None:
        return "clock_disagreement" if request.execution and derived.clock_disagreement else None
    if request.sampled_tokens != request.max_tokens:
        return "early_stop"
    if request.prompt_tokens != speed_row.data.get("prompt_tokens") or request.cached_tokens:
        return "prompt_length"
    if request.uncertain:
        return "uncertain_count"
    return "clock_disagreement" if derived.clock_disagreement else None
