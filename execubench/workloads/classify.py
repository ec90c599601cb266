"""A classifier's top-1 accuracy on labelled images or arrays: `DATA_DIR/classify/CLASS/NAME`."""

import math
from collections.abc import Sequence
from pathlib import Path

from execubench.common.files import MIB, read_user_text
from execubench.common.hashing import sha256_json
from execubench.engines.tensors import request_of, require_room
from execubench.errors import ExecubenchError, NotApplicableError, UnavailableError
from execubench.models.tensor_task import TensorTask
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Conversation, ScoreDefinition, Session, Subject, Tally, Verdict, Workload
from execubench.workloads.selection import new_bucket, row_rank
from execubench.workloads.sources import input_files

NAME = "classify"
BUCKET = "all"
CLASSES = "classes.txt"
LAYOUT = (
    f"Pass --data-dir DIR with an image or a .npy file for each input in DIR/{NAME}/CLASS/. CLASS is the class's "
    f"index, or its line of DIR/{NAME}/{CLASSES}."
)


class Classify(Workload):
    modality = "tensor"
    settings = frozenset()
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
        dataset = DatasetIdentity(name=NAME, sha256=contents, origin="the user's files", licence="none: only hashed")
        bucket = new_bucket(BUCKET, 1, rows[0].data["method"], dataset).model_copy(update={"modality": "tensor"})
        return WorkloadSpec(name=NAME, uses_chat_template=False, buckets=[bucket], rows=rows)

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(request_of(row, session.warmups))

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
    files = {name: file for name, file in input_files(data_dir / NAME).items() if "/" in name} if data_dir else {}
    if not data_dir or not files:
        raise UnavailableError(f"There are no labelled inputs. {LAYOUT}")
    listed = data_dir / NAME / CLASSES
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
