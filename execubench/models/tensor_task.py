"""A method with the inputs that it is to run on, as a row holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError, choices_hint
from execubench.pte.method import Method
from execubench.pte.program import Program

USERS_FILES = "the user's files"

ALL_METHODS = "all"

OutputRole = Literal["scores", "map", "values", "input", "changed_input"]
"""Scores over classes; a class, or scores, for each pixel; other numbers; an input that the method returns as one of
its own outputs; an input that ExecuTorch gives back because the method wrote over it."""


@dataclass(frozen=True)
class Signature:
    """A tensor or a scalar. ``interface.py`` fills in what an output means."""

    dtype: str
    shape: Sequence[int]
    sha256: str | None = None
    """Of its bytes, if it is in the cache."""
    scalar: str | None = None
    """The value of an input that is no tensor. Its ``dtype`` is int, float, bool or none."""
    bound: Sequence[int] | None = None
    """The largest shape, for an input that is smaller, or an output that may be."""
    name: str | None = None
    role: OutputRole | None = None
    class_axis: int | None = None
    """Of a map's scores."""
    scale: float | None = None
    """If it is quantized, each value is (element - zero_point) * scale."""
    zero_point: int | None = None

    @property
    def is_result(self) -> bool:
        """Whether it is an output that the method computed."""
        return self.role not in ("input", "changed_input")

    def as_data(self) -> dict[str, Any]:
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        return {name: value for name, value in fields.items() if value is not None}

    def as_input_data(self) -> dict[str, Any]:
        return {"sha256": None} | self.as_data()


@dataclass(frozen=True)
class TensorTask:
    method: str
    inputs: Sequence[Signature]
    sources: Sequence[Signature]
    """The inputs before they were cast or quantized for this method. A reference's are made from these."""
    outputs: Sequence[Signature | None]
    """None for one that is no tensor."""
    origin: str
    has_state: bool = False

    @property
    def is_seeded(self) -> bool:
        return self.origin != USERS_FILES

    @property
    def source_data(self) -> list[dict[str, Any]]:
        """Equal for two exports that are given the same inputs, whatever types they take them in."""
        return [each.as_input_data() for each in self.sources]

    def as_row_data(self, executions: int) -> dict[str, Any]:
        inputs = [each.as_input_data() for each in self.inputs]
        outputs = [each and each.as_data() for each in self.outputs]
        data = {"method": self.method, "executions": executions, "inputs": inputs, "outputs": outputs}
        return data | ({"reset": True} if self.has_state else {})


def output_tensors(row_data: Mapping[str, Any]) -> list[Signature]:
    """Return the signature of each tensor that a row's execution records."""
    return [Signature(**each) for each in row_data["outputs"] if each]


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
