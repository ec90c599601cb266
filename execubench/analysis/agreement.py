"""Whether one model answers the same rows alike on two devices or runtimes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from execubench.analysis.estimates import score_estimate
from execubench.analysis.observations import Observation
from execubench.analysis.pooling import Share, cell_id
from execubench.analysis.tables import TableRow
from execubench.schemas.summary import Agreement
from execubench.store.raw import REQUESTS
from execubench.workloads.selection import row_rank

ROWS = 40


def agreements(cells: Sequence[Sequence[Share]]) -> Iterator[Agreement]:
    """For every two quality cells that differ in nothing but the device or the runtime."""
    alike = defaultdict(list)
    for shares in cells:
        fullest = max(_wholes(shares), key=lambda share: len(share.finished))
        if fullest.bucket.kind == "quality" and fullest.scores:
            alike[fullest.key.model_dump_json(exclude={"device_id", "runtime"})].append(fullest)
    for group in alike.values():
        yield from filter(None, (_compare(a, b) for a, b in combinations(group, 2)))


def _wholes(shares: Sequence[Share]) -> Iterator[Share]:
    """The parts of a replicate as one share, with its scores in the order in which rows are chosen."""
    groups = defaultdict(list)
    for share in shares:
        groups[share.whole].append(share)
    for first, *rest in groups.values():
        scores, seed = [score for part in (first, *rest) for score in part.scores], first.job.spec.protocol.seed
        scores = sorted(scores, key=lambda score: row_rank(score["row"], seed)) if first.job.spec.part else scores
        yield replace(first, scores=scores, finished=first.finished.union(*(part.finished for part in rest)))


def _compare(a: Share, b: Share) -> Agreement | None:
    metric = a.scores[0]["metric"]
    of_a, of_b = _headline_scores(a, metric), _headline_scores(b, metric)
    pairs = [(of_a[row], of_b[row]) for row in of_a if row in of_b][:ROWS]
    if not pairs:
        return None
    changes = [
        Observation(b.job.job_id, REQUESTS, y["lines"], y["hits"] - x["hits"], x["of"], x["row"], x["cluster"])
        for x, y in pairs
    ]
    return Agreement(
        a=cell_id(a.key),
        b=cell_id(b.key),
        metric=metric,
        rows=len(pairs),
        texts_differ=sum(x["text_sha256"] != y["text_sha256"] for x, y in pairs),
        verdicts_differ=sum(change.value != 0 for change in changes),
        difference=score_estimate(changes, "difference"),
    )


def _headline_scores(share: Share, metric: str) -> dict[str, TableRow]:
    return {score["row"]: score for score in share.scores if score["metric"] == metric and score["of"]}
