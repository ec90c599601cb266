"""A sustained job's own figures: the speed that it kept, when it slowed, the frames that it missed, and its energy."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from execubench.analysis.energy import AGAIN, Span, UnknownEnergyError, battery_share, power_of
from execubench.analysis.parse import processor_times, sample_table
from execubench.harness.measurement import disturbances
from execubench.schemas.request import RequestRecord
from execubench.schemas.sample import EnergyReading
from execubench.store.raw import ENERGY, REQUESTS, RawJob
from execubench.store.records import each_line
from execubench.workloads.sustained import LAST_FIFTH

THROTTLED = 0.9
# The rate counts as fallen once it has stayed down for so long, or for a tenth of a short job.
HOLD_S = 10
HELD_SHARE = 0.75
# Of all the requests that follow. A phone that cools and speeds up now and then is still slow in most.
LATER_SHARE = 0.4
# The fewest requests that stand for a rate.
FEW = 3
MAX_OTHER_CORES = 0.5

CUT_SHORT = "the job ended before its minutes were over"
TOO_SLOW = "no request began in the last fifth. Run it for more minutes"
NEVER = f"the rate never stayed under {THROTTLED:.0%} of the cold one"


class Found(NamedTuple):
    value: float
    file: str
    lines: range
    scope: str | None = None
    source: str | None = None


Figures = dict[str, Found | str]
"""By metric: a value, or the reason for having none."""


class Step(NamedTuple):
    """One request: a turn of the conversation, or a stretch of executions."""

    line: int
    at_s: float
    """From the start of the first."""
    turn: int
    """How many turns the cache held. 0 for a method."""
    ms: float
    """Of the turn, or of one execution."""
    decode_ms: float
    done: int
    """Tokens or executions."""
    frames: int


def sustained_figures(raw: RawJob) -> Figures:
    (work,) = raw.job.spec.workloads
    assert work.pace
    per = "" if work.is_tensor else "_per_token"
    speeds = ["sustained_share", "sustained_latency_ms" if work.is_tensor else "sustained_tps", "seconds_to_throttle"]
    speeds += ["missed_frames"] if work.pace.fps else []
    energies = ["power_mw", "power_above_idle_mw", f"energy_mj{per}", f"energy_above_idle_mj{per}"]
    energies += ["battery_share"] if raw.job.device and raw.job.device.is_phone else []
    steps, span = _steps(raw) if raw.job.rows_finished else ([], (0, 0))
    if not steps:
        return dict.fromkeys([*speeds, *energies], CUT_SHORT)
    every = range(steps[0].line, steps[-1].line + 1)
    values = [
        *_fifths(steps, work.pace.seconds, work.is_tensor),
        seconds_to_throttle(steps, work.pace.seconds),
        1 - sum(each.done for each in steps) / sum(each.frames for each in steps),
    ]
    figures: Figures = {
        name: value if isinstance(value, str) else Found(value, REQUESTS, every)
        for name, value in zip(speeds, values, strict=False)
    }
    return figures | dict(zip(energies, _energy(raw, span, sum(each.done for each in steps)), strict=False))


def _steps(raw: RawJob) -> tuple[list[Step], Span]:
    """Return them with the time that they span. An hour's records are not all held at once."""
    steps: list[Step] = []
    start_ns = end_ns = turn = 0
    for line, request in enumerate(each_line(raw.folder / REQUESTS, RequestRecord), 1):
        if request.phase != "measure":
            continue
        start_ns, end_ns = start_ns if steps else request.started_ns, request.ended_ns
        turn = turn + 1 if request.reuse_cache else 0
        at_s = (request.started_ns - start_ns) / 1e9
        if (run := request.execution) and request.latency_ms:
            steps.append(Step(line, at_s, 0, request.latency_ms, 0, run.executions, run.frames or run.executions))
        elif request.ttft_ms and request.decode_tps and request.decode_steps:
            decode_ms = 1000 * request.decode_steps / request.decode_tps
            tokens = request.decode_steps + 1
            steps.append(Step(line, at_s, turn, request.ttft_ms + decode_ms, decode_ms, tokens, tokens))
    return steps, (start_ns, end_ns)


def _fifths(steps: Sequence[Step], seconds: float, is_tensor: bool) -> Sequence[float | str]:
    """Return the last fifth's rate over the first's, on the turns that both have, and the last fifth's own speed."""
    first = [each for each in steps if each.at_s < (1 - LAST_FIFTH) * seconds]
    last = [each for each in steps if each.at_s >= LAST_FIFTH * seconds]
    early, late = _mean_ms_by_turn(first), _mean_ms_by_turn(last)
    if not (common := early.keys() & late.keys()):
        return TOO_SLOW, TOO_SLOW
    share = sum(early[turn] for turn in common) / sum(late[turn] for turn in common)
    if is_tensor:
        return share, late[0]
    return share, 1000 * sum(each.done - 1 for each in last) / sum(each.decode_ms for each in last)


def _mean_ms_by_turn(steps: Sequence[Step]) -> dict[int, float]:
    by_turn = defaultdict(list)
    for step in steps:
        by_turn[step.turn].append(step)
    return {turn: fmean([each.ms for each in own], [each.done for each in own]) for turn, own in by_turn.items()}


def seconds_to_throttle(steps: Sequence[Step], seconds: float) -> float | str:
    hold_s = min(HOLD_S, seconds / 10)
    if not (last := [each for each in steps if each.at_s >= LAST_FIFTH * seconds]):
        return TOO_SLOW
    rates = _rates_on_equal_work(steps, last)
    cold = median(rates[: max(bisect_left(steps, hold_s / 2, key=attrgetter("at_s")), FEW)])
    moment = _first_fall(steps, [rate / cold for rate in rates], hold_s)
    if moment is None and any(each.turn for each in last):
        # A fall within the last fifth would have been taken for the cost of its turns.
        early = _mean_ms_by_turn(steps[: -len(last)])
        last = [each for each in last if each.turn in early]
        moment = _first_fall(last, [early[each.turn] / each.ms for each in last], hold_s)
    return NEVER if moment is None else moment


def _rates_on_equal_work(steps: Sequence[Step], last: Sequence[Step]) -> list[float]:
    """Return each step's rate over the last fifth's.

    The last fifth gives the cost of its turns. That of a fuller cache comes from a restart, since the device is as
    fast just before one as just after it. The costs in between lie on a line.
    """
    costs = dict(sorted(_mean_ms_by_turn(last).items()))
    backwards: list[float] = []
    for step in reversed(steps):
        if step.turn > max(costs):
            costs[step.turn] = step.ms * median(backwards[-FEW:])
        backwards.append(float(np.interp(step.turn, list(costs), list(costs.values()))) / step.ms)
    return backwards[::-1]


def _first_fall(steps: Sequence[Step], shares: Sequence[float], hold_s: float) -> float | None:
    slow_before = [0, *accumulate(share < THROTTLED for share in shares)]

    def slow_share(start: int, stop: int) -> float:
        return (slow_before[stop] - slow_before[start]) / (stop - start)

    for index, step in enumerate(steps):
        held_until = max(bisect_left(steps, step.at_s + hold_s, key=attrgetter("at_s")), index + FEW)
        if held_until >= len(steps):
            break
        # A dip from which the device recovers for good is a disturbance, and no heat.
        is_lasting = slow_share(index, held_until) >= HELD_SHARE and slow_share(index, len(steps)) >= LATER_SHARE
        if shares[index] < THROTTLED and is_lasting:
            # This step may be a stray one. The fall is where the steps part best into fast ones and slow ones.
            return steps[min(range(index, held_until), key=lambda at: 2 * slow_before[at] - at)].at_s
    return None


def _energy(raw: RawJob, span: Span, count: int) -> Iterator[Found | str]:
    """Yield the power and the energy for each of ``count``, each in all and above idle, and the battery's share."""
    meter = raw.job.meter
    if meter is None:
        yield from [raw.job.missing_sensors.get("energy", CUT_SHORT)] * 5
        return
    readings = sorted(each_line(raw.folder / ENERGY, EnergyReading), key=attrgetter("t_ns"))
    lines = range(1, len(readings) + 1)
    try:
        _require_quiet(raw, span)
        power = power_of(meter, readings, span)
    except UnknownEnergyError as error:
        yield from [str(error)] * 5
        return
    for factor in (1, (span[1] - span[0]) / 1e9 / count):
        yield Found(factor * power.mw, ENERGY, lines, power.scope, power.source)
        if power.idle_mw is None:
            yield "the charge counter moves too little to give the idle power"
        else:
            yield Found(factor * (power.mw - power.idle_mw), ENERGY, lines, power.scope, power.source)
    try:
        yield Found(battery_share(readings, span), ENERGY, lines, "battery", "the battery")
    except UnknownEnergyError as error:
        yield str(error)


def _require_quiet(raw: RawJob, load: Span) -> None:
    assert raw.job.meter
    assert raw.job.meter.idle_ns
    spans = [raw.job.meter.idle_ns, load]
    for found in disturbances(processor_times(sample_table(raw)), spans, raw.job.spec, raw.thresholds):
        if found is None:
            raise UnknownEnergyError("the device hides what other processes did meanwhile")
        if found.other_load_cores > MAX_OTHER_CORES:
            raise UnknownEnergyError(f"other processes took {found.other_load_cores:.1f} cores. Close them. {AGAIN}")
