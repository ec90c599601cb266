"""Workloads that run a method on tensors: its latency, its accuracy as a classifier, and its fidelity."""

import base64
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from execubench.common.files import MIB, read_user_text
from execubench.common.hashing import sha256_json
from execubench.engines.tensors import request_of, require_room
from execubench.errors import ExecubenchError, NotApplicableError, UnavailableError
from execubench.models.tensor_task import TensorTask
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload, require_at_most
from execubench.workloads.selection import Selection, new_bucket, not_applicable, row_rank, workload_spec
from execubench.workloads.sources import input_files
from execubench.workloads.verdicts import Conversation, ScoreDefinition, Tally, Unscored, Verdict

ROWS = 5
EXECUTIONS = 10
TOGETHER = "@together"
MAX_ROWS = 100_000

CLASSIFY = "classify"
CLASSES = "classes.txt"
LAYOUT = (
    f"Pass --data-dir DIR with an image or a .npy file for each input in DIR/{CLASSIFY}/CLASS/. CLASS is the class's "
    f"index, or its line of DIR/{CLASSIFY}/{CLASSES}."
)

if TYPE_CHECKING:  # The harness imports this module, and a test host has no numpy.
    from execubench.models.arrays import Array

FIDELITY = "tensor-fidelity"
FIDELITY_FOLDER = "fidelity"
BUCKET = "all"
SEEDED_ROWS = 8
# Equal outputs have no noise at all, and records hold only finite numbers. float32 resolves about 150 dB.
MAX_SQNR_DB = 200


class _OnTensors(Workload):
    modality = "tensor"
    settings = frozenset()

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(request_of(row, session.warmups))


class Tensor(_OnTensors):
    """Any methods of any .pte, run on fixed inputs: their latency and memory, and the hashes of their outputs."""

    settings = frozenset({"executions", "profile"})
    sizes = {"": (ROWS, 1)}

    def check_size(self, entry: WorkloadEntry) -> None:
        require_at_most(entry.rows or 0, MAX_ROWS, "rows of tensor")

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        """Plan a bucket for each method. With several methods, each has another, for a job that loads them all."""
        tasks = []
        refused = []
        for method in subject.methods:
            try:
                tasks.append(subject.tensor_task(method=method))
            except NotApplicableError as error:
                if len(subject.methods) < 2:
                    raise
                refused.append(not_applicable(new_bucket(method, 1, None, kind="tensor"), str(error)))
        selections = [_select(task.method, task, entry) for task in tasks]
        if len(tasks) > 1:
            unprofiled = entry.model_copy(update={"profile": False})
            together = [task.method for task in tasks]
            selections += [_select(task.method + TOGETHER, task, unprofiled, together) for task in tasks]
        return workload_spec("tensor", [*selections, *refused], chat=False)

    def split(self, work: WorkloadSpec) -> list[WorkloadSpec]:
        """Give each method a job, so that its memory is its own, and give one more to all of them together."""
        jobs: dict[str, list[Selection]] = {}
        for bucket in work.buckets:
            rows = [row for row in work.rows if row.bucket == bucket.name]
            job = TOGETHER if bucket.name.endswith(TOGETHER) else bucket.name
            jobs.setdefault(job, []).append(Selection(bucket, rows))
        return [workload_spec("tensor", each, chat=False) for each in jobs.values()]


def _select(name: str, task: TensorTask, entry: WorkloadEntry, together: Sequence[str] = ()) -> Selection:
    executions = entry.executions or EXECUTIONS
    data = task.as_row_data(executions) | {"profile": bool(entry.profile)}
    dataset = DatasetIdentity(
        name="inputs", sha256=sha256_json(data["inputs"]), origin=task.origin, licence="none: only hashed"
    )
    bucket = new_bucket(name, 1, [executions, *together] if together else executions, dataset, kind="tensor")
    rows = [Row(id=str(number), bucket=name, data=data, cool_first=number > 0) for number in range(entry.rows or ROWS)]
    return Selection(bucket, rows)


class Classify(_OnTensors):
    """A classifier's top-1 accuracy on labelled images or arrays: `DATA_DIR/classify/CLASS/NAME`."""

    scores = {"accuracy": ScoreDefinition("rows whose first output is largest at the label's index / rows")}

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        files = _labelled_files(subject.data_dir)
        chosen = sorted(files, key=lambda name: row_rank(name, subject.seed))[: entry.rows]
        classes = _count_classes(subject.tensor_task(), len(chosen))
        rows = []
        for name in chosen:
            file, label = files[name]
            if label >= classes:
                raise ExecubenchError(f"{name} is labelled {label}, and the model has classes 0 to {classes - 1}.")
            data = subject.tensor_task([file]).as_row_data(executions=1)
            rows.append(Row(id=name, bucket=BUCKET, data=data | {"label": label, "warm_up": False}))
        contents = sha256_json({row.id: [row.data["inputs"], row.data["label"]] for row in rows})
        dataset = DatasetIdentity(
            name=CLASSIFY, sha256=contents, origin="the user's files", licence="none: only hashed"
        )
        bucket = new_bucket(BUCKET, 1, rows[0].data["method"], dataset).model_copy(update={"modality": "tensor"})
        return WorkloadSpec(name=CLASSIFY, uses_chat_template=False, buckets=[bucket], rows=rows)

    def verdict(self, conversation: Conversation) -> Verdict:
        import numpy as np

        from execubench.models.arrays import as_array

        label = conversation.row.data["label"]
        found = conversation.output()
        if found is None:
            return Verdict({"accuracy": Tally(0)}, "the method failed")
        output, data = found
        scores = as_array(output.dtype, data)
        if np.isnan(scores).any():
            return Verdict({"accuracy": Tally(0)}, "a score is NaN")
        predicted = int(scores.argmax())
        return Verdict({"accuracy": Tally(predicted == label)}, f"class {predicted}, labelled {label}")


def _labelled_files(data_dir: Path | None) -> dict[str, tuple[Path, int]]:
    """Return each input with its label, by its row's id."""
    files = {name: file for name, file in input_files(data_dir / CLASSIFY).items() if "/" in name} if data_dir else {}
    if not data_dir or not files:
        raise UnavailableError(f"There are no labelled inputs. {LAYOUT}")
    listed = data_dir / CLASSIFY / CLASSES
    classes = [line.strip() for line in read_user_text(listed, 16 * MIB).splitlines()] if listed.is_file() else []
    return {name: (file, _label(name.partition("/")[0], classes)) for name, file in files.items()}


def _label(folder: str, classes: Sequence[str]) -> int:
    if classes.count(folder) > 1:
        raise ExecubenchError(f"{CLASSES} has {folder!r} on several lines. Give each class a name of its own.")
    if folder in classes:
        return classes.index(folder)
    if folder.isascii() and folder.isdecimal():
        return int(folder)
    raise ExecubenchError(f"The folder {folder!r} is not named by a class's index or name. {LAYOUT}")


def _count_classes(task: TensorTask, rows: int) -> int:
    from execubench.models.arrays import REAL_TYPES  # The harness imports this module, and a test host has no numpy.

    scores = task.outputs[0] if task.outputs else None
    if len(task.inputs) != 1 or not scores or scores.dtype not in REAL_TYPES or math.prod(scores.shape[:-1]) != 1:
        raise NotApplicableError(
            f"{task.method} is no classifier: it must take one tensor, and give one row of scores."
        )
    require_room(task, rows)
    return math.prod(scores.shape)


class TensorFidelity(_OnTensors):
    """How far a method's outputs are from a reference's, on the same inputs."""

    needs_reference = True
    sizes = {"": (SEEDED_ROWS, 1)}
    scores = {
        "cosine": ScoreDefinition("the lowest cosine of a row's outputs with the reference's / rows", unit="cosine"),
        "sqnr_db": ScoreDefinition(
            f"the lowest 10 log10(sum of reference^2 / sum of difference^2) of a row's outputs, at most {MAX_SQNR_DB} "
            "/ rows",
            unit="dB",
        ),
        "largest_difference": ScoreDefinition(
            "the largest |model - reference| of any element", "lower", "difference in value", statistic="max"
        ),
        "top1_agreement": ScoreDefinition(
            "places in the first output at which both are largest at the same index of its last axis / places"
        ),
        "not_finite": ScoreDefinition("rows with NaN or infinity where the reference has none / rows", "lower"),
    }
    also_shown = ("sqnr_db", "largest_difference", "top1_agreement", "not_finite")

    def check_size(self, entry: WorkloadEntry) -> None:
        require_at_most(entry.rows or 0, MAX_ROWS, "rows of tensor-fidelity")

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        reference = subject.tensor_reference()
        tasks = _tasks(subject, entry.rows)
        first = next(iter(tasks.values()))
        require_room(first, len(tasks))
        rows = []
        for (name, task), arrays in zip(tasks.items(), reference.outputs(tasks), strict=True):
            expected = _expected(task, arrays, reference.name)
            rows.append(
                Row(id=name, bucket=BUCKET, data=task.as_row_data(1) | {"warm_up": False, "expected": expected})
            )
        dataset = DatasetIdentity(
            name=FIDELITY,
            sha256=sha256_json([row.data for row in rows]),
            origin=f"{first.origin}, against {reference.name}",
            licence="none: only hashed",
        )
        bucket = new_bucket(BUCKET, 1, first.method, dataset).model_copy(update={"modality": "tensor"})
        return WorkloadSpec(name=FIDELITY, uses_chat_template=False, buckets=[bucket], rows=rows)

    def verdict(self, conversation: Conversation) -> Verdict:
        import numpy as np

        from execubench.models.arrays import as_array, differ_where_not_finite

        pairs = []
        for index, expected in enumerate(conversation.row.data["expected"]):
            found = conversation.output(index)
            if found is None:
                return _without_figures("the method failed")
            output, data = found
            ours = as_array(output.dtype, data).astype(np.float64).reshape(output.shape)
            theirs = as_array(expected["dtype"], base64.b64decode(expected["base64"])).astype(np.float64)
            if ours.size != theirs.size:
                return _without_figures(f"output {index} has {ours.size} elements, and the reference's {theirs.size}")
            pairs.append((ours, theirs.reshape(ours.shape)))
        if any(differ_where_not_finite(ours, theirs) for ours, theirs in pairs):
            return _without_figures("NaN or infinity differs from the reference", not_finite=True)

        finite = [(ours[np.isfinite(theirs)], theirs[np.isfinite(theirs)]) for ours, theirs in pairs]
        largest = max(float(np.abs(ours - theirs).max(initial=0)) for ours, theirs in finite)
        scores = {
            "cosine": Tally(min(_cosine(*pair) for pair in finite)),
            "sqnr_db": Tally(min(_sqnr_db(*pair) for pair in finite)),
            "largest_difference": Tally(largest),
            "top1_agreement": _top1_agreement(*pairs[0]),
            "not_finite": Tally(0),
        }
        return Verdict(scores, f"largest difference {largest:.3g}")


def _tasks(subject: Subject, count: int | None) -> dict[str, TensorTask]:
    """Return a task for the plan's inputs, or one for each file of the data folder, or else some seeded ones."""
    given = subject.tensor_task()
    if not given.is_seeded:
        return {"inputs": given}
    if subject.data_dir and (files := input_files(subject.data_dir / FIDELITY_FOLDER)):
        chosen = sorted(files, key=lambda name: row_rank(name, subject.seed))[:count]
        return {name: subject.tensor_task([files[name]]) for name in chosen}
    seeds = range(subject.seed, subject.seed + (count or SEEDED_ROWS))
    return {f"seed-{seed}": replace(subject, seed=seed).tensor_task() for seed in seeds}


def _expected(task: TensorTask, arrays: "Sequence[Array]", reference: str) -> list[dict[str, Any]]:
    """Return the reference's outputs as a row holds them."""
    from execubench.models.arrays import as_array

    signatures = [each for each in task.outputs if each]
    if not 0 < len(arrays) <= len(signatures):
        raise ExecubenchError(
            f"The model gives {len(signatures)} tensors, and the reference ({reference}) {len(arrays)}."
        )
    expected = []
    for index, (signature, array) in enumerate(zip(signatures, arrays, strict=False)):
        as_array(signature.dtype, b"")  # Raises for a type that could not be graded.
        ours = _without_ones(signature.shape)
        theirs = _without_ones(array.shape)
        is_dynamic = any(each.bound for each in task.inputs)
        if not array.size or (ours != theirs and not is_dynamic):
            raise ExecubenchError(
                f"Output {index} of the model has the shape {list(signature.shape)}, and that of the reference "
                f"({reference}) {list(array.shape)}. Name the model's source."
            )
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        expected.append({"dtype": array.dtype.name, "base64": base64.b64encode(data).decode()})
    return expected


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _without_figures(why: str, not_finite: bool = False) -> Verdict:
    """Judge a row that can't be subtracted from the reference. It agrees in nothing."""
    unscored = Unscored(why)
    scores: dict[str, Tally | Unscored] = {
        "cosine": Tally(0),
        "sqnr_db": unscored,
        "largest_difference": unscored,
        "top1_agreement": Tally(0),
        "not_finite": Tally(not_finite),
    }
    return Verdict(scores, why)


def _cosine(ours: "Array", theirs: "Array") -> float:
    lengths = math.sqrt(ours @ ours) * math.sqrt(theirs @ theirs)
    if not lengths:
        return float((ours == theirs).all())
    return min(max(float(ours @ theirs / lengths), -1), 1)


def _sqnr_db(ours: "Array", theirs: "Array") -> float:
    noise = float((ours - theirs) @ (ours - theirs))
    signal = float(theirs @ theirs)
    if not noise or not signal:
        return -MAX_SQNR_DB if noise else MAX_SQNR_DB
    return min(10 * math.log10(signal / noise), MAX_SQNR_DB)


def _top1_agreement(ours: "Array", theirs: "Array") -> Tally | Unscored:
    if not _without_ones(ours.shape):
        return Unscored("The first output is a single number.")
    agree = ours.squeeze().argmax(axis=-1) == theirs.squeeze().argmax(axis=-1)
    return Tally(int(agree.sum()), agree.size)
