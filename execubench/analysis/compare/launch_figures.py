"""The launches behind a comparison's row, for its page and for `trace`."""

from dataclasses import dataclass
from pathlib import Path

from execubench.harness.pairs.launches import WHOLE, Launch, launches_in, paired_times
from execubench.schemas.comparison import SIDES


@dataclass(frozen=True)
class Pair:
    a: Launch
    b: Launch
    a_ms: float
    b_ms: float


def pairs_in(folder: Path, stage: str = WHOLE) -> list[Pair]:
    """Return the pairs of launches that have times, in order."""
    a, b = (
        [each for each in launches_in(folder, side) if not each.error and each.raw.job.state != "interrupted"]
        for side in SIDES
    )
    return [Pair(x, y, *times) for x, y, times in zip(a, b, paired_times(a, b, stage), strict=False)]
