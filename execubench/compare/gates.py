"""Whether two arms compute the same, and a verdict on each thing that can regress."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from execubench.analysis.estimates import count_differing, headline_scores, paired, score_change
from execubench.analysis.pooling import replicate_of
from execubench.analysis.stages import score_rows
from execubench.analysis.tables import TableRow
from execubench.harness.pairs import Launch, partings, replies_of, verdict_of
from execubench.models.arrays import REAL_TYPES, Array
from execubench.models.interface import is_real
from execubench.schemas.comparison import (
    AccuracyChange,
    ArmFigures,
    ComparisonRow,
    Gate,
    GateVerdict,
    Margins,
    OutputCloseness,
    Outputs,
    Ratio,
    Stage,
    TokenDifference,
)
from execubench.store.raw import OUTPUTS, RawJob
from execubench.workloads.tensors.closeness import Tensor, closeness, differ_where_not_finite, settled, tensors_of
from execubench.workloads.verdicts import Tally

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
    ours = [each.values for each in next(iter(_results(a).values()), [])]
    was_kept = True
    for tensors in _results(b).values():
        for index, (_, theirs) in enumerate(tensors):
            was_kept &= theirs is not None
            if theirs is not None and _is_less_finite(ours[index] if index < len(ours) else None, theirs):
                return True
    return False if was_kept else None


def _results(launch: Launch) -> dict[object, list[Tensor]]:
    """Return each different set of tensors that a launch computed, by their hashes and scales."""
    rows = {(row.bucket, row.id): row for row in launch.raw.job.spec.workloads[0].rows}
    runs = {
        tuple(output.sha256 for output in each.execution.outputs): (rows[each.bucket, each.row].data, each.execution)
        for each in launch.requests
        if each.execution
    }
    found: dict[object, list[Tensor]] = {}
    for data, run in runs.values():
        tensors = [each for each in tensors_of(data, run, launch.raw.folder / OUTPUTS) if each.signature.is_result]
        found[tuple((each.sha256, each.scale, each.zero_point) for each, _ in tensors)] = tensors
    return found


def _is_less_finite(ours: Array | None, theirs: Array) -> bool:
    if ours is None or ours.size != theirs.size:
        return not np.isfinite(theirs).all() and (ours is None or bool(np.isfinite(ours).all()))
    ours = ours.reshape(theirs.shape)
    return bool((np.isfinite(ours) & ~np.isfinite(theirs)).any() or (~np.isnan(ours) & np.isnan(theirs)).any())


def _compared(a: Sequence[Launch], b: Sequence[Launch]) -> Outputs:
    if len({side[0].raw.job.spec.workloads[0].buckets[0].dataset for side in (a, b)}) > 1:
        return Outputs(state="not_comparable", detail="the arms take different inputs")
    seen = [{key for launch in side for key in _results(launch)} for side in (a, b)]
    if not all(seen) or () in seen[0]:
        return Outputs(state="not_comparable", detail="there is no tensor output")
    if varying := [name for name, side in zip("AB", seen, strict=True) if len(side) > 1]:
        return Outputs(state="varies", detail=f"{' and '.join(varying)} gave different outputs from run to run")
    if seen[0] == seen[1]:
        return Outputs(state="identical")
    return _difference(*(next(iter(_results(side[0]).values())) for side in (a, b)))


def _difference(a: Sequence[Tensor], b: Sequence[Tensor]) -> Outputs:
    """Measure each of B's outputs against A's."""
    pairs = [(of_a, x, y) for (of_a, x), (_, y) in zip(a, b, strict=False) if x is not None and y is not None]
    if len(a) != len(b):
        return Outputs(state="different", detail="the outputs have other shapes")
    measured = [(str(output.name), closeness(settled(output, [x]), y, x)) for output, x, y in pairs]
    each = [
        OutputCloseness(
            name=name, measures={key: of.hits / of.of for key, of in found.items() if isinstance(of, Tally)}
        )
        for name, found in measured
    ]
    detail = None
    if any(output.measures["other_size"] for output in each):
        detail = "the outputs have other shapes"
    elif len(pairs) < len(a) or any(output.dtype not in REAL_TYPES for output, _, _ in pairs):
        detail = "they are too large to keep, or of a type that can't be subtracted"
    elif any(differ_where_not_finite(x.ravel(), y.ravel()) for _, x, y in pairs):
        detail = "one arm has NaN or infinity where the other has not"
    elif any(is_real(x.signature) != is_real(y.signature) for x, y in zip(a, b, strict=True)):
        return Outputs(state="different", detail="one arm gives real numbers, and the other whole ones with no scale")
    largest = None if detail else max(_largest_difference(x, y) for _, x, y in pairs)
    return Outputs(state="different", detail=detail, largest_difference=largest, closeness=each)


def _largest_difference(a: Array, b: Array) -> float:
    """Of labels too, which a tolerance below 1 then holds equal."""
    x, y = (each.ravel().astype(np.float64) for each in (a, b))
    return float(np.abs(x[np.isfinite(x)] - y[np.isfinite(x)]).max(initial=0))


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
