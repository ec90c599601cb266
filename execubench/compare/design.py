"""Student's t for comparisons. The chance that any interval of a sweep misses, at any look, is at most 5%."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from execubench.compare.paired import ratio_around
from execubench.schemas.comparison import Design, Ratio

ALPHA = 0.05


def design_for(looks: Sequence[int], margin: float, comparisons: int) -> Design:
    critical = {look: round(critical_t(look - 1, len(looks) * comparisons), 6) for look in looks}
    return Design(margin=margin, comparisons=comparisons, critical_t=critical)


def critical_t(degrees: float, tests: int) -> float:
    """Two-sided, with Bonferroni's correction."""
    from scipy.special import stdtrit  # It is slow to import, and every run imports this module.

    return float(stdtrit(degrees, 1 - ALPHA / 2 / tests))


def unpaired_ratio(a: Sequence[float], b: Sequence[float], tests: int) -> Ratio:
    """Welch's interval on logs. Each side needs two values."""
    logs = [[math.log(each) for each in side] for side in (a, b)]
    shares = [variance(side) / len(side) for side in logs]
    spread = sum(share**2 / (len(side) - 1) for share, side in zip(shares, logs, strict=True))
    half = critical_t(sum(shares) ** 2 / spread, tests) * math.sqrt(sum(shares)) if spread else 0
    return ratio_around(fmean(logs[1]) - fmean(logs[0]), half)
