"""What other processes did during a request. The harness and analysis both judge by this."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from execubench.engines.timing import NS_PER_MS
from execubench.schemas.job import JobSpec

# The system counts its time in ticks of 10 ms, so a shorter request is judged with what lies around it.
WINDOW_NS = 500 * NS_PER_MS
MIN_WINDOW_NS = 50 * NS_PER_MS
# An engine with more threads than cores waits for itself. With less load than this, others are not the cause.
MIN_OTHER_CORES = 0.25
TIME = attrgetter("t_ns")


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
    readings: Sequence[ProcessorTimes], spans: Sequence[tuple[int, int]], spec: JobSpec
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
        found.append(_between(readings[first], readings[last], spec))
    return found


def is_mostly_contended(readings: Sequence[ProcessorTimes], spans: Sequence[tuple[int, int]], spec: JobSpec) -> bool:
    contended = sum(each.is_contended for each in disturbances(readings, spans, spec) if each)
    return 2 * contended > len(spans)


def _between(first: ProcessorTimes, last: ProcessorTimes, spec: JobSpec) -> Disturbance | None:
    run_ms = last.engine_run_ms - first.engine_run_ms
    wait_ms = last.engine_wait_ms - first.engine_wait_ms
    if last.t_ns - first.t_ns < MIN_WINDOW_NS or min(run_ms, wait_ms) < 0:  # A thread that ends takes its times along.
        return None
    others_ms = max(last.busy_ms - first.busy_ms - run_ms, 0)
    other_cores = others_ms * NS_PER_MS / (last.t_ns - first.t_ns)
    wait_share = wait_ms / (run_ms + wait_ms or 1)
    was_kept_waiting = wait_share > spec.protocol.contended_wait_share and other_cores > MIN_OTHER_CORES
    was_crowded = other_cores > spec.protocol.contended_load_share * last.cores
    return Disturbance(other_cores, wait_share, was_kept_waiting or was_crowded)
