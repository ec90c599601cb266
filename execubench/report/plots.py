"""Static plots, as SVG that follows the reader's light or dark mode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from execubench.analysis.ranking import Figure, ranking_of
from execubench.common.text import printable
from execubench.report.answer import column_label, entry_settings
from execubench.report.names import as_shown
from execubench.report.results import render
from execubench.schemas.summary import Summary

MAX_ENTRIES = 20
MAX_COLUMNS = 6
MAX_LABEL = 56
MAX_TICKS = 7
# A wide interval's low end can round to zero, which has no logarithm.
MIN_RATIO = 1e-9


@dataclass(frozen=True)
class Mark:
    label: str
    style: str
    value: float | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Panel:
    """Marks along one axis. With a ``band`` they are dots on a logarithmic scale, and without one, bars from zero."""

    title: str
    marks: Sequence[Mark]
    band: tuple[float, float] | None = None

    @cached_property
    def ends(self) -> tuple[float, float]:
        values = [each for mark in self.marks for each in (mark.value, *(mark.interval or ())) if each is not None]
        values += self.band or [0]
        return min(values), max(values) if any(values) else 1

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        low, high, at = (math.log(max(each, MIN_RATIO)) if self.band else each for each in (*self.ends, value))
        return (at - low) / (high - low or 1)

    def ticks(self) -> list[float]:
        low, high = self.ends
        if self.band and high > 5 * low:
            found = _round_numbers(max(low, MIN_RATIO), high)
            every = math.ceil(len(found) / MAX_TICKS)
            return found[found.index(1) % every if 1 in found else 0 :: every]
        least = (high - low or 1) / (MAX_TICKS - 1)
        step = _round_numbers(least, 10 * least)[0]
        step = min(step, 1) if self.band else step
        return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _round_numbers(low: float, high: float) -> list[float]:
    """Return those of 1, 2, 5, 10, 20 and so on, and of their tenths and hundredths, that lie in a range."""
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    return [each for power in powers for digit in (1, 2, 5) if low <= (each := digit * 10.0**power) <= high]


def ranking_svg(summary: Summary) -> str:
    """Plot a run's ranking for Prefect's UI, with a panel for each column."""
    ranking = ranking_of(as_shown(summary, {}))
    entries = list(zip(ranking.entries, entry_settings(ranking), strict=True))[:MAX_ENTRIES]
    panels = []
    for column in list(ranking.columns)[-MAX_COLUMNS:]:
        scale = 100 if ranking.columns[column].metric.unit in ("share", "rate") else 1
        marks = []
        for entry, setting in entries:
            name = ", ".join(filter(None, [f"{entry.first.model} on {entry.first.device}", setting]))
            marks.append(_bar(printable(name)[:MAX_LABEL], entry.figures.get(column), scale))
        panels.append(Panel(printable(column_label(column, ranking)) + (", %" if scale > 1 else ""), marks))
    return render("plot.svg.jinja", panels=panels)


def _bar(label: str, found: Figure | None, scale: int) -> Mark:
    if found is None:
        return Mark(label, "ink")
    interval = found.metric.interval
    return Mark(label, "ink", scale * found.value, (scale * interval.low, scale * interval.high) if interval else None)
