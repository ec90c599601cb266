"""Two sets of answers, paired by row: a model's on two devices or runtimes, or a model's and its reference's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product

from execubench.analysis.observations import Observation
from execubench.analysis.pooling import CellPart, cell_id
from execubench.analysis.statistics.estimates import score_estimate
from execubench.analysis.tables import TableRow
from execubench.schemas.grid import ReferenceLink
from execubench.schemas.summary import Agreement, Estimate
from execubench.store.raw import REQUESTS
from execubench.workloads.selection import row_rank

ROWS = 40
SAME_ROWS = {"workload", "bucket", "dataset_sha256", "method_sha256"}
ScorePairs = Sequence[tuple[TableRow, TableRow]]


@dataclass(frozen=True)
class _Answers:
    cell: str
    rows: dict[str, TableRow]
    """Each row's headline score, in the order in which rows are chosen."""


def agreements(cells: Sequence[Sequence[CellPart]]) -> Iterator[Agreement]:
    """Yield the agreement of every two quality cells that differ in nothing but the device or the runtime.

    Cells that score tokens have no answers to agree on.
    """
    alike = defaultdict(list)
    for cell_parts in cells:
        bucket = cell_parts[0].bucket
        if bucket.kind == "quality" and bucket.modality != "tokens":
            alike[cell_parts[0].key.model_dump_json(exclude={"device_id", "runtime"})].append(cell_parts)
    for group in (each for each in alike.values() if len(each) > 1):
        pairs = combinations(map(_answers, group), 2)
        yield from filter(None, (_compare(a, b, ROWS) for a, b in pairs))


def against_references(cells: Sequence[Sequence[CellPart]], links: Sequence[ReferenceLink]) -> Iterator[Agreement]:
    """Yield the change from a reference's score to its model's, on all the rows that both answered."""
    by_model = defaultdict(list)
    for cell_parts in cells:
        if cell_parts[0].bucket.kind == "quality" and cell_parts[0].bucket.modality != "tokens":
            by_model[cell_parts[0].entry.model].append(cell_parts)
    for link in links:
        for theirs, ours in product(by_model[link.reference], by_model[link.model]):
            if theirs[0].key.model_dump(include=SAME_ROWS) == ours[0].key.model_dump(include=SAME_ROWS):
                yield from filter(None, [_compare(_answers(theirs), _answers(ours), None)])


def _answers(cell_parts: Sequence[CellPart]) -> _Answers:
    replicates: dict[str, list[TableRow]] = defaultdict(list)
    for cell_part in cell_parts:
        replicates[cell_part.whole] += cell_part.scores
    spec = cell_parts[0].job.spec
    if spec.part:
        for scores in replicates.values():
            scores.sort(key=lambda score: row_rank(score["row"], spec.protocol.seed))
    return _Answers(cell_id(cell_parts[0].key), headline_scores(replicates.values()))


def _compare(a: _Answers, b: _Answers, most_rows: int | None) -> Agreement | None:
    pairs = paired(a.rows, b.rows)[:most_rows]
    if not pairs:
        return None
    return Agreement(
        a=a.cell,
        b=b.cell,
        metric=pairs[0][0]["metric"],
        rows=len(pairs),
        texts_differ=count_differing(pairs, "text_sha256"),
        verdicts_differ=count_differing(pairs, "hits"),
        difference=score_change(pairs),
    )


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
