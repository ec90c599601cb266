"""Which of several thread counts is fastest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from execubench.schemas.summary import BestThreads, Cell, Metric

METRICS = {"speed": ("prefill_tps", "decode_tps"), "tensor": ("latency_ms",)}


def best_threads(cells: Sequence[Cell]) -> Iterator[BestThreads]:
    sweeps: dict[str, dict[int, Cell]] = defaultdict(dict)
    for cell in cells:
        if cell.kind in METRICS and cell.key and cell.key.runtime.threads:
            others = cell.key.model_dump_json(exclude={"runtime": {"threads"}})
            sweeps[others][cell.key.runtime.threads] = cell
    for sweep in sweeps.values():
        for name in METRICS[str(next(iter(sweep.values())).kind)]:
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
