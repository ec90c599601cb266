"""Whether the headline times are known well enough, for a run that adds jobs until they are."""

from execubench.analysis.statistics.intervals import NEWEST_METHOD, MedianIntervals
from execubench.analysis.statistics.threads import METRICS
from execubench.schemas.grid import Precision
from execubench.schemas.summary import Cell, MedianMethod

# The fewest jobs whose range covers their median with 99%.
FIRST_LOOK = 8


def looks_up_to(limit: int) -> list[int]:
    """Return the numbers of jobs at which the precision is tested: 8, 16, 32 and so on, and the limit."""
    doubled = (FIRST_LOOK * 2**step for step in range(limit.bit_length()))
    return [*(look for look in doubled if look < limit), limit]


def median_intervals(precision: Precision | None, method: MedianMethod = NEWEST_METHOD.method) -> MedianIntervals:
    return MedianIntervals(method, len(precision.looks) if precision else 1)


def precision_of(cell: Cell) -> float | None:
    """Return how far the furthest end of a headline interval is from its value, as a share. None if one has none."""
    shares = []
    for name in METRICS[str(cell.kind)]:
        metric = cell.metrics.get(name)
        if metric is None or not metric.value or metric.interval is None:
            return None
        shares.append(max(metric.value - metric.interval.low, metric.interval.high - metric.value) / metric.value)
    return max(shares)


def is_timed(cell: Cell) -> bool:
    return cell.kind in METRICS and bool(cell.metrics)


def is_precise(cell: Cell, precision: Precision) -> bool:
    found = precision_of(cell)
    return found is not None and found <= precision.target
