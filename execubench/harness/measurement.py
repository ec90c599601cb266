"""Says whether a request counts, what it measured, and what other processes did meanwhile.

Analysis, comparisons and the harness's stopping rule all ask here. The harness runs on a test host, so this module
imports neither numpy nor pyarrow.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from execubench.engines.timing import NS_PER_MS, derive
from execubench.schemas.job import JobSpec
from execubench.schemas.protocol import Thresholds
from execubench.schemas.request import Derived, RequestRecord
from execubench.schemas.workload import Row
from execubench.store.raw import RawJob

# The system counts its time in ticks of 10 ms, so a shorter request is judged with what lies around it.
WINDOW_NS = 500 * NS_PER_MS
MIN_WINDOW_NS = 50 * NS_PER_MS
# An engine with more threads than cores waits for itself. With less load than this, others are not the cause.
MIN_OTHER_CORES = 0.25
TIME = attrgetter("t_ns")

Spans = Sequence[tuple[int, int]]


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
    speed = {(work.name, bucket.name) for work in spec.workloads for bucket in work.buckets if bucket.kind == "speed"}
    rows = {(work.name, row.bucket, row.id): row for work in spec.workloads for row in work.rows}
    speed_rows = {place: row for place, row in rows.items() if place[:2] in speed}
    found = []
    for line, request in enumerate(raw.requests, 1):
        if request.phase == "warmup":
            continue
        derived = derive(request, timing_source, raw.thresholds)
        speed_row = speed_rows.get((request.workload, request.bucket, request.row))
        found.append(Measurement(line, request, derived, _left_out(request, derived, speed_row)))
    return found


def _left_out(request: RequestRecord, derived: Derived, speed_row: Row | None) -> str | None:
    """Say why a request does not count. A speed request must have run exactly as planned."""
    if request.status != "ok":
        return request.status
    if speed_row is None:
        return "clock_disagreement" if request.execution and derived.clock_disagreement else None
    if request.sampled_tokens != request.max_tokens:
        return "early_stop"
    may_be_cached = speed_row.data.get("stage") == "decode"
    if request.prompt_tokens != speed_row.data.get("prompt_tokens") or (request.cached_tokens and not may_be_cached):
        return "prompt_length"
    if request.uncertain:
        return "uncertain_count"
    return "clock_disagreement" if derived.clock_disagreement else None


def odd_lines(raw: RawJob) -> set[int]:
    """Return the lines of the requests in which a GPU or an NPU gave other outputs than it mostly did for that input.

    Timed work repeats each input. So does every request on tensors, within itself.
    """
    if not raw.job.spec.model.is_off_cpu:
        return set()
    work = raw.job.spec.workloads[0]
    odd = set()
    lines_by_input = defaultdict[object, dict[object, list[int]]](dict)
    for line, request in enumerate(raw.requests, 1):
        run = request.execution
        if run and run.differing:
            odd.add(line)
        if request.status == "ok" and request.phase == "measure" and work.is_timed:
            given = (request.bucket, request.prompt_tokens, request.max_tokens)
            output = tuple(each.sha256 for each in run.outputs) if run else request.reply
            if not run or run.differing is not None:
                lines_by_input[given].setdefault(output, []).append(line)
    for by_output in lines_by_input.values():
        odd.update(line for lines in sorted(by_output.values(), key=len)[:-1] for line in lines)
    return odd


class ProcessorTimes(NamedTuple):
    """A sample's counters."""

    t_ns: int
    engine_run_ms: int
    engine_wait_ms: int
    busy_ms: int
    cores: int


class Disturbance(NamedTuple):
    other_load_cores: float
    core_wait_share: float
    """Of the time in which the engine's threads wanted a core."""
    is_contended: bool


def disturbances(
    readings: Sequence[ProcessorTimes], spans: Spans, spec: JobSpec, thresholds: Thresholds
) -> list[Disturbance | None]:
    """Judge each request by its start and end. None where the readings are missing or too close together."""
    # Around a turn lies the other arm's, which is no disturbance.
    window_ns = 0 if spec.workloads[0].is_in_turns else WINDOW_NS
    found: list[Disturbance | None] = []
    for started_ns, ended_ns in spans:
        first = bisect_right(readings, started_ns, key=TIME) - 1
        last = bisect_left(readings, ended_ns, key=TIME)
        if first < 0 or last == len(readings):
            found.append(None)
            continue
        first = max(min(first, bisect_right(readings, readings[last].t_ns - window_ns, key=TIME) - 1), 0)
        last = min(max(last, bisect_left(readings, readings[first].t_ns + window_ns, key=TIME)), len(readings) - 1)
        found.append(_between(readings[first], readings[last], thresholds))
    return found


def is_mostly_contended(
    readings: Sequence[ProcessorTimes], spans: Spans, spec: JobSpec, thresholds: Thresholds
) -> bool:
    judged = [each.is_contended for each in disturbances(readings, spans, spec, thresholds) if each]
    # Of short turns, perhaps only the prefills last long enough to be judged.
    return 2 * sum(judged) > len(judged if spec.workloads[0].is_in_short_turns else spans)


def was_contended(raw: RawJob) -> bool:
    """Say whether other processes disturbed most of a stored job's requests, by the thresholds that it is judged by."""
    job = raw.job
    if raw.thresholds == job.spec.protocol.thresholds or job.state != "complete":
        return job.contended
    counters = map(attrgetter(*ProcessorTimes._fields), raw.samples)
    readings = [ProcessorTimes(*each) for each in counters if None not in each]
    spans = [(each.started_ns, each.ended_ns) for each in raw.requests if each.phase == "measure"]
    return is_mostly_contended(readings, spans, job.spec, raw.thresholds)


def is_spoiled(raw: RawJob) -> bool:
    """Say whether a stored job must be measured again, because its times were contended.

    A job that was quiet by its own thresholds and by the default ones is kept: stricter ones only flag it.
    """
    if not (raw.job.needs_quiet and was_contended(raw)):
        return False
    return raw.job.contended or was_contended(RawJob(raw.folder, Thresholds()))


def _between(first: ProcessorTimes, last: ProcessorTimes, thresholds: Thresholds) -> Disturbance | None:
    run_ms = last.engine_run_ms - first.engine_run_ms
    wait_ms = last.engine_wait_ms - first.engine_wait_ms
    if last.t_ns - first.t_ns < MIN_WINDOW_NS or min(run_ms, wait_ms) < 0:  # A thread that ends takes its times along.
        return None
    others_ms = max(last.busy_ms - first.busy_ms - run_ms, 0)
    other_cores = others_ms * NS_PER_MS / (last.t_ns - first.t_ns)
    wait_share = wait_ms / (run_ms + wait_ms or 1)
    was_kept_waiting = wait_share > thresholds.contended_wait_share and other_cores > MIN_OTHER_CORES
    was_crowded = other_cores > thresholds.contended_load_share * last.cores
    return Disturbance(other_cores, wait_share, was_kept_waiting or was_crowded)
