"""Holds a model's figures to a plan's limits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from execubench.analysis.ranking.figures import MEMORY, Figure
from execubench.schemas.plan import PlanLimits


@dataclass(frozen=True)
class LimitCheck:
    what: str
    limit: float
    figure: Figure | None
    """None if it was not measured, which does not meet a limit."""

    @property
    def is_met(self) -> bool:
        if self.figure is None:
            return False
        is_most = self.figure.metric.better == "lower"
        return self.figure.value <= self.limit if is_most else self.figure.value >= self.limit

    @property
    def is_close(self) -> bool:
        """Whether the limit lies within the figure's interval."""
        interval = self.figure.metric.interval if self.figure else None
        return bool(interval and interval.low < self.limit < interval.high)


def checks_of(figures: Mapping[str, Figure], scores: Mapping[str, Figure], limits: PlanLimits) -> Iterator[LimitCheck]:
    """Yield a check for each limit. ``scores`` has some model's figure for every score of the table."""
    for what, column, limit in (
        ("memory", MEMORY, limits.max_memory_mib),
        ("first token", "ttft_ms", limits.max_first_token_ms),
        ("decode rate", "decode_tps", limits.min_decode_tps),
    ):
        if limit is not None:
            yield LimitCheck(what, limit, figures.get(column))
    if limits.min_score is not None:
        for column in [name for name, each in scores.items() if each.counts_right_answers] or ["score"]:
            yield LimitCheck(column, limits.min_score, figures.get(column))
