"""Two sets of answers to the same rows, paired by row."""

from collections.abc import Iterable, Sequence

from execubench.analysis.observations import Observation
from execubench.analysis.statistics.estimates import score_estimate
from execubench.analysis.tables import TableRow
from execubench.schemas.summary import Estimate
from execubench.store.raw import REQUESTS

ScorePairs = Sequence[tuple[TableRow, TableRow]]


def headline_scores(replicates: Iterable[Sequence[TableRow]]) -> dict[str, TableRow]:
    """Return each row's first score, from the replicate that answered the most rows."""
    scores = max(replicates, key=lambda scores: len({score["row"] for score in scores}))
    return {score["row"]: score for score in scores if score["metric"] == scores[0]["metric"] and score["of"]}


def paired(a: dict[str, TableRow], b: dict[str, TableRow]) -> ScorePairs:
    return [(a[row], b[row]) for row in a if row in b]


def score_change(pairs: ScorePairs) -> Estimate:
    """Estimate B's score less A's, with its interval."""
    changes = [Observation("", REQUESTS, (), b["hits"] - a["hits"], a["of"], a["row"], a["cluster"]) for a, b in pairs]
    return score_estimate(changes, "difference")


def count_differing(pairs: ScorePairs, column: str) -> int:
    return sum(a[column] != b[column] for a, b in pairs)
