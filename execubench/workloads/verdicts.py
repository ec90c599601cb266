"""What grading takes and gives: a finished conversation, and its scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from execubench.schemas.request import Exchange
from execubench.schemas.summary import Better
from execubench.schemas.workload import Row
from execubench.workloads.replies import whole_reply


@dataclass(frozen=True)
class Conversation:
    row: Row
    exchanges: Sequence[Exchange]
    outputs_folder: Path | None = None

    def reply(self, step: int = 0) -> str | None:
        """Return a reply. None if that request failed or was never reached, which makes its answer wrong."""
        answered = step < len(self.exchanges) and self.exchanges[step].status == "ok"
        return whole_reply(self.exchanges[step]) if answered else None


@dataclass(frozen=True)
class Tally:
    """``hits`` out of ``of``. A cell's figure is the sum of the one over the sum of the other."""

    hits: float
    of: float = 1


@dataclass(frozen=True)
class Unscored:
    """The row does not count towards this metric. If no row does, the metric is null with this reason."""

    reason: str


@dataclass(frozen=True)
class Verdict:
    scores: Mapping[str, Tally | Unscored]
    """The first is the cell's headline."""
    detail: str | None = None


@dataclass(frozen=True)
class Explanation:
    """A row's verdict, for a reader."""

    expected: Sequence[str] = ()
    why: str | None = None
    """Why it is wrong. It is shown only if it is."""


@dataclass(frozen=True)
class ScoreDefinition:
    formula: str
    better: Better = "higher"
    unit: str = "share"
    is_exponential: bool = False
    """The figure is e to the power of the tallies' ratio."""
    statistic: Literal["mean", "max"] = "mean"
    or_else: str | None = None
    """The score that it equals in a job that does not give it."""


def any_of(answers: Sequence[str]) -> str:
    return " or ".join(f'"{answer}"' for answer in answers)
