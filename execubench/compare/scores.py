"""The change in each score from A to B, paired by row, and the work that only one of them has."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from execubench.analysis.estimates import ScorePairs, count_differing, headline_scores, paired, score_change
from execubench.analysis.pooling import replicate_of
from execubench.analysis.tables import TableRow
from execubench.schemas.comparison import AccuracyChange, Lack
from execubench.schemas.job import JobSpec, RuntimeIdentity
from execubench.schemas.workload import Bucket, Row
from execubench.store.raw import RawJob
from execubench.workloads.bfcl.conversation import IRRELEVANCE
from execubench.workloads.registry import USER_FILE, find_workload

Grader = Callable[[RawJob], Iterable[TableRow]]

SAME_ROWS = "Run the same rows in both."


@dataclass
class ScoredWork:
    """One bucket of one arm."""

    workload: str
    bucket: Bucket | None = None
    """None for work that became no job."""
    rows: dict[str, Row] = field(default_factory=dict)
    """Those that were planned, in order."""
    scores: dict[str, TableRow] = field(default_factory=dict)
    failure: str | None = None
    is_at_fault: bool = False
    """Whether the failure is the model's."""
    runtime: RuntimeIdentity | None = None
    is_published: bool = False
    """A user's rows then have other ids and hashes."""

    @property
    def name(self) -> str:
        return f"{self.workload} {self.bucket.name}" if self.bucket else self.workload


def scored_work(jobs: Iterable[RawJob], grade: Grader, is_published: bool = False) -> list[ScoredWork]:
    """Grade the jobs. Shards pool, and of several replicates the one with the most rows counts."""
    found: dict[tuple[str, ...], ScoredWork] = {}
    replicates: dict[tuple[str, ...], dict[str, list[TableRow]]] = defaultdict(lambda: defaultdict(list))
    for raw in jobs:
        scores = list(grade(raw))
        for each in planned_work(raw.job.spec):
            assert each.bucket
            key = (each.workload, each.bucket.model_dump_json(), raw.job.spec.runtime.model_dump_json())
            work = found.setdefault(key, each)
            work.rows |= each.rows
            work.is_published = is_published
            work.failure = work.failure or raw.job.failure
            work.is_at_fault |= raw.job.state == "failed"
            replicates[key][replicate_of(raw.job)] += [row for row in scores if row["bucket"] == each.bucket.name]
    for each_key, work in found.items():
        work.scores = headline_scores(replicates[each_key].values())
    return list(found.values())


def planned_work(spec: JobSpec, failure: str | None = None) -> Iterator[ScoredWork]:
    work = spec.workloads[0]
    for bucket in (each for each in work.buckets if each.kind == "quality"):
        rows = {row.id: row for row in work.rows if row.bucket == bucket.name}
        yield ScoredWork(work.name, bucket, rows, failure=failure or bucket.not_applicable, runtime=spec.runtime)


def score_changes(a: Sequence[ScoredWork], b: Sequence[ScoredWork]) -> tuple[list[AccuracyChange], list[Lack]]:
    """Hold each of B's scores against A's. Whatever can't be paired, on either side, is a lack."""
    changes: list[AccuracyChange] = []
    lacks: list[Lack] = []
    partners = []
    for theirs in b:
        alike = [each for each in a if _is_same_work(each, theirs)]
        ours = max(
            alike, key=lambda each: (_is_asked_alike(each, theirs), each.runtime == theirs.runtime), default=None
        )
        partners += [each for each in alike if each is ours or _is_asked_alike(each, theirs)]
        if ours is None:
            lacks.append(_lack(f"A has no {theirs.name}", SAME_ROWS))
            continue
        pairs = _pairs(ours, theirs)
        changes += [_change(ours, theirs, pairs)] if pairs else []
        lacks += list(_lacks(ours, theirs, pairs))[:1]
    lacks += [_lack(f"B has no {each.name}", SAME_ROWS) for each in a if not any(each is other for other in partners)]
    return changes, list(dict.fromkeys([*lacks, *_unearned(changes)]))


def _is_same_work(a: ScoredWork, b: ScoredWork) -> bool:
    """The bucket of a file of questions is named by a hash of its rows."""
    is_any_bucket = a.workload == USER_FILE or not (a.bucket and b.bucket)
    return a.workload == b.workload and (is_any_bucket or a.name == b.name)


def _is_asked_alike(a: ScoredWork, b: ScoredWork) -> bool:
    return _has_same_dataset(a, b) or _match_in_order(a, b)


def _has_same_dataset(a: ScoredWork, b: ScoredWork) -> bool:
    ours, theirs = (
        each.bucket and (each.bucket.method_sha256, each.bucket.dataset and each.bucket.dataset.sha256)
        for each in (a, b)
    )
    return ours is not None and ours == theirs


def _match_in_order(a: ScoredWork, b: ScoredWork) -> bool:
    """Say whether published rows, whose ids and hashes are replaced, are the other side's by all that is left of them.

    That is the method, and for each row its length in tokens, its label, its tensors and what it is scored out of.
    One reply with two scores would show other answers.
    """
    if not ((a.is_published or b.is_published) and a.bucket and b.bucket and len(a.rows) == len(b.rows)):
        return False
    for x, y in zip(a.rows.values(), b.rows.values(), strict=True):
        if x.prompt_tokens != y.prompt_tokens:
            return False
        if any(x.data[key] != y.data[key] for key in ("label", "inputs") if key in x.data and key in y.data):
            return False
        ours, theirs = a.scores.get(x.id), b.scores.get(y.id)
        is_same_reply = ours and theirs and ours["text_sha256"] == theirs["text_sha256"]
        if ours and theirs and (ours["of"] != theirs["of"] or (is_same_reply and ours["hits"] != theirs["hits"])):
            return False
    return a.bucket.method_sha256 == b.bucket.method_sha256


def _pairs(a: ScoredWork, b: ScoredWork) -> ScorePairs:
    if _has_same_dataset(a, b):
        return paired(a.scores, b.scores)
    if not _match_in_order(a, b):
        return []
    return paired(
        a.scores, {ours: b.scores[theirs] for ours, theirs in zip(a.rows, b.rows, strict=True) if theirs in b.scores}
    )


def _change(a: ScoredWork, b: ScoredWork, pairs: ScorePairs) -> AccuracyChange:
    assert a.bucket
    assert b.bucket
    score = find_workload(a.workload).scores[pairs[0][0]["metric"].partition(":")[0]]
    sign = -1 if score.better == "lower" else 1
    ours, theirs = (
        sum(each["hits"] for each in side) / sum(each["of"] for each in side) for side in zip(*pairs, strict=True)
    )
    return AccuracyChange(
        name=b.name,
        a=ours,
        b=theirs,
        texts_differ=count_differing(pairs, "text_sha256") or count_differing(pairs, "hits"),
        change=score_change(pairs),
        workload=a.workload,
        better=score.better,
        unit=score.unit,
        rows_worse=sum(sign * (y["hits"] / y["of"] - x["hits"] / x["of"]) < 0 for x, y in pairs),
        rows_left_out=min(len(a.bucket.ineligible), len(b.bucket.ineligible)),
    )


def _lacks(a: ScoredWork, b: ScoredWork, pairs: ScorePairs) -> Iterator[Lack]:
    for side, work, other in (("B", b, a), ("A", a, b)):
        if work.failure and not (work.rows and work.scores.keys() >= work.rows.keys()):
            is_regression = side == "B" and work.is_at_fault and not other.failure
            yield _lack(f"{work.name} of {side}: {work.failure}", fails_in_b=is_regression)
    if not _is_asked_alike(a, b):
        yield _lack(f"the two sides of {b.name} have other rows, or ask them differently", SAME_ROWS)
    if not pairs:
        yield _lack(f"no row of {b.name} has a score on both sides", SAME_ROWS)
    if unscored := len(a.rows.keys() & b.scores.keys() - a.scores.keys()):
        yield _lack(f"A has no score for {unscored} rows of {b.name} that it was given", "Measure fresh jobs.")
    if lost := len(a.scores) - len(pairs):
        yield _lack(
            f"B has no score for {lost} of A's {len(a.scores)} rows of {b.name}", "Check B's window. " + SAME_ROWS
        )


def _unearned(changes: Sequence[AccuracyChange]) -> Iterator[Lack]:
    """A model that has stopped calling functions passes all of BFCL's irrelevance."""
    parts = [each for each in changes if each.workload == "bfcl"]
    if parts and all(IRRELEVANCE in each.name for each in parts) and any(each.texts_differ for each in parts):
        yield _lack("a model that calls nothing passes bfcl:irrelevance", "Add another part of bfcl.")


def _lack(reason: str, next_step: str | None = None, fails_in_b: bool = False) -> Lack:
    return Lack(gate="accuracy", reason=reason, next_step=next_step, fails_in_b=fails_in_b)
