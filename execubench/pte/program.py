"""What a .pte file holds, read from its program tables. The weights are never touched."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path

from execubench.errors import ExecubenchError
from execubench.pte.codes import INVALID_PROGRAM, describe_code
from execubench.pte.flatbuffer import Buffer, MalformedError, Table

Constant = bool | int | float | str

LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"gguf": "a GGUF file, for llama.cpp",
    b"<!doctype html": "an HTML page, probably a download's error page",
    b"<html": "an HTML page, probably a download's error page",
}
INT, BOOL, DOUBLE, TENSOR, STRING = 2, 3, 4, 5, 6
SCALAR_CODES = {INT: "q", BOOL: "?", DOUBLE: "d"}
TENSOR_CODES = {3: "i", 4: "q"}
MAX_METADATA_ELEMENTS = 1024


@dataclass(frozen=True)
class Method:
    name: str
    planned_bytes: int
    delegates: list[str]
    operators: list[str]


@dataclass(frozen=True)
class Program:
    methods: dict[str, Method]
    metadata: dict[str, list[Constant]]
    """The outputs of the methods that have no instructions."""

    @property
    def backends(self) -> list[str]:
        return sorted({delegate for method in self.methods.values() for delegate in method.delegates})


def read_program(path: Path) -> Program:
    with path.open("rb") as file:
        _check_identifier(path, file.read(64))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Reader(path, data).program()
            except MalformedError as error:
                raise _invalid(path, f"is cut short or damaged: {error}") from None


def _invalid(path: Path, problem: str) -> ExecubenchError:
    return ExecubenchError(f"{path.name} {problem}. Loading it would end in {describe_code(INVALID_PROGRAM)}")


def _check_identifier(path: Path, head: bytes) -> None:
    if head[4:6] == b"ET":
        return
    for start, kind in LOOKALIKES.items():
        if head.lstrip().lower().startswith(start):
            raise ExecubenchError(f"{path.name} is not a .pte file but {kind}.")
    raise _invalid(path, "is not a .pte file" if head else "is empty")


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.file = Buffer(data, len(data))
        self.size = len(data)
        program_size, self.segment_base = self.size, 0
        if data[8:10] == b"eh":
            program_size, self.segment_base = self.file.unpack("Q", 16, 2)
            self._require_bytes(program_size)
        self.root = Buffer(data, program_size).root()

    def program(self) -> Program:
        self._require_bytes(max((self._segment_end(segment) for segment in self.root.tables(4)), default=0))
        methods, metadata = {}, {}
        for plan in self.root.tables(1):
            name = plan.string(0)
            if any(chain.length(2) for chain in plan.tables(5)):
                methods[name] = _method(name, plan)
            else:
                outputs = (plan.element(2, index) for index in plan.scalars(4, "i"))
                metadata[name] = [constant for value in outputs for constant in self._constants(value)]
        return Program(methods, metadata)

    def _segment_end(self, segment: Table) -> int:
        size = segment.scalar(1, "Q")
        return int(size and self.segment_base + segment.scalar(0, "Q") + size)

    def _require_bytes(self, needed: int) -> None:
        if needed > self.size:
            raise _invalid(self.path, f"is truncated: it has {self.size:,} bytes and needs at least {needed:,}")

    def _constants(self, value: Table) -> list[Constant]:
        kind, body = value.scalar(0, "B"), value.table(1)
        if body is None:
            return []
        if kind in SCALAR_CODES:
            found = body.scalar(0, SCALAR_CODES[kind])
            return [bool(found) if kind == BOOL else found]
        if kind == STRING:
            return [body.string(0)]
        return self._small_integer_tensor(body) if kind == TENSOR else []

    def _small_integer_tensor(self, tensor: Table) -> list[Constant]:
        code, constants = TENSOR_CODES.get(tensor.scalar(0, "b")), self.root.table(5)
        count, index = math.prod(tensor.scalars(2, "i")[:16]), tensor.scalar(5, "I")
        offsets = constants.scalars(1, "Q") if constants else ()
        if not (code and constants and 0 < index < len(offsets) and 0 < count <= MAX_METADATA_ELEMENTS):
            return []
        segment = self.root.element(4, constants.scalar(0, "I"))
        return list(self.file.unpack(code, self.segment_base + segment.scalar(0, "Q") + offsets[index], count))


def _method(name: str, plan: Table) -> Method:
    return Method(
        name=name,
        planned_bytes=sum(plan.scalars(8, "q")[1:]),
        delegates=sorted({delegate.string(0) for delegate in plan.tables(7)}),
        operators=sorted({operator.string(0) for operator in plan.tables(6)}),
    )
