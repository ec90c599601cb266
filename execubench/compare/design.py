"""A comparison's critical values, by which all intervals of time in a sweep hold together at 95%."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance

from execubench.analysis.intervals import ALPHA
from execubench.harness.ratios import ratio_around
from execubench.schemas.comparison import Ratio
from execubench.schemas.pairs import Design, Order, Stage


def design_for(
    looks: Sequence[int],
    margin: float,
    comparisons: int,
    order: Order = "launches",
    stage_margins: Mapping[Stage, float] | None = None,
    last_due_look: int | None = None,
) -> Design:
    """Return a design by which the chance that any interval of a sweep misses, at any look, is at most 5%."""
    stages = dict(stage_margins or {})
    tests = len(looks) * comparisons * (1 + len(stages))
    critical = {look: round(critical_t(look - 1, tests), 6) for look in looks}
    return Design(
        margin=margin,
        comparisons=comparisons,
        critical_t=critical,
        order=order,
        stage_margins=stages,
        last_due_look=last_due_look,
    )


def in_sweep_of(comparisons: int, design: Design) -> Design:
    """Return the design as it is in a sweep of so many comparisons."""
    return design_for(
        list(design.critical_t), design.margin, comparisons, design.order, design.stage_margins, design.last_due_look
    )


def critical_t(degrees: float, tests: int) -> float:
    """Return the two-sided critical t, with Bonferroni's correction."""
    from scipy.special import stdtrit  # It is slow to import, and every run imports this module.

    return float(stdtrit(degrees, 1 - ALPHA / 2 / tests))


def unpaired_ratio(a: Sequence[float], b: Sequence[float], tests: int) -> Ratio:
    """Return the ratio of two samples, with Welch's interval on their logs. Each side needs two values."""
    logs = [[math.log(each) for each in side] for side in (a, b)]
    shares = [variance(side) / len(side) for side in logs]
    spread = sum(share**2 / (len(side) - 1) for share, side in zip(shares, logs, strict=True))
    half = critical_t(sum(shares) ** 2 / spread, tests) * math.sqrt(sum(shares)) if spread else 0
    return ratio_around(fmean(logs[1]) - fmean(logs[0]), half)
