"""A method with the inputs that it is to run on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError, choices_hint
from execubench.pte.method import Method
from execubench.pte.program import Program

USERS_FILES = "the user's files"

ALL_METHODS = "all"


@dataclass(frozen=True)
class Signature:
    dtype: str
    shape: Sequence[int]
    sha256: str | None = None
    """Of an input's bytes."""
    scalar: str | None = None
    """The value of an input that is no tensor. Its ``dtype`` is int, float, bool or none."""
    bound: Sequence[int] | None = None
    """The largest shape, for an input that is smaller."""

    def as_input_data(self) -> dict[str, Any]:
        optional = {"scalar": self.scalar, "bound": self.bound and list(self.bound)}
        given = {name: value for name, value in optional.items() if value is not None}
        return {"dtype": self.dtype, "shape": list(self.shape), "sha256": self.sha256, **given}


@dataclass(frozen=True)
class TensorTask:
    method: str
    inputs: Sequence[Signature]
    outputs: Sequence[Signature | None]
    """None for one that is no tensor."""
    origin: str

    @property
    def is_seeded(self) -> bool:
        return self.origin != USERS_FILES

    def as_row_data(self, executions: int) -> dict[str, Any]:
        """Return it as the data of a row."""
        inputs = [each.as_input_data() for each in self.inputs]
        outputs = [{"dtype": each.dtype, "shape": list(each.shape)} if each else None for each in self.outputs]
        return {"method": self.method, "executions": executions, "inputs": inputs, "outputs": outputs}


def chosen_methods(program: Program, names: str | None) -> list[Method]:
    """Return the methods that a plan names, with commas between them. By default it is `forward`, or else the first."""
    if names and names.lower() == ALL_METHODS and names not in program.methods and program.methods:
        return list(program.methods.values())
    default = "forward" if "forward" in program.methods else next(iter(program.methods), "")
    wanted = dict.fromkeys(name.strip() for name in (names or default).split(","))
    for name in wanted:
        if name not in program.methods:
            hint = choices_hint(name, program.methods) if program.methods else "It holds only constants."
            raise ExecubenchError(f"The model has no method {name!r} to run. {hint}")
    return [program.methods[name] for name in wanted]


def input_file(sha256: str) -> Path:
    return cache_dir("inputs") / f"{sha256}.bin"
