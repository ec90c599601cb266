"""Whether two arms compute the same."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from execubench.analysis.grade import grade_job
from execubench.analysis.pooling import replicate_of
from execubench.analysis.statistics.agreement import count_differing, headline_scores, paired, score_change
from execubench.analysis.tables import TableRow, read_table
from execubench.harness.pairs.launches import Launch, partings, replies_of
from execubench.models.arrays import REAL_TYPES, as_array, differ_where_not_finite
from execubench.schemas.comparison import AccuracyChange, Outputs, TokenDifference
from execubench.schemas.request import Output
from execubench.store.raw import OUTPUTS, RawJob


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
        with TemporaryDirectory() as folder:
            grade_job(raw, Path(folder), data_dir)
            scores = read_table(Path(folder), "scores")
        workload = raw.job.spec.workloads[0]
        for bucket in (each for each in workload.buckets if each.kind == "quality"):
            dataset_sha256 = bucket.dataset.sha256 if bucket.dataset else ""
            cell = (f"{workload.name} {bucket.name}", bucket.method_sha256, dataset_sha256)
            cells[cell][replicate_of(raw.job)] += [score for score in scores if score["bucket"] == bucket.name]
    return {cell: headline_scores(replicates.values()) for cell, replicates in cells.items()}
