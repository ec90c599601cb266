"""How close a method's outputs are to another's. `tensor-fidelity` and `compare` both measure with this."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from execubench.models.arrays import REAL_TYPES, Array, values_of
from execubench.models.interface import is_real, without_ones
from execubench.models.tensor_task import Signature, output_tensors
from execubench.schemas.request import Execution
from execubench.store.raw import read_output
from execubench.workloads.verdicts import Conversation, Tally, Unscored

# Equal outputs have no noise at all, and records hold only finite numbers. float32 resolves about 150 dB.
MAX_SQNR_DB = 200
# Scores count as sorted only if chance would have ordered them so less than once in this many times.
UNLIKELY = 1000
UNIT_LENGTH_TOLERANCE = 0.02
MIN_FEATURES = 16

Measures = dict[str, Tally | Unscored]


class Tensor(NamedTuple):
    signature: Signature
    values: Array | None
    """Dequantized. None if the job did not keep it."""


def kept_tensors(conversation: Conversation) -> list[Tensor] | None:
    """Return the tensors that a row gave. None if its request failed or was never reached."""
    run = conversation.exchanges[0].execution if conversation.exchanges else None
    if run is None or conversation.outputs_folder is None:
        return None
    return tensors_of(conversation.row.data, run, conversation.outputs_folder)


def tensors_of(row_data: Mapping[str, object], run: Execution, folder: Path) -> list[Tensor]:
    """Return an execution's tensors with what they mean. ``folder`` is the job's folder of outputs."""
    tensors = []
    for signature, output in zip(meant_outputs(row_data), run.outputs, strict=True):
        is_kept = signature.is_result and (folder / f"{output.sha256}.bin").exists()
        data = read_output(folder, output.sha256) if is_kept else None
        values = None if data is None else values_of(replace(signature, shape=output.shape), data)
        tensors.append(Tensor(replace(signature, sha256=output.sha256), values))
    return tensors


def meant_outputs(row_data: Mapping[str, object]) -> list[Signature]:
    """Return the signatures of a row's tensors. Release 0.2 stored only their types and shapes."""
    outputs = output_tensors(row_data)
    for index, output in enumerate(outputs):
        if output.role is None:
            is_scores = index == 0 and len(without_ones(output.shape)) == 1
            outputs[index] = replace(output, name=f"output{index}", role="scores" if is_scores else "values")
    return outputs


def settled(output: Signature, samples: Sequence[Array]) -> Signature:
    """Take back that an output scores classes, if the reference's values on some rows show otherwise.

    A detector's best scores are sorted, an embedding has the length 1, and features that follow a ReLU are never
    negative, though they are no probabilities.
    """
    samples = [each for each in samples if each.size and np.isfinite(each).all()]
    if not samples or not is_real(output) or output.role not in ("scores", "map"):
        return output
    axis = output.class_axis or _axis_of_scores(output)
    classes = output.shape[axis]
    is_features = classes >= MIN_FEATURES and min(map(np.min, samples)) >= 0 and max(map(np.max, samples)) > 1.01
    if output.role == "map" or any(each.size % classes for each in samples):
        return replace(output, role="values") if is_features or output.role == "scores" else output
    rows = np.concatenate([each.reshape(-1, classes) for each in samples]).astype(np.float64)
    steps = np.diff(rows)
    is_sorted = (steps <= 0).all() and len(np.unique(rows, axis=0)) * math.lgamma(classes + 1) > math.log(UNLIKELY)
    has_unit_length = np.allclose(np.linalg.norm(rows, axis=1), 1, atol=UNIT_LENGTH_TOLERANCE) and rows.min() < 0
    return replace(output, role="values") if is_features or is_sorted or has_unit_length else output


def _axis_of_scores(output: Signature) -> int:
    return max((axis for axis, size in enumerate(output.shape) if size != 1), default=0)


def closeness(output: Signature, ours: Array | None, theirs: Array) -> Measures:
    """Measure one output against the reference's. One that is missing, or has another size, agrees in nothing.

    Numbers get their cosine, SQNR and largest difference, and labels the share that is equal. Scores over classes, and
    maps of them, also get the share of places at which both find the same class.
    """
    has_other_size = ours is not None and not _is_alike(ours, theirs)
    if ours is None or has_other_size:
        return _no_agreement(output, theirs, "its size differs" if has_other_size else "the method failed") | {
            "other_size": Tally(has_other_size)
        }
    theirs = theirs.reshape(ours.shape) if ours.ndim > 1 else theirs
    ours = ours.reshape(theirs.shape)
    if not _is_measured(output):
        equal = Tally(int((ours == theirs).sum()), ours.size) if ours.size else Tally(1)
        return {_agreement_name(output) or "equal": equal, "other_size": Tally(0)}
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    if differ_where_not_finite(ours, theirs):
        lost = _no_agreement(output, theirs, "NaN or infinity differs from the reference")
        return lost | {"not_finite": Tally(1), "other_size": Tally(0)}
    if theirs.size and np.isnan(theirs).all():
        unchecked = Unscored("the reference gives only NaN")
        return dict.fromkeys(_no_agreement(output, theirs, unchecked.reason), unchecked) | {"other_size": Tally(0)}
    is_finite = np.isfinite(theirs)
    x, y = ours[is_finite], theirs[is_finite]
    measures: Measures = {
        "cosine": Tally(_cosine(x, y)),
        "sqnr_db": Tally(_sqnr_db(x, y)),
        "largest_difference": Tally(float(np.abs(x - y).max(initial=0))),
    }
    if name := _agreement_name(output):
        measures[name] = _same_class(output, ours, theirs)
    return measures | {"not_finite": Tally(0), "other_size": Tally(0)}


def worst(of_outputs: Iterable[Measures]) -> Measures:
    """Return each measure as the output has it that is furthest off in that."""
    found: dict[str, list[Tally | Unscored]] = {}
    for measures in of_outputs:
        for name, score in measures.items():
            found.setdefault(name, []).append(score)
    worst_of: Measures = {}
    for name, scores in found.items():
        tallies = sorted((each for each in scores if isinstance(each, Tally)), key=lambda each: each.hits / each.of)
        is_error = name in ("largest_difference", "not_finite", "other_size")
        unscored = next((each for each in scores if isinstance(each, Unscored)), None)
        worst_of[name] = unscored or tallies[-1 if is_error else 0]
    return worst_of


def differ_where_not_finite(first: Array, second: Array) -> bool:
    """Say whether one has NaN or infinity where the other has something else."""
    equal = (first == second) | (np.isnan(first) & np.isnan(second))
    return bool((~equal & ~(np.isfinite(first) & np.isfinite(second))).any())


def _is_measured(output: Signature) -> bool:
    return is_real(output) and output.dtype in REAL_TYPES


def _is_alike(ours: Array, theirs: Array) -> bool:
    """A flat array may be one whose shape is not known."""
    is_known = min(ours.ndim, theirs.ndim) > 1 and ours.size
    return without_ones(ours.shape) == without_ones(theirs.shape) if is_known else ours.size == theirs.size


def _agreement_name(output: Signature) -> str | None:
    if output.role == "map":
        return "pixel_agreement"
    return "top1_agreement" if output.role == "scores" and is_real(output) else None


def _no_agreement(output: Signature, theirs: Array, why: str) -> Measures:
    name = _agreement_name(output)
    if not _is_measured(output):
        return {name or "equal": Tally(0, theirs.size or 1)}
    measures: Measures = {"cosine": Tally(0), "sqnr_db": Unscored(why), "largest_difference": Unscored(why)}
    if name:
        measures[name] = Tally(0, theirs.size // output.shape[output.class_axis or _axis_of_scores(output)] or 1)
    return measures | {"not_finite": Tally(0)}


def _same_class(output: Signature, ours: Array, theirs: Array) -> Tally | Unscored:
    axis = output.class_axis or _axis_of_scores(output)
    if not ours.size or ours.ndim != len(output.shape):
        return Unscored("there are no scores, or the engine did not give their shape")
    agree = ours.argmax(axis) == theirs.argmax(axis)
    return Tally(int(agree.sum()), agree.size)


def _cosine(ours: Array, theirs: Array) -> float:
    if (ours == theirs).all():
        return 1
    ours, theirs = (each / (np.abs(each).max() or 1) for each in (ours, theirs))  # Or a square could overflow.
    lengths = math.sqrt(ours @ ours) * math.sqrt(theirs @ theirs)
    return min(max(float(ours @ theirs / lengths), -1), 1) if lengths else 0


def _sqnr_db(ours: Array, theirs: Array) -> float:
    largest = max(np.abs(ours).max(initial=0), np.abs(theirs).max(initial=0)) or 1
    ours, theirs = ours / largest, theirs / largest
    noise = float((ours - theirs) @ (ours - theirs))
    signal = float(theirs @ theirs)
    if not noise or not signal:
        return -MAX_SQNR_DB if noise else MAX_SQNR_DB
    return max(min(10 * (math.log10(signal) - math.log10(noise)), MAX_SQNR_DB), -MAX_SQNR_DB)
