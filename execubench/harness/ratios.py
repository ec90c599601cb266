"""The times of a comparison's launches, their ratios, and the rule that stops it.

Times are computed afresh from the clock readings. The harness stops by the verdict, so this needs neither numpy nor
scipy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median, stdev
from typing import NamedTuple

from execubench.engines.timing import latency_ms
from execubench.harness.measurement import Measurement, measurements
from execubench.schemas.comparison import Ratio, Verdict
from execubench.schemas.pairs import STAGES, Design, Stage
from execubench.schemas.request import RequestRecord
from execubench.schemas.workload import WorkloadSpec
from execubench.store.raw import RawJob

WHOLE = "whole"
NO_SPEED = "No request gave a speed: each ended early, or was too short for the engine's clock."
MISCOUNTED = ("prompt_length", "uncertain_count")

Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Launch:
    raw: RawJob
    bucket: str | None = None

    @property
    def work(self) -> WorkloadSpec:
        return self.raw.job.spec.workloads[0]

    @cached_property
    def measurements(self) -> list[Measurement]:
        return [each for each in measurements(self.raw) if self.bucket in (None, each.request.bucket)]

    @property
    def requests(self) -> list[RequestRecord]:
        return [each.request for each in self.measurements if each.request.status == "ok"]

    @cached_property
    def error(self) -> str | None:
        if self.raw.job.failure:
            return self.raw.job.failure
        if all(map(self.times, set(self._stages_of_turns.values()) or [WHOLE])):
            return None
        reasons = {each.left_out for each in self.measurements}
        if miscounted := sorted(reason for reason in reasons if reason in MISCOUNTED):
            return f"No request ran as planned ({', '.join(miscounted)}). See requests.jsonl."
        return NO_SPEED

    @property
    def has_only_totals(self) -> bool:
        return any(each.execution and not each.execution.latencies_ms for each in self.requests)

    @property
    def is_whole(self) -> bool:
        """False once a stage is decided, and left out."""
        return len(set(self._stages_of_turns.values())) != 1

    def times(self, stage: str = WHOLE, by_mean: bool = False) -> list[float]:
        """Return the milliseconds of each request that counts. Short turns give one whole time, from their medians."""
        if stage == WHOLE and self._stages_of_turns:
            parts = list(map(self.times, STAGES))
            return [sum(map(median, parts))] if all(parts) else []
        return [time for _, time in self._rows_and_times(stage, by_mean)]

    def times_by_turn(self, stage: str) -> dict[str, float]:
        return dict(self._rows_and_times(stage, by_mean=False))

    @cached_property
    def _stages_of_turns(self) -> dict[str, str]:
        """What each short turn times, by its row."""
        return {row.id: row.data["stage"] for row in self.work.rows if row.data.get("stage")}

    def _rows_and_times(self, stage: str, by_mean: bool) -> list[tuple[str, float]]:
        counted = (each for each in self.measurements if not each.left_out)
        return [(each.request.row, time) for each in counted if (time := self._stages_ms(each, by_mean).get(stage))]

    def _stages_ms(self, measured: Measurement, by_mean: bool) -> dict[str, float]:
        if measured.request.execution:
            return {WHOLE: latency_ms(measured.request.execution, by_mean)}
        derived = measured.derived
        if self._stages_of_turns:
            # A turn of decode stands for all the steps. Its first step, which wakes the threads, is not in its rate.
            steps = self.work.buckets[0].max_tokens - 1
            found = {"prefill": derived.ttft_ms, "decode": derived.decode_tps and 1000 * steps / derived.decode_tps}
            stage = self._stages_of_turns.get(measured.request.row, "")
            return {stage: found.get(stage) or 0}
        if not derived.decode_tps or derived.ttft_ms is None:
            return {}
        decode_ms = 1000 * (derived.decode_steps or 0) / derived.decode_tps
        return {WHOLE: derived.ttft_ms + decode_ms, "prefill": derived.ttft_ms, "decode": decode_ms}


def medians(a: Sequence[Launch], b: Sequence[Launch], stage: str = WHOLE) -> tuple[list[float], list[float]]:
    """Return the median of each launch that has a time.

    If one arm's runner gives only means, means are taken of both.
    """
    by_mean = any(launch.has_only_totals for launch in (*a, *b))
    first, second = (
        [median(t) for each in side if not each.error and (t := each.times(stage, by_mean))] for side in (a, b)
    )
    return first, second


def paired_times(a: Sequence[Launch], b: Sequence[Launch], stage: str = WHOLE) -> list[tuple[float, float]]:
    """Pair the arms' times. A failure ends a comparison, so only its last launch can lack a partner."""
    if a and a[0].work.is_in_turns:
        return [
            _of_turns(x, y, stage) for x, y in zip(a, b, strict=False) if not (x.error or y.error) and x.times(stage)
        ]
    return list(zip(*medians(a, b, stage), strict=False))


def _of_turns(a: Launch, b: Launch, stage: str) -> tuple[float, float]:
    """Return A's median, and that times the median ratio of B's turns to the turns of A that lay next to them."""
    if stage == WHOLE and a.work.is_in_short_turns:
        prefill, decode = (_of_turns(a, b, each) for each in STAGES)
        return prefill[0] + decode[0], prefill[1] + decode[1]
    ours = a.times_by_turn(stage)
    theirs = b.times_by_turn(stage)
    a_ms = median(ours.values())
    logs = [math.log(theirs[row] / ours[row]) for row in ours if row in theirs]
    return a_ms, a_ms * math.exp(median(logs)) if logs else median(theirs.values())


class Decision(NamedTuple):
    verdict: Verdict
    pairs: int
    ratio: Ratio | None


def log_ratios(pairs: Pairs) -> list[float]:
    return [math.log(b / a) for a, b in pairs]


def paired_ratio(pairs: Pairs, critical_t: float) -> Ratio:
    logs = log_ratios(pairs)
    return ratio_around(fmean(logs), critical_t * stdev(logs) / math.sqrt(len(logs)))


def ratio_around(centre: float, half: float) -> Ratio:
    return Ratio(value=math.exp(centre), low=math.exp(centre - min(half, 50)), high=math.exp(centre + min(half, 50)))


def verdict_of(ratio: Ratio, margin: float) -> Verdict:
    """Judge a ratio. Each needs the whole interval on its side of the margin."""
    slow = 1 + margin
    fast = 1 / (1 + margin)
    if ratio.low > slow:
        return "slower"
    if ratio.high < fast:
        return "faster"
    return "unchanged" if fast < ratio.low and ratio.high < slow else "undecided"


def decide(pairs: Pairs, design: Design, margin: float | None = None) -> Decision:
    """Decide on all the pairs. The intervals of all looks hold together, so the ratio lies in what they share."""
    looks = [paired_ratio(pairs[:look], t) for look, t in design.critical_t.items() if look <= len(pairs)]
    if not looks:
        return Decision("undecided", len(pairs), None)
    value = math.exp(fmean(log_ratios(pairs)))
    low = min(max(each.low for each in looks), value)
    high = max(min(each.high for each in looks), value)
    ratio = Ratio(value=value, low=low, high=high)
    return Decision(verdict_of(ratio, margin or design.margin), len(pairs), ratio)


def decide_stages(a: Sequence[Launch], b: Sequence[Launch], design: Design) -> dict[str, Decision]:
    """Decide on the whole time, and on each stage that has a margin."""
    margins = [(WHOLE, design.margin), *design.stage_margins.items()]
    return {stage: decide(paired_times(a, b, stage), design, margin) for stage, margin in margins}


def open_stages(a: Sequence[Launch], b: Sequence[Launch], design: Design, is_quick: bool = False) -> list[Stage]:
    """Return the stages that need more pairs. The whole time needs both."""
    last_look = max(design.critical_t) if is_quick else design.last_due_look or max(design.critical_t)
    undecided = [
        stage
        for stage, each in decide_stages(a, b, design).items()
        if each.verdict == "undecided" and each.pairs < last_look
    ]
    return [stage for stage in STAGES if WHOLE in undecided or stage in undecided]
