"""A comparison's launches: their times, their paired ratios with a verdict, and where their replies differ.

Times are computed afresh from the clock readings. The harness stops by the verdict, so this needs neither numpy nor
scipy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

from execubench.common.text import shared_length
from execubench.engines.timing import latency_ms
from execubench.harness.measurement import Measurement, measurements
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.comparison import Design, Ratio, Side, TokenDifference, Verdict
from execubench.schemas.protocol import Thresholds
from execubench.schemas.request import RequestRecord
from execubench.store.raw import RawJob

WHOLE = "whole"
NO_SPEED = "No request gave a speed: each ended early, or was too short for the engine's clock."
MISCOUNTED = ("prompt_length", "uncertain_count")
Replies = dict[str, str]

Pairs = Sequence[tuple[float, float]]


def launch_name(number: int, side: Side) -> str:
    return f"{number:03}-{side}"


def quality_name(index: int, side: Side) -> str:
    return f"quality-{index}-{side}"


def profile_name(side: Side) -> str:
    return f"profile-{side}"


def side_at(number: int, first: Side) -> Side:
    """Return the arm of a launch, counted from 0. With `a` first: ABBA ABBA."""
    return first if number % 4 in (0, 3) else "b" if first == "a" else "a"


@dataclass(frozen=True)
class Launch:
    raw: RawJob
    bucket: str | None = None

    @cached_property
    def measurements(self) -> list[Measurement]:
        return [each for each in measurements(self.raw) if self.bucket in (None, each.request.bucket)]

    @property
    def requests(self) -> list[RequestRecord]:
        return [each.request for each in self.measurements if each.request.status == "ok"]

    @property
    def error(self) -> str | None:
        if self.raw.job.failure:
            return self.raw.job.failure
        if self.times():
            return None
        reasons = {each.left_out for each in self.measurements}
        if miscounted := sorted(reason for reason in reasons if reason in MISCOUNTED):
            return f"No request ran as planned ({', '.join(miscounted)}). See requests.jsonl."
        return NO_SPEED

    @property
    def has_only_totals(self) -> bool:
        return any(each.execution and not each.execution.latencies_ms for each in self.requests)

    def times(self, stage: str = WHOLE, by_mean: bool = False) -> list[float]:
        """Return the milliseconds of each request that counts."""
        found = (_stages_ms(each, by_mean).get(stage) for each in self.measurements if not each.left_out)
        return [each for each in found if each]

    def times_by_turn(self, stage: str) -> dict[str, float]:
        counted = (each for each in self.measurements if not each.left_out)
        return {each.request.row: time for each in counted if (time := _stages_ms(each, by_mean=False).get(stage))}


def _stages_ms(measured: Measurement, by_mean: bool) -> dict[str, float]:
    if measured.request.execution:
        return {WHOLE: latency_ms(measured.request.execution, by_mean)}
    derived = measured.derived
    if not derived.decode_tps or derived.ttft_ms is None:
        return {}
    decode_ms = 1000 * (derived.decode_steps or 0) / derived.decode_tps
    return {WHOLE: derived.ttft_ms + decode_ms, "prefill": derived.ttft_ms, "decode": decode_ms}


def transient_failure(a: Sequence[Launch], b: Sequence[Launch]) -> Launch | None:
    """Return a launch whose failure says nothing of its build: it came after a good one, the clock was stepped,
    or its files changed."""
    for side in (a, b):
        for earlier_launches, launch in enumerate(side):
            clock_stepped = any(each.left_out == "clock_disagreement" for each in launch.measurements)
            if launch.error and (earlier_launches or clock_stepped or launch.raw.job.files_changed):
                return launch
    return None


def launches_in(folder: Path, side: Side, thresholds: Thresholds | None = None) -> list[Launch]:
    return [Launch(RawJob(each, thresholds)) for each in sorted(folder.glob(f"[0-9][0-9][0-9]-{side}/"))]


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
    if a and a[0].raw.job.spec.workloads[0].is_in_turns:
        return [
            _of_turns(x, y, stage) for x, y in zip(a, b, strict=False) if not (x.error or y.error) and x.times(stage)
        ]
    return list(zip(*medians(a, b, stage), strict=False))


def _of_turns(a: Launch, b: Launch, stage: str) -> tuple[float, float]:
    """Return A's median, and that times the median ratio of B's turns to the turns of A that lay next to them."""
    ours = a.times_by_turn(stage)
    theirs = b.times_by_turn(stage)
    a_ms = median(ours.values())
    logs = [math.log(theirs[row] / ours[row]) for row in ours if row in theirs]
    return a_ms, a_ms * math.exp(median(logs)) if logs else median(theirs.values())


def replies_of(jobs: Sequence[RawJob]) -> Replies:
    """Return the first reply of each row, since later turns have other prompts once one reply differs.

    The repetitions of a speed prompt count as one.
    """
    requests = (each for raw in jobs for each in raw.requests if each.phase == "measure" and each.status == "ok")
    return {
        f"{each.workload} {each.bucket} {each.row}": each.reply
        for each in requests
        if not each.step and not each.execution and (each.workload != "speed" or each.row == "0")
    }


def partings(a: Replies, b: Replies) -> Iterator[tuple[str, int]]:
    """Yield each row whose replies differ, with the characters that they share."""
    return ((row, shared_length(a[row], b[row])) for row in a if row in b and a[row] != b[row])


def first_difference(a: Replies, b: Replies, tokenizer: Tokenizer) -> TokenDifference | None:
    """Return the earliest difference of any row."""
    found = [
        TokenDifference(
            row=row, characters=characters, token=shared_length(tokenizer.encode(a[row]), tokenizer.encode(b[row]))
        )
        for row, characters in partings(a, b)
    ]
    return min(found, key=lambda each: each.token, default=None)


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
    """Decide at the first look that gives a verdict, or else at the last that was reached.

    Pairs beyond it are not used.
    """
    decision = Decision("undecided", len(pairs), None)
    for look, critical_t in sorted(design.critical_t.items()):
        if look <= len(pairs) and decision.verdict == "undecided":
            ratio = paired_ratio(pairs[:look], critical_t)
            decision = Decision(verdict_of(ratio, margin or design.margin), look, ratio)
    return decision


def decide_stages(a: Sequence[Launch], b: Sequence[Launch], design: Design) -> dict[str, Decision]:
    """Decide on the whole time, and on each stage that has a margin."""
    margins = [(WHOLE, design.margin), *design.stage_margins.items()]
    return {stage: decide(paired_times(a, b, stage), design, margin) for stage, margin in margins}


def is_settled(a: Sequence[Launch], b: Sequence[Launch], design: Design) -> bool:
    """Say whether a comparison needs no more launches: something is slower, or nothing is left to decide."""
    decisions = decide_stages(a, b, design).values()
    if any(each.verdict == "slower" for each in decisions):
        return True
    return all(each.verdict != "undecided" or each.pairs == max(design.critical_t) for each in decisions)
