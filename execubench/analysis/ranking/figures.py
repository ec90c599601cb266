"""The figures of a summary that can stand for a model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from execubench.schemas.summary import Cell, Metric

MEMORY = "peak_memory_mib"
SHAPE = re.compile(r"p([0-9]+)-d([0-9]+)")
# Two peaks differ if they are further apart than both of these.
MEMORY_NOISE_MIB = 2
MEMORY_NOISE_SHARE = 0.02


@dataclass(frozen=True)
class Figure:
    """A metric of a cell that has a value."""

    cell: Cell
    name: str
    value: float

    @property
    def metric(self) -> Metric:
        return self.cell.metrics[self.name]

    @property
    def merit(self) -> float:
        """Its value, signed so that more is better."""
        return -self.value if self.metric.better == "lower" else self.value

    @property
    def counts_right_answers(self) -> bool:
        is_score = self.cell.kind == "quality" and self.name == self.cell.headline
        return is_score and (self.metric.unit, self.metric.better) == ("share", "higher")

    def differs_from(self, other: "Figure") -> bool | None:
        """Say whether two figures are further apart than their noise. None if that is not known."""
        if self.metric.unit == "MiB":
            return abs(self.value - other.value) > max(MEMORY_NOISE_MIB, MEMORY_NOISE_SHARE * other.value)
        if self.metric.interval and other.metric.interval:
            return not self.metric.interval.overlaps(other.metric.interval)
        return None


def figure_of(cell: Cell, name: str | None) -> Figure | None:
    metric = cell.metrics.get(name or "")
    value = metric.best_value if metric else None
    return Figure(cell, name, value) if name and value is not None else None


def peak_of(cells: Iterable[Cell]) -> Figure | None:
    """Return the highest peak of these cells' processes. On a Mac that is its footprint, since RSS misses Metal."""
    peaks: list[Figure] = []
    for cell in cells:
        names = ["peak_footprint_mib"] if "peak_footprint_mib" in cell.metrics else ["peak_rss_mib", "launch_peak_mib"]
        peaks += filter(None, (figure_of(cell, name) for name in names))
    return max(peaks, key=lambda each: each.value, default=None)


def shape_of(cell: Cell) -> tuple[int, int] | None:
    """Return a speed cell's prompt tokens and decode steps."""
    found = SHAPE.fullmatch(cell.bucket or "") if cell.workload == "speed" else None
    return (int(found[1]), int(found[2])) if found else None


def threads_of(cell: Cell) -> int | None:
    return cell.key.runtime.threads if cell.key else None
