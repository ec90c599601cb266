"""What the intervals of the headline times decide: the fastest thread count, and whether more jobs are needed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from execubench.schemas.grid import Precision
from execubench.schemas.summary import BestThreads, Cell, Metric

HEADLINE_TIMES = {"speed": ("prefill_tps", "decode_tps"), "tensor": ("latency_ms",)}
# The fewest jobs whose range covers their median with 99%.
FIRST_LOOK = 8


def best_threads(cells: Sequence[Cell]) -> Iterator[BestThreads]:
    sweeps: dict[str, dict[int, Cell]] = defaultdict(dict)
    for cell in cells:
        if cell.kind in HEADLINE_TIMES and cell.key and cell.key.runtime.threads:
            others = cell.key.model_dump_json(exclude={"runtime": {"threads"}})
            sweeps[others][cell.key.runtime.threads] = cell
    for sweep in sweeps.values():
        for name in HEADLINE_TIMES[str(next(iter(sweep.values())).kind)]:
            measured = {
                count: metric
                for count, cell in sorted(sweep.items())
                if (metric := cell.metrics.get(name)) and metric.by_job
            }
            if len(measured) > 1:
                candidates = _candidates(measured)
                best = candidates[0] if len(candidates) == 1 else None
                yield BestThreads(
                    cells=[sweep[each].id for each in measured], metric=name, best=best, candidates=candidates
                )


def _candidates(measured: Mapping[int, Metric]) -> list[int]:
    """Return the count with the best median, and then those whose interval meets its own or is unknown."""
    choose = max if next(iter(measured.values())).better == "higher" else min
    leader = choose(measured, key=lambda count: measured[count].best_value or 0)
    ours = measured[leader].interval
    close = []
    for count, metric in measured.items():
        theirs = metric.interval
        is_apart = ours and theirs and not ours.overlaps(theirs)
        if count != leader and not is_apart:
            close.append(count)
    return [leader, *close]


def looks_up_to(limit: int) -> list[int]:
    """Return the numbers of jobs at which the precision is tested: 8, 16, 32 and so on, and the limit."""
    doubled = (FIRST_LOOK * 2**step for step in range(limit.bit_length()))
    return [*(look for look in doubled if look < limit), limit]


def looks_of(precision: Precision | None) -> int:
    return len(precision.looks) if precision else 1


def precision_of(cell: Cell) -> float | None:
    """Return how far the furthest end of a headline interval is from its value, as a share. None if one has none."""
    shares = []
    for name in HEADLINE_TIMES[str(cell.kind)]:
        metric = cell.metrics.get(name)
        if metric is None or not metric.value or metric.interval is None:
            return None
        shares.append(max(metric.value - metric.interval.low, metric.interval.high - metric.value) / metric.value)
    return max(shares)


def is_timed(cell: Cell) -> bool:
    return cell.kind in HEADLINE_TIMES and bool(cell.metrics)


def is_precise(cell: Cell, precision: Precision) -> bool:
    found = precision_of(cell)
    return found is not None and found <= precision.target
