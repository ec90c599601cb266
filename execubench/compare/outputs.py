"""Whether two arms compute the same."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from execubench.analysis.estimates import score_estimate
from execubench.analysis.grade import grade_job
from execubench.analysis.observations import Observation
from execubench.analysis.tables import TableRow, read_table
from execubench.compare.launches import Launch
from execubench.compare.texts import partings, replies_of
from execubench.models.tensor_inputs import NUMPY_TYPES
from execubench.schemas.comparison import AccuracyChange, Outputs, TokenDifference
from execubench.schemas.request import Output
from execubench.store.raw import OUTPUTS, REQUESTS, RawJob


def tensor_outputs(a: Sequence[Launch], b: Sequence[Launch]) -> Outputs:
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
    if not file.exists() or output.dtype not in (*NUMPY_TYPES, "bfloat16"):
        return None
    if output.dtype == "bfloat16":
        return (np.fromfile(file, np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return np.fromfile(file, output.dtype).astype(np.float64)


def _difference(a: Sequence[NDArray[np.float64] | None], b: Sequence[NDArray[np.float64] | None]) -> Outputs:
    pairs = [(x, y) for x, y in zip(a, b, strict=False) if x is not None and y is not None]
    if len(a) != len(b) or any(x.size != y.size for x, y in pairs):
        return Outputs(state="different", detail="the outputs have other shapes")
    if len(pairs) < len(a):
        return Outputs(state="different", detail="they are too large to keep, or of a type that can't be subtracted")
    x, y = (np.concatenate(side) for side in zip(*pairs, strict=True))
    differing = ~((x == y) | (np.isnan(x) & np.isnan(y)))
    if not (np.isfinite(x[differing]).all() and np.isfinite(y[differing]).all()):
        return Outputs(state="different", detail="one arm has NaN or infinity where the other has not")
    return Outputs(state="different", largest_difference=float(np.abs(x[differing] - y[differing]).max(initial=0)))


def text_outputs(a: Sequence[RawJob], b: Sequence[RawJob], first: TokenDifference | None) -> Outputs:
    """``first`` comes from the harness, which has the tokenizer. It is shown only if the replies bear it out."""
    replies = replies_of(a), replies_of(b)
    if not (shared := len(replies[0].keys() & replies[1].keys())):
        return Outputs(state="not_comparable", detail="the arms answered no prompt in common")
    if not (parted := dict(partings(*replies))):
        return Outputs(state="identical", detail=f"{shared} replies")
    borne_out = first if first and parted.get(first.row) == first.characters else None
    return Outputs(state="different", detail=f"{len(parted)} of {shared} replies differ", first_difference=borne_out)


def accuracy_changes(a: Sequence[RawJob], b: Sequence[RawJob], data_dir: Path | None) -> Iterator[AccuracyChange]:
    """Paired by row."""
    of_a, of_b = _headline_scores(a, data_dir), _headline_scores(b, data_dir)
    for cell, rows in of_a.items():
        if pairs := [(x, of_b[cell][row]) for row, x in rows.items() if row in of_b.get(cell, {})]:
            changes = [
                Observation("", REQUESTS, (), y["hits"] - x["hits"], x["of"], x["row"], x["cluster"]) for x, y in pairs
            ]
            first, second = (
                sum(s["hits"] for s in side) / sum(s["of"] for s in side) for side in zip(*pairs, strict=True)
            )
            differ = sum(x["text_sha256"] != y["text_sha256"] for x, y in pairs)
            yield AccuracyChange(
                name=cell[0], a=first, b=second, texts_differ=differ, change=score_estimate(changes, "difference")
            )


def _headline_scores(jobs: Sequence[RawJob], data_dir: Path | None) -> dict[tuple[str, ...], dict[str, TableRow]]:
    cells: dict[tuple[str, ...], dict[str, TableRow]] = defaultdict(dict)
    for raw in jobs:
        with TemporaryDirectory() as folder:
            grade_job(raw, Path(folder), data_dir)
            scores = read_table(Path(folder), "scores")
        for bucket in (each for each in raw.job.spec.workloads[0].buckets if each.kind == "quality"):
            own = [score for score in scores if score["bucket"] == bucket.name]
            cell = (
                f"{raw.job.spec.workloads[0].name} {bucket.name}",
                bucket.method_sha256,
                bucket.dataset.sha256 if bucket.dataset else "",
            )
            cells[cell] |= {each["row"]: each for each in own if each["metric"] == own[0]["metric"] and each["of"]}
    return cells
