"""Paired ratios and their verdict. The harness decides by this when to stop, so it needs neither numpy nor scipy."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from execubench.harness.pairs.launches import WHOLE, Launch, paired_times
from execubench.schemas.comparison import Design, Ratio, Verdict

Pairs = Sequence[tuple[float, float]]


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
