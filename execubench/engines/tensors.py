"""What the engines of the tensor workload share."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from execubench.errors import ExecubenchError
from execubench.files import MIB
from execubench.hashing import sha256_file
from execubench.schemas.job import JobSpec
from execubench.schemas.request import Message, Output
from execubench.store.raw import OUTPUTS

MAX_KEPT_BYTES = 16 * MIB
LLM_REFUSAL = "executor_runner runs only the tensor workload. Put a llama_main beside it."


class TensorEndpoint:
    """The parts of an endpoint that mean nothing without text."""

    def render(self, messages: Sequence[Message]) -> str:
        raise ExecubenchError("A tensor engine has no chat template.")

    def status(self) -> dict[str, Any]:
        return {}

    def window(self) -> int:
        return 0


def task_of(spec: JobSpec) -> Mapping[str, Any]:
    return spec.workloads[0].rows[0].data


def output_name(index: int) -> str:
    return f"output-{index}.bin"


def take_outputs(spec: JobSpec, written: Path, raw_folder: Path) -> list[Output]:
    """Each is hashed. One that is not too large is kept under its hash, so that a difference can be measured."""
    outputs = []
    for index, signature in enumerate(task_of(spec)["outputs"]):
        if signature:
            file = written / output_name(index)
            outputs.append(output := Output(**signature, bytes=file.stat().st_size, sha256=sha256_file(file)))
            kept = raw_folder / OUTPUTS / f"{output.sha256}.bin"
            kept.parent.mkdir(exist_ok=True)
            if output.bytes + sum(each.stat().st_size for each in kept.parent.iterdir()) <= MAX_KEPT_BYTES:
                shutil.copyfile(file, kept)
    return outputs
