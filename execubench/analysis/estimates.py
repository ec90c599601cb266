"""From observations to a metric, and to the difference between two sets of answers, paired by row."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from statistics import fmean, median

from execubench.analysis import intervals
from execubench.analysis.metrics import PER_JOB, Definition
from execubench.analysis.pooling import CellPart, Evidence, Observation, cell_id
from execubench.analysis.tables import TableRow
from execubench.schemas.grid import ReferenceLink
from execubench.schemas.summary import Agreement, Estimate, Interval, Metric
from execubench.store.raw import REQUESTS
from execubench.workloads.selection import row_rank

Observations = Sequence[Observation]

MAX_EXPONENT = 700
TOO_FEW = "insufficient_samples"
# These describe the cell itself, and are no sample of anything larger.
COUNTS = ("kept", "eligible", "passed")

AGREEMENT_ROWS = 40
SAME_ROWS = {"workload", "bucket", "dataset_sha256", "method_sha256"}
ScorePairs = Sequence[tuple[TableRow, TableRow]]


def estimate_metric(name: str, definition: Definition, evidence: Evidence, looks: int = 1) -> Metric:
    scopes = sorted({each.scope for each in evidence.observations if each.scope})
    if len(scopes) > 1:
        evidence = Evidence([], f"its jobs measured different scopes ({', '.join(scopes)}). Report them apart")
    observations = evidence.observations
    clean = [each for each in observations if not each.flags]
    within_job = {"median": _median, "max": _max, "mean": _mean}[definition.statistic]
    if definition.is_exponential:
        within_job = _exponential_mean
    spread = definition.statistic == "median" or name in PER_JOB
    return Metric(
        **dict(_estimate(name, definition, observations, evidence.why_none, looks)),
        statistic=definition.statistic,
        unit=definition.unit,
        better=definition.better,
        provenance=definition.provenance if observations else "unknown",
        percentiles=intervals.percentiles([each.value for each in observations]) if spread and observations else {},
        by_job={
            job_id: within_job(group) for job_id, group in _grouped(observations, lambda each: each.job_id).items()
        },
        unflagged=_estimate(name, definition, clean, "every request is flagged", looks)
        if clean != observations
        else None,
        scope=scopes[0] if len(scopes) == 1 else None,
        source="; ".join(sorted({each.detail or "" for each in observations if each.scope})) or None,
    )


def _estimate(name: str, definition: Definition, observations: Observations, why_none: str, looks: int) -> Estimate:
    count = len(observations)
    if not count:
        return Estimate(value=None, reason=why_none, n=0)
    if definition.statistic == "max":
        return Estimate(value=_max(observations), n=count)
    if name in COUNTS:
        return Estimate(value=_mean(observations), n=count)
    if definition.statistic == "mean":
        estimate = score_estimate(observations, definition.unit)
        return _exponential(estimate) if definition.is_exponential else estimate
    if count < intervals.MIN_SAMPLES[50] and not definition.pools_many:
        return Estimate(value=None, reason=TOO_FEW, n=count)
    jobs = _grouped(observations, lambda each: each.job_id).values()
    interval = intervals.median_interval([[each.value for each in job] for job in jobs], looks)
    return Estimate(value=_median(observations), n=count, interval=interval)


def score_estimate(observations: Observations, unit: str) -> Estimate:
    """Estimate a score. A row that several replicates answered is still one row: it counts once, with its mean."""
    rows = [_merged(group) for group in _grouped(observations, lambda each: each.row).values()]
    return Estimate(value=_mean(rows), n=len(rows), interval=_score_interval(rows, unit))


def _exponential(estimate: Estimate) -> Estimate:
    interval = estimate.interval
    if interval:
        interval = interval.model_copy(update={"low": _exp(interval.low), "high": _exp(interval.high)})
    return estimate.model_copy(update={"value": _exp(estimate.value or 0), "interval": interval})


def _exponential_mean(observations: Observations) -> float:
    return _exp(_mean(observations))


def _exp(value: float) -> float:
    """A model that rules the text out has no finite perplexity, and records hold only finite numbers."""
    return math.exp(min(value, MAX_EXPONENT))


def _merged(replicates: Observations) -> Observation:
    first = replicates[0]
    hits = fmean(each.value for each in replicates)
    tries = fmean(each.of for each in replicates)
    return Observation(first.job_id, first.file, first.lines, hits, tries, first.row, first.cluster)


def _score_interval(rows: Observations, unit: str) -> Interval | None:
    clusters = _grouped(rows, lambda each: each.cluster).values()
    values = [row.value for row in rows]
    independent = len(clusters) == len(rows) and all(row.of == 1 for row in rows)
    if independent and unit == "share" and set(values) <= {0, 1}:
        return intervals.wilson(values.count(1), len(rows))
    if independent and unit == "difference" and set(values) <= {-1, 0, 1}:
        return intervals.bonett_price(values.count(1), values.count(-1), len(rows))
    # When every cluster scores alike, all resamples are equal and would claim certainty.
    if unit == "share" and (share := _mean(rows)) in (0, 1):
        return intervals.wilson(int(share) * len(clusters), len(clusters))
    interval = intervals.ratio_interval([(sum(r.value for r in group), sum(r.of for r in group)) for group in clusters])
    return interval if interval and interval.high - interval.low > 1e-9 else None


def _grouped(observations: Observations, key: Callable[[Observation], str]) -> dict[str, list[Observation]]:
    """Group observations in the order of their keys, so that a bootstrap does not depend on the order of the jobs."""
    groups = defaultdict(list)
    for observation in observations:
        groups[key(observation)].append(observation)
    return dict(sorted(groups.items()))


def _median(observations: Observations) -> float:
    return median(each.value for each in observations)


def _max(observations: Observations) -> float:
    return max(each.value for each in observations)


def _mean(observations: Observations) -> float:
    return sum(each.value for each in observations) / sum(each.of for each in observations)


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
        yield from filter(None, (_compare(a, b, AGREEMENT_ROWS) for a, b in pairs))


def against_references(cells: Sequence[Sequence[CellPart]], links: Sequence[ReferenceLink]) -> Iterator[Agreement]:
    """Yield the change from a reference's score to its model's, on all the rows that both answered."""
    by_model = defaultdict(list)
    for cell_parts in cells:
        if cell_parts[0].bucket.kind == "quality" and cell_parts[0].bucket.modality != "tokens":
            by_model[cell_parts[0].entry.model].append(cell_parts)
    for link in links:
        for ours in by_model[link.model]:
            rows = ours[0].key.model_dump(include=SAME_ROWS)
            # A reference that is also a model of the plan has a cell for each device and setting.
            cells = [each for each in by_model[link.reference] if each[0].key.model_dump(include=SAME_ROWS) == rows]
            if theirs := max(cells, key=partial(_likeness, ours), default=None):
                yield from filter(None, [_compare(_answers(theirs), _answers(ours), None)])


def _likeness(ours: Sequence[CellPart], theirs: Sequence[CellPart]) -> tuple[bool, bool]:
    return ours[0].key.device_id == theirs[0].key.device_id, ours[0].key.runtime == theirs[0].key.runtime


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
