"""Whether one model answers the same rows alike on two devices or runtimes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from execubench.analysis.estimates import score_estimate
from execubench.analysis.observations import Observation
from execubench.analysis.pooling import Share, cell_id
from execubench.analysis.tables import TableRow
from execubench.schemas.summary import Agreement
from execubench.store.raw import REQUESTS
from execubench.workloads.selection import row_rank

ROWS = 40


@dataclass(frozen=True)
class _Answers:
    cell: str
    metric: str
    rows: dict[str, TableRow]
    """Each row's headline score, in the order in which rows are chosen."""


def agreements(cells: Sequence[Sequence[Share]]) -> Iterator[Agreement]:
    """For every two quality cells that differ in nothing but the device or the runtime."""
    alike = defaultdict(list)
    for shares in cells:
        if shares[0].bucket.kind == "quality":
            alike[shares[0].key.model_dump_json(exclude={"device_id", "runtime"})].append(shares)
    for group in (each for each in alike.values() if len(each) > 1):
        pairs = combinations(filter(None, map(_fullest_replicate, group)), 2)
        yield from filter(None, (_compare(a, b) for a, b in pairs))


def _fullest_replicate(shares: Sequence[Share]) -> _Answers | None:
    wholes = defaultdict(list)
    for share in shares:
        wholes[share.whole].append(share)
    parts = max(wholes.values(), key=lambda parts: len({row for part in parts for row in part.finished}))
    if not (scores := [score for part in parts for score in part.scores]):
        return None
    if (spec := parts[0].job.spec).part:
        scores.sort(key=lambda score: row_rank(score["row"], spec.protocol.seed))
    metric = scores[0]["metric"]
    rows = {score["row"]: score for score in scores if score["metric"] == metric and score["of"]}
    return _Answers(cell_id(parts[0].key), metric, rows)


def _compare(a: _Answers, b: _Answers) -> Agreement | None:
    pairs = [(a.rows[row], b.rows[row]) for row in a.rows if row in b.rows][:ROWS]
    if not pairs:
        return None
    changes = [Observation("", REQUESTS, (), y["hits"] - x["hits"], x["of"], x["row"], x["cluster"]) for x, y in pairs]
    return Agreement(
        a=a.cell,
        b=b.cell,
        metric=a.metric,
        rows=len(pairs),
        texts_differ=sum(x["text_sha256"] != y["text_sha256"] for x, y in pairs),
        verdicts_differ=sum(change.value != 0 for change in changes),
        difference=score_estimate(changes, "difference"),
    )
