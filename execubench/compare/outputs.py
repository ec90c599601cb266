"""How close B's outputs are to A's: tensors by the measures of `tensor-fidelity`, and an LLM's on the same passages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev

import numpy as np

from execubench.analysis.estimates import MAX_EXPONENT
from execubench.common.hashing import sha256_json
from execubench.compare.design import critical_t
from execubench.harness.pairs import partings, replies_of
from execubench.harness.ratios import Launch, ratio_around
from execubench.models.arrays import REAL_TYPES, Array
from execubench.models.interface import is_real
from execubench.models.tensor_task import Signature
from execubench.schemas.comparison import OutputCloseness, Outputs, PassageCloseness
from execubench.schemas.pairs import TokenDifference
from execubench.schemas.request import Execution, ScoredToken
from execubench.schemas.workload import Bucket, Row
from execubench.store.raw import OUTPUTS, RawJob
from execubench.workloads.tensors.closeness import (
    Measures,
    Tensor,
    closeness,
    meant_outputs,
    settled,
    tensors_of,
    worst,
)
from execubench.workloads.tensors.fidelity import SAMPLED_ROWS
from execubench.workloads.verdicts import Tally


@dataclass(frozen=True)
class _Run:
    """What one request gave. Its tensors are read anew each time, so that only one row's are in memory."""

    raw: RawJob
    row: Row
    execution: Execution

    @cached_property
    def _is_result(self) -> list[bool]:
        return [each.is_result for each in meant_outputs(self.row.data)]

    @cached_property
    def identity(self) -> tuple[object, ...]:
        pairs = zip(meant_outputs(self.row.data), self.execution.outputs, strict=True)
        return tuple((output.sha256, each.scale, each.zero_point) for each, output in pairs if each.is_result)

    @property
    def not_finite(self) -> int:
        pairs = zip(self._is_result, self.execution.outputs, strict=True)
        return sum(output.not_finite or 0 for is_result, output in pairs if is_result)

    @property
    def is_counted(self) -> bool:
        return any(each.not_finite is not None for each in self.execution.outputs)

    def tensors(self) -> list[Tensor]:
        found = tensors_of(self.row.data, self.execution, self.raw.folder / OUTPUTS)
        return [each for each in found if each.signature.is_result]


def _runs(launch: Launch) -> list[_Run]:
    rows = {(row.bucket, row.id): row for row in launch.work.rows}
    return [_Run(launch.raw, rows[each.bucket, each.row], each.execution) for each in launch.requests if each.execution]


def _bucket(launch: Launch) -> Bucket:
    return next(each for each in launch.work.buckets if launch.bucket in (None, each.name))


def tensor_outputs(a: Sequence[Launch], b: Sequence[Launch], jobs: Sequence[RawJob] = ()) -> Outputs:
    """Compare the outputs of both arms' ``jobs``, or with none, those of their timed input."""
    sides = [Launch(each) for each in jobs] or [a[0], b[0]]
    # The first of each stands for its kind, since only the first launches keep their tensors.
    timed = [{run.identity: run for launch in side[::-1] for run in _runs(launch)} for side in (a, b)]
    ours, theirs = (
        [next(run for run in kinds.values() if run.raw == side[0].raw)]
        for kinds, side in zip(timed, (a, b), strict=True)
    )
    variations = [(ours[0], run) for run in timed[1].values() if run is not theirs[0]]
    pairs = [(ours[0], theirs[0])]
    if jobs:
        of_b = {run.row.id: run for run in _runs(sides[1])}
        pairs = [(run, of_b[run.row.id]) for run in _runs(sides[0]) if run.row.id in of_b]
    by_count = any(_counts_more(x, y) for x, y in [*pairs, (ours[0], theirs[0]), *variations])
    about = Outputs(
        state="different", new_not_finite=by_count or None, rows=len(pairs), inputs=_bucket(sides[0]).tensors
    )

    def found(**facts: object) -> Outputs:
        return about.model_copy(update=facts)

    if _bucket(sides[0]).dataset != _bucket(sides[1]).dataset:
        return found(state="not_comparable", detail="the arms take different inputs")
    if not ours[0].identity:
        return found(state="not_comparable", detail="A has no tensor output")
    varying = [name for name, kinds in zip("AB", timed, strict=True) if len(kinds) > 1]
    is_timed_alike = timed[0].keys() == timed[1].keys() or _bucket(a[0]).dataset != _bucket(b[0]).dataset
    if not varying and is_timed_alike and all(x.identity == y.identity for x, y in pairs):
        return found(state="identical", new_not_finite=False)
    if varying:
        about = found(state="varies", detail=f"{' and '.join(varying)} gave different outputs from run to run")
    if len(ours[0].identity) != len(theirs[0].identity):
        counts = f"A gives {len(ours[0].identity)} tensors, and B {len(theirs[0].identity)}"
        return found(detail=counts, closeness=[OutputCloseness(name="all", measures={"other_size": 1})])
    return _measured(about, pairs, [pair for pair in variations if pair[1].raw == b[0].raw])


def _counts_more(ours: _Run, theirs: _Run) -> bool:
    """Say whether B has more values that are not finite. Release 0.2 did not count them."""
    return ours.is_counted and theirs.not_finite > ours.not_finite


def _measured(about: Outputs, pairs: Sequence[tuple[_Run, _Run]], variations: Sequence[tuple[_Run, _Run]]) -> Outputs:
    """Give each output its mean over the rows, or its figure in one of B's ``variations`` where that is worse."""
    outputs = _settled([x for x, _ in pairs[:SAMPLED_ROWS]])
    by_row: list[list[Measures]] = []
    largest: float | None = 0
    is_less_finite = bool(about.new_not_finite)
    for number, (x, y) in enumerate([*pairs, *variations]):
        tensors = list(zip(x.tensors(), y.tensors(), strict=True))
        arrays = [(ours, theirs) for (_, ours), (_, theirs) in tensors if ours is not None and theirs is not None]
        is_less_finite |= any(_is_less_finite(*each) for each in arrays)
        if obstacle := next(_obstacles(tensors), None):
            if number < len(pairs):
                return about.model_copy(update={"detail": obstacle, "new_not_finite": is_less_finite or None})
            continue
        arrays = [(ours, _as_a_where_it_is_not_finite(ours, theirs)) for ours, theirs in arrays]
        by_row.append([closeness(output, theirs, ours) for output, (ours, theirs) in zip(outputs, arrays, strict=True)])
        differences = [_largest_difference(*each) for each in arrays]
        largest = (
            None if largest is None or None in differences else max(filter(None, [largest, *differences]), default=0)
        )
    measured = []
    for output, of_rows in zip(outputs, zip(*by_row, strict=True), strict=True):
        measures = worst([_pooled(of_rows[: len(pairs)]), *of_rows[len(pairs) :]])
        values = {name: each.hits / each.of for name, each in measures.items() if isinstance(each, Tally)}
        measured.append(OutputCloseness(name=str(output.name), measures=values, size_varies=bool(output.bound)))
    has_other_size = any(each.measures["other_size"] for each in measured)
    facts = {"closeness": measured, "largest_difference": largest, "new_not_finite": is_less_finite}
    return about.model_copy(update=facts | ({"detail": "the outputs have other shapes"} if has_other_size else {}))


def _settled(runs: Sequence[_Run]) -> list[Signature]:
    by_output = zip(*(run.tensors() for run in runs), strict=True)
    return [settled(rows[0].signature, [each for _, each in rows if each is not None]) for rows in by_output]


def _obstacles(tensors: Sequence[tuple[Tensor, Tensor]]) -> Iterator[str]:
    for (ours, x), (theirs, y) in tensors:
        if x is None or y is None:
            yield f"{ours.name} was not kept: it is too large, or its file is gone"
        elif is_real(ours) != is_real(theirs):
            yield "one arm gives real numbers, and the other whole ones with no scale"
        elif ours.dtype not in REAL_TYPES and ours.sha256 != theirs.sha256:
            yield f"{ours.name} differs, and {ours.dtype} has no measure of closeness"
        elif x.size and not np.isfinite(x).any() and ours.sha256 != theirs.sha256:
            yield f"A gives only NaN or infinity for {ours.name}"


def _pooled(of_rows: Sequence[Measures]) -> Measures:
    pooled: Measures = {}
    for name in dict.fromkeys(name for each in of_rows for name in each):
        if tallies := [score for each in of_rows if isinstance(score := each.get(name), Tally)]:
            mean = Tally(sum(each.hits for each in tallies), sum(each.of for each in tallies))
            pooled[name] = max(tallies, key=lambda each: each.hits) if name == "largest_difference" else mean
    return pooled


def _is_less_finite(ours: Array, theirs: Array) -> bool:
    if ours.size != theirs.size:
        return not np.isfinite(theirs).all() and bool(np.isfinite(ours).all())
    ours = ours.reshape(theirs.shape)
    return bool((np.isfinite(ours) & ~np.isfinite(theirs)).any() or (~np.isnan(ours) & np.isnan(theirs)).any())


def _as_a_where_it_is_not_finite(ours: Array, theirs: Array) -> Array:
    """Leave out the places at which A has NaN: a B that has a number there is no worse. A's infinity may be a mask."""
    if ours.size != theirs.size or not np.isnan(ours).any():
        return theirs
    return np.where(np.isnan(ours.reshape(theirs.shape)), np.nan, theirs)


def _largest_difference(a: Array, b: Array) -> float | None:
    """Of labels too, which a tolerance below 1 then holds equal."""
    if a.size != b.size or (np.isfinite(a.ravel()) != np.isfinite(b.ravel())).any():
        return None
    x, y = (each.ravel().real.astype(np.float64) for each in (a, b))
    return float(np.abs(x[np.isfinite(x)] - y[np.isfinite(x)]).max(initial=0))


def text_outputs(a: Sequence[RawJob], b: Sequence[RawJob], first: TokenDifference | None) -> Outputs:
    """Compare the replies of two arms, and their scores of the passages.

    ``first`` comes from the harness, which has the tokenizer. It is shown only if the replies bear it out.
    """
    replies = replies_of(a), replies_of(b)
    shared = len(replies[0].keys() & replies[1].keys())
    parted = dict(partings(*replies))
    ours, theirs = _scored_passages(a), _scored_passages(b)
    pairs = [(ours[key], theirs[key]) for key in ours if key in theirs]
    if not (shared or pairs):
        return Outputs(state="not_comparable", detail="the arms answered no prompt in common")
    if not parted and all(x == y for x, y in pairs):
        counts = [f"{shared} repl{'y' if shared == 1 else 'ies'}", *([f"{len(pairs)} passages"] if pairs else [])]
        return Outputs(state="identical", detail=" and ".join(counts))
    detail = f"{len(parted)} of {shared} replies differ"
    if ours and theirs and not pairs:
        detail += ", and the arms' tokenizers split the passages differently"
    return Outputs(
        state="different",
        detail=detail,
        first_difference=first if first and parted.get(first.row) == first.characters else None,
        passages=_passage_closeness(pairs) if len(pairs) > 1 else None,
    )


def _scored_passages(jobs: Sequence[RawJob]) -> dict[str, list[tuple[float, int]]]:
    """Return the log-probability and the likeliest token at each position, by the passage's tokens."""
    found = {}
    for raw in (each for each in jobs if each.job.spec.workloads[0].scores_tokens):
        rows = {row.id: row.data for row in raw.job.spec.workloads[0].rows}
        for each in raw.requests:
            if each.scored and "tokens" in (data := rows[each.row]):
                found[sha256_json([data["prompt"], data["tokens"]])] = list(map(_position, each.scored))
    return found


def _position(scored: ScoredToken) -> tuple[float, int]:
    return max(scored.log_probability, -MAX_EXPONENT / 2), scored.top[0][0]


def _passage_closeness(pairs: Sequence[tuple[list[tuple[float, int]], list[tuple[float, int]]]]) -> PassageCloseness:
    """The passage is the unit, with Student's t on the differences of its mean log-probability."""
    ours, theirs = ([-fmean(own for own, _ in passage) for passage in side] for side in zip(*pairs, strict=True))
    changes = [y - x for x, y in zip(ours, theirs, strict=True)]
    half = critical_t(len(changes) - 1, 1) * stdev(changes) / math.sqrt(len(changes))
    return PassageCloseness(
        passages=len(pairs),
        a_perplexity=math.exp(fmean(ours)),
        b_perplexity=math.exp(fmean(theirs)),
        perplexity=ratio_around(fmean(changes), half),
        top1_agreement=fmean(x[1] == y[1] for pair in pairs for x, y in zip(*pair, strict=True)),
    )
