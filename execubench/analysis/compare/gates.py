"""Whether two arms compute the same, and a verdict on each thing that can regress."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from execubench.analysis.estimates import count_differing, headline_scores, paired, score_change
from execubench.analysis.pooling import replicate_of
from execubench.analysis.stages import score_rows
from execubench.analysis.tables import TableRow
from execubench.harness.pairs import Launch, partings, replies_of, verdict_of
from execubench.models.arrays import REAL_TYPES, as_array, differ_where_not_finite
from execubench.schemas.comparison import (
    AccuracyChange,
    ArmFigures,
    ComparisonRow,
    Gate,
    GateVerdict,
    Margins,
    Outputs,
    Ratio,
    Stage,
    TokenDifference,
)
from execubench.schemas.request import Output
from execubench.store.raw import OUTPUTS, RawJob

BY_TIME: dict[str, GateVerdict] = {"slower": "worse", "faster": "better", "unchanged": "unchanged"}
# A small model's memory moves by a large share with a few pages of libraries.
MIN_MEMORY_MIB = 2


def with_gates(
    row: ComparisonRow, margin: float, stage_margins: Mapping[Stage, float], margins: Margins
) -> ComparisonRow:
    gates = []
    if row.ratio:
        gates.append(_time("time", row.ratio, margin))
    gates += [_time(name, row.stages[name], each) for name, each in stage_margins.items() if name in row.stages]
    if row.a and row.b:
        gates += _memory(row.a, row.b, margins.memory)
        gates += _size(row.a, row.b, margins.size)
    gates += [_accuracy(each, margins.accuracy) for each in row.accuracy]
    gates += _outputs(row, margins.outputs)
    return row.model_copy(update={"gates": gates})


def _time(name: str, ratio: Ratio, margin: float) -> Gate:
    verdict = BY_TIME.get(verdict_of(ratio, margin), "undecided")
    finding = f"{ratio.value:.3f} times as long, from {ratio.low:.3f} to {ratio.high:.3f}"
    return Gate(name=name, verdict=verdict, margin=margin, finding=finding)


def _memory(a: ArmFigures, b: ArmFigures, margin: float) -> Iterator[Gate]:
    """Judge the medians. A change also needs every launch of one arm to lie beyond every launch of the other."""
    if a.memory_mib is None or b.memory_mib is None or not a.memory_range_mib or not b.memory_range_mib:
        return
    verdict: GateVerdict = "undecided"
    if abs(b.memory_mib - a.memory_mib) <= max(margin * a.memory_mib, MIN_MEMORY_MIB):
        verdict = "unchanged"
    elif b.memory_range_mib[0] > a.memory_range_mib[1]:
        verdict = "worse"
    elif b.memory_range_mib[1] < a.memory_range_mib[0]:
        verdict = "better"
    yield Gate(name="memory", verdict=verdict, margin=margin, finding=f"{a.memory_mib:,.1f} → {b.memory_mib:,.1f} MiB")


def _accuracy(change: AccuracyChange, margin: float) -> Gate:
    interval = change.change.interval
    verdict: GateVerdict = "undecided"
    if interval and interval.high < -margin:
        verdict = "worse"
    elif interval and interval.low > margin:
        verdict = "better"
    elif not change.texts_differ or (interval and interval.low >= -margin):
        verdict = "unchanged"
    finding = f"{change.name} {change.a:.1%} → {change.b:.1%} on {change.change.n} rows"
    return Gate(name="accuracy", verdict=verdict, margin=margin, finding=finding)


def _outputs(row: ComparisonRow, tolerance: float | None) -> Iterator[Gate]:
    outputs = row.outputs
    if outputs is None:
        return
    difference = outputs.largest_difference
    verdict: GateVerdict
    finding = outputs.detail or outputs.state
    if outputs.new_not_finite:
        verdict = "worse"
        finding = "B gives NaN or infinity where A does not"
    elif outputs.state == "identical":
        verdict = "unchanged"
        finding = "identical"
    elif tolerance is None:
        verdict = "not_gated"
    elif difference is None:
        verdict = "worse"
        finding = f"they can't be held to the tolerance: {finding}"
    else:
        verdict = "worse" if difference > tolerance else "unchanged"
    if difference is not None and not outputs.new_not_finite:
        finding = f"largest difference {difference:.3g}"
    yield Gate(name="outputs", verdict=verdict, margin=tolerance, finding=finding)


def _size(a: ArmFigures, b: ArmFigures, margin: float | None) -> Iterator[Gate]:
    if not a.file_bytes or not b.file_bytes:
        return
    growth = b.file_bytes / a.file_bytes - 1
    verdict: GateVerdict
    if abs(growth) <= (margin or 0):
        verdict = "unchanged"
    elif margin is None:
        verdict = "not_gated"
    else:
        verdict = "worse" if growth > 0 else "better"
    yield Gate(name="file size", verdict=verdict, margin=margin, finding=f"{a.file_bytes:,} → {b.file_bytes:,} bytes")


def tensor_outputs(a: Sequence[Launch], b: Sequence[Launch]) -> Outputs:
    found = _compared(a, b)
    new_not_finite = False if found.state == "identical" else _has_new_not_finite(a[0], b[0])
    return found.model_copy(update={"new_not_finite": new_not_finite})


def _has_new_not_finite(a: Launch, b: Launch) -> bool | None:
    """Say whether B has NaN or infinity where A has not. Of unlike outputs, whether only B has any."""
    ours = [_values(a, each) for each in _kept_outputs(a)[0]]
    was_kept = True
    for outputs in _kept_outputs(b):
        for index, output in enumerate(outputs):
            theirs = _values(b, output)
            was_kept &= theirs is not None
            if theirs is not None and _is_less_finite(ours[index] if index < len(ours) else None, theirs):
                return True
    return False if was_kept else None


def _kept_outputs(launch: Launch) -> list[Sequence[Output]]:
    """Return each different set of outputs of a launch."""
    runs = (request.execution for request in launch.requests if request.execution)
    return list({tuple(each.sha256 for each in run.outputs): run.outputs for run in runs}.values())


def _is_less_finite(ours: NDArray[np.float64] | None, theirs: NDArray[np.float64]) -> bool:
    if ours is None or ours.size != theirs.size:
        return not np.isfinite(theirs).all() and (ours is None or bool(np.isfinite(ours).all()))
    return bool((np.isfinite(ours) & ~np.isfinite(theirs)).any() or (~np.isnan(ours) & np.isnan(theirs)).any())


def _compared(a: Sequence[Launch], b: Sequence[Launch]) -> Outputs:
    if len({side[0].raw.job.spec.workloads[0].buckets[0].dataset for side in (a, b)}) > 1:
        return Outputs(state="not_comparable", detail="the arms take different inputs")
    seen = [[tuple(r.execution.outputs) for each in side for r in each.requests if r.execution] for side in (a, b)]
    hashes = [{tuple(output.sha256 for output in outputs) for outputs in side} for side in seen]
    if not all(seen) or not seen[0][0]:
        return Outputs(state="not_comparable", detail="there is no tensor output")
    if varying := [name for name, side in zip("AB", hashes, strict=True) if len(side) > 1]:
        return Outputs(state="varies", detail=f"{' and '.join(varying)} gave different outputs from run to run")
    if hashes[0] == hashes[1]:
        return Outputs(state="identical")
    return _difference([_values(a[0], each) for each in seen[0][0]], [_values(b[0], each) for each in seen[1][0]])


def _values(launch: Launch, output: Output) -> NDArray[np.float64] | None:
    file = launch.raw.folder / OUTPUTS / f"{output.sha256}.bin"
    if not file.exists() or output.dtype not in REAL_TYPES:
        return None
    return as_array(output.dtype, file.read_bytes()).astype(np.float64)


def _difference(a: Sequence[NDArray[np.float64] | None], b: Sequence[NDArray[np.float64] | None]) -> Outputs:
    pairs = [(x, y) for x, y in zip(a, b, strict=False) if x is not None and y is not None]
    if len(a) != len(b) or any(x.size != y.size for x, y in pairs):
        return Outputs(state="different", detail="the outputs have other shapes")
    if len(pairs) < len(a):
        return Outputs(state="different", detail="they are too large to keep, or of a type that can't be subtracted")
    x, y = (np.concatenate(side) for side in zip(*pairs, strict=True))
    differing = ~((x == y) | (np.isnan(x) & np.isnan(y)))
    if differ_where_not_finite(x, y):
        return Outputs(state="different", detail="one arm has NaN or infinity where the other has not")
    return Outputs(state="different", largest_difference=float(np.abs(x[differing] - y[differing]).max(initial=0)))


def text_outputs(a: Sequence[RawJob], b: Sequence[RawJob], first: TokenDifference | None) -> Outputs:
    """Compare the replies of two arms.

    ``first`` comes from the harness, which has the tokenizer. It is shown only if the replies bear it out.
    """
    replies = replies_of(a), replies_of(b)
    if not (shared := len(replies[0].keys() & replies[1].keys())):
        return Outputs(state="not_comparable", detail="the arms answered no prompt in common")
    if not (parted := dict(partings(*replies))):
        return Outputs(state="identical", detail=f"{shared} replies")
    borne_out = first if first and parted.get(first.row) == first.characters else None
    return Outputs(state="different", detail=f"{len(parted)} of {shared} replies differ", first_difference=borne_out)


def accuracy_changes(a: Sequence[RawJob], b: Sequence[RawJob], data_dir: Path | None) -> Iterator[AccuracyChange]:
    """Yield the change in each quality cell that both arms answered, paired by row."""
    of_a = _scores_by_cell(a, data_dir)
    of_b = _scores_by_cell(b, data_dir)
    for cell, scores in of_a.items():
        pairs = paired(scores, of_b.get(cell, {}))
        if not pairs:
            continue
        yield AccuracyChange(
            name=cell[0],
            a=_share([pair[0] for pair in pairs]),
            b=_share([pair[1] for pair in pairs]),
            texts_differ=count_differing(pairs, "text_sha256"),
            change=score_change(pairs),
        )


def _share(scores: Sequence[TableRow]) -> float:
    return float(sum(score["hits"] for score in scores) / sum(score["of"] for score in scores))


def _scores_by_cell(jobs: Sequence[RawJob], data_dir: Path | None) -> dict[tuple[str, ...], dict[str, TableRow]]:
    """Grade the jobs. A cell is known by its name, its method and its dataset."""
    cells: dict[tuple[str, ...], dict[str, list[TableRow]]] = defaultdict(lambda: defaultdict(list))
    for raw in jobs:
        scores = list(score_rows(raw, data_dir))
        workload = raw.job.spec.workloads[0]
        for bucket in (each for each in workload.buckets if each.kind == "quality"):
            dataset_sha256 = bucket.dataset.sha256 if bucket.dataset else ""
            cell = (f"{workload.name} {bucket.name}", bucket.method_sha256, dataset_sha256)
            cells[cell][replicate_of(raw.job)] += [score for score in scores if score["bucket"] == bucket.name]
    return {cell: headline_scores(replicates.values()) for cell, replicates in cells.items()}
