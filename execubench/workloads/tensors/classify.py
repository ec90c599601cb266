"""A classifier's top-1 accuracy on labelled images, texts or arrays: `DATA_DIR/classify/CLASS/NAME`."""

import math
from collections.abc import Sequence
from pathlib import Path

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError, NotApplicableError, UnavailableError
from execubench.models.interface import INDICES, SCORE_NAMES, Interface, is_real, without_ones
from execubench.models.tensor_task import USERS_FILES, Signature
from execubench.options import Option
from execubench.pte.method import WIDTHS
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.workloads.base import Subject
from execubench.workloads.sources import data_files
from execubench.workloads.tensors.rows import (
    BUCKET,
    OnTensors,
    described,
    name_unused_inputs,
    require_room,
    tasks_of_files,
    tensor_bucket,
    usable_files,
)
from execubench.workloads.verdicts import Conversation, ScoreDefinition, Tally, Unscored, Verdict

NAME = "classify"
CLASSES = "classes.txt"


class Classify(OnTensors):
    scores = {"accuracy": ScoreDefinition("rows whose highest score is that of their label / rows")}

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        folder = subject.data_dir and subject.data_dir / NAME
        found = data_files(folder) if folder else {}
        classes = _class_names(found.pop(CLASSES, None))
        if not folder or not any("/" in name for name in found):
            raise UnavailableError(f"There are no labelled inputs. {_layout_advice()}")
        name_unused_inputs(subject, NAME)
        maker = subject.input_maker()
        index, answer = _answer_of(maker.interface)
        unlabelled = {name: "only a folder of a class gives a label" for name in found if "/" not in name}
        files, unused = usable_files(folder, found, maker, unlabelled)
        labels = {name: _label(name.partition("/")[0], classes) for name in files}
        count = _count_of(answer)
        for name, label in labels.items():
            if not _gives_labels(answer, maker.interface) and label >= count:
                raise ExecubenchError(f"{name} is labelled {label}, and the model has classes 0 to {count - 1}.")
        results = [each for each in maker.interface.outputs if each and each.is_result]
        row_bytes = sum(math.prod(each.shape) * WIDTHS.get(each.dtype, 1) for each in results)
        require_room(row_bytes, 1, min(entry.rows or len(files), len(files)))
        tasks = tasks_of_files(files, maker, entry.rows, subject.seed)
        asked = {"warm_up": False, "answer": index, "gives_labels": _gives_labels(answer, maker.interface)}
        rows = [
            Row(id=name, bucket=BUCKET, data=task.as_row_data(executions=1) | asked | {"label": labels[name]})
            for name, task in tasks.items()
        ]
        contents = {name: [task.source_data, labels[name]] for name, task in tasks.items()}
        tensors = described(list(tasks.values()), maker, unused)
        bucket = tensor_bucket(BUCKET, "quality", maker.interface.method, (NAME, contents, USERS_FILES), tensors)
        return WorkloadSpec(name=NAME, uses_chat_template=False, buckets=[bucket], rows=rows)

    def verdict(self, conversation: Conversation) -> Verdict:
        import numpy as np  # The harness imports this module, and a test host has no numpy.

        from execubench.workloads.tensors.closeness import kept_tensors

        data = conversation.row.data
        tensors = kept_tensors(conversation)
        if tensors is None:
            return Verdict({"accuracy": Tally(0)}, "the method failed")
        signature, values = tensors[data.get("answer", 0)]
        if values is None:
            return Verdict({"accuracy": Unscored("The file of its output is gone.")})
        if not values.size or np.isnan(values).any():
            return Verdict({"accuracy": Tally(0)}, "a score is NaN, or there is none")
        if values.size > _count_of(signature):
            return Verdict({"accuracy": Tally(0)}, "the input is a batch of several")
        predicted = int(values.flat[0] if data.get("gives_labels") else values.argmax())
        return Verdict({"accuracy": Tally(predicted == data["label"])}, f"class {predicted}, labelled {data['label']}")


def _class_names(file: Path | None) -> list[str]:
    return [line.strip() for line in read_user_text(file, 16 * MIB).splitlines()] if file else []


def _label(folder: str, classes: Sequence[str]) -> int:
    if classes.count(folder) > 1:
        raise ExecubenchError(f"{CLASSES} has {folder!r} on several lines. Give each class a name of its own.")
    if folder in classes:
        return classes.index(folder)
    if folder.isascii() and folder.isdecimal():
        return int(folder)
    raise ExecubenchError(f"The folder {folder!r} is not named by a class's index or name. {_layout_advice()}")


def _answer_of(interface: Interface) -> tuple[int, Signature]:
    """Return the tensor that says the class, with its place among the tensors.

    That is the one that is named as scores, or else the first. Of the best scores with their labels, it is the labels.
    """
    tensors = enumerate(each for each in interface.outputs if each)
    results = [(index, each) for index, each in tensors if each.is_result]
    named = [(index, each) for index, each in results if SCORE_NAMES.search(each.name or "")]
    for index, answer in (named or results)[:1]:
        labels = ((at, each) for at, each in results if each.dtype in INDICES and each.shape == answer.shape)
        index, answer = next(labels, (index, answer))
        is_number = is_real(answer) or "int" in answer.dtype
        is_one_row = len(without_ones(_of_one_input(answer))) < 2
        if is_number and is_one_row and (_count_of(answer) > 1 or _gives_labels(answer, interface)):
            return index, answer
    raise NotApplicableError(
        f"{interface.method} is no classifier: it must give one row with a score for each class, or a label."
    )


def _of_one_input(output: Signature) -> Sequence[int]:
    """Leave out the axis of a dynamic batch."""
    return output.shape[1:] if output.bound and len(output.shape) > 1 else output.shape


def _count_of(output: Signature) -> int:
    return math.prod(_of_one_input(output))


def _gives_labels(output: Signature, interface: Interface) -> bool:
    """Say whether an output holds classes, the best first. int32 may also be scores that were never scaled."""
    if output.dtype not in INDICES or is_real(output):
        return False
    has_scores = any(
        each and each.is_result and is_real(each) and each.shape == output.shape for each in interface.outputs
    )
    return output.dtype == "int64" or has_scores or _count_of(output) == 1


def _layout_advice() -> str:
    return (
        f"Pass {Option.DATA_DIR.set_to('DIR')} with a file for each input in DIR/{NAME}/CLASS/. "
        f"CLASS is the class's index, or its line of DIR/{NAME}/{CLASSES}."
    )
