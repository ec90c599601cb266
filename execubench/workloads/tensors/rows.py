"""What the workloads on tensors share: rows from a folder of files, and the record of what their inputs were."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from execubench.common.hashing import sha256_json
from execubench.engines.tensors import request_of
from execubench.errors import ExecubenchError
from execubench.models.tensor_task import TensorTask
from execubench.options import Option
from execubench.schemas.workload import Bucket, BucketKind, DatasetIdentity, Row, TensorFacts, Tensors
from execubench.workloads.base import Session, Subject, Workload, require_at_most
from execubench.workloads.selection import new_bucket, row_rank
from execubench.workloads.sources import first_few, warn_left_out

if TYPE_CHECKING:  # The harness imports this module, and a test host has no numpy.
    from execubench.models.tensor_inputs import InputMaker

log = logging.getLogger(__name__)

BUCKET = "all"
MAX_ROWS = 100_000
LICENCE = "none: only hashed"
# Of the outputs that one job keeps for grading, with those of its reference.
MAX_GRADED_BYTES = 4 * 2**30


class OnTensors(Workload):
    modality = "tensor"
    settings = frozenset()

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(request_of(row, session.warmups))


def usable_files(
    folder: Path, files: Mapping[str, Path], maker: "InputMaker", ruled_out: Mapping[str, str] | None = None
) -> tuple[dict[str, Path], int]:
    """Return the files that are of a kind to be a row, and how many are not. A warning names those, with the reason."""
    reasons = {name: why for name, file in files.items() if (why := maker.why_no_row(file))} | dict(ruled_out or {})
    usable = {name: file for name, file in files.items() if name not in reasons}
    if not usable:
        name, why = next(iter(reasons.items()), ("", ""))
        cause = f"{name}, for one, is left out: {why}" if name else "It is empty"
        raise ExecubenchError(
            f"No file of {folder} can be an input. {cause}. Put an input for each row there, or name no data folder."
        )
    warn_left_out(folder, reasons)
    return usable, len(reasons)


def name_unused_inputs(subject: Subject, workload: str) -> None:
    if subject.inputs or subject.sizes:
        given = "inputs" if subject.inputs else "sizes"
        log.warning("%s runs on the files of the data folder, and leaves the model's %s out.", workload, given)


def tasks_of_files(
    files: Mapping[str, Path], maker: "InputMaker", count: int | None, seed: int
) -> dict[str, TensorTask]:
    chosen = sorted(files, key=lambda name: row_rank(name, seed))[:count]
    require_at_most(len(chosen), MAX_ROWS, "rows")
    return {name: maker.from_files([files[name]]) for name in chosen}


def require_room(kept_bytes: int, rows: int, planned: int) -> None:
    """Refuse work whose outputs a job could not keep for grading. ``kept_bytes`` are those of its first ``rows``."""
    if kept_bytes * planned > MAX_GRADED_BYTES * rows:
        most = MAX_GRADED_BYTES * rows // kept_bytes
        advice = f"Pass {Option.ROWS.set_to(most)} or fewer." if most else "Choose a method with smaller outputs."
        raise ExecubenchError(f"A job keeps {MAX_GRADED_BYTES // 2**30} GiB of outputs. {advice}")


def described(
    tasks: Sequence[TensorTask], maker: "InputMaker", unused_files: int = 0, outputs: Sequence[TensorFacts] = ()
) -> Tensors:
    """Say what the inputs of some rows are. A warning names the texts that were cut."""
    by_input = zip(*([each for each in task.inputs if each.sha256] for task in tasks), strict=True)
    is_seeded = tasks[0].is_seeded
    inputs = []
    for given, content in zip(by_input, maker.seeded_contents, strict=True):
        axes = list(zip(*(each.shape for each in given), strict=True))
        largest, smallest = (list(map(extreme, axes)) for extreme in (max, min))
        inputs.append(
            TensorFacts(
                dtype=given[0].dtype,
                shape=largest,
                smallest=None if smallest == largest else smallest,
                seeded_with=content if is_seeded else None,
            )
        )
    if cut := maker.cut_texts:
        log.warning(
            "%s of the texts are longer than the model takes, and are cut (%s). Each file is one row.",
            f"{len(cut):,}",
            first_few(cut),
        )
    return Tensors(
        inputs=inputs, seeded=is_seeded, outputs=list(outputs), unused_files=unused_files, cut_texts=len(cut)
    )


def tensor_bucket(
    name: str, kind: BucketKind, method: object, data: tuple[str, object, str], tensors: Tensors
) -> Bucket:
    """Make a bucket. ``data`` has the dataset's name, a JSON value that stands for its contents, and its origin."""
    dataset = DatasetIdentity(name=data[0], sha256=sha256_json(data[1]), origin=data[2], licence=LICENCE)
    return new_bucket(name, 1, method, dataset, kind).model_copy(update={"modality": "tensor", "tensors": tensors})
