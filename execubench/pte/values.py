"""The values that a method takes, gives and holds."""

import math
from dataclasses import dataclass

from execubench.pte.flatbuffer import MalformedError, Table, pick

INT, BOOL, DOUBLE, TENSOR, STRING = 2, 3, 4, 5, 6
KINDS = ("none", "none", "int", "bool", "float", "tensor", "str", "ints", "floats", "bools", "tensors", "tensors")
DYNAMISMS = ("static", "bounded", "unbounded")
DTYPES = {
    0: ("uint8", 1),
    1: ("int8", 1),
    2: ("int16", 2),
    3: ("int32", 4),
    4: ("int64", 8),
    5: ("float16", 2),
    6: ("float32", 4),
    7: ("float64", 8),
    8: ("complex32", 4),
    9: ("complex64", 8),
    10: ("complex128", 16),
    11: ("bool", 1),
    12: ("qint8", 1),
    13: ("quint8", 1),
    14: ("qint32", 4),
    15: ("bfloat16", 2),
    16: ("quint4x2", 1),
    17: ("quint2x4", 1),
    22: ("bits16", 2),
    23: ("float8_e5m2", 1),
    24: ("float8_e4m3fn", 1),
    25: ("float8_e5m2fnuz", 1),
    26: ("float8_e4m3fnuz", 1),
    27: ("uint16", 2),
    28: ("uint32", 4),
    29: ("uint64", 8),
}
MAX_RANK = 64


@dataclass(frozen=True)
class Value:
    """All but ``kind`` is for tensors."""

    kind: str
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    """Upper bounds, where ``dynamism`` is ``bounded``."""
    dynamism: str = "static"
    bytes: int = 0
    planned: bool = False
    """Whether it lies in the method's planned memory."""

    def __str__(self) -> str:
        if self.kind != "tensor":
            return self.kind
        note = {"static": "", "bounded": " at most", "unbounded": " unbounded"}[self.dynamism]
        return f"{self.dtype}{list(self.shape)}{note}"


def read_value(value: Table) -> Value:
    kind = value.scalar(0, "B")
    if kind == TENSOR and (tensor := value.table(1)):
        return read_tensor(tensor)
    return Value(KINDS[kind] if kind < len(KINDS) else f"type {kind}")


def read_tensor(tensor: Table) -> Value:
    code, shape = tensor.scalar(0, "b"), tensor.scalars(2, "i")
    # A type that is newer than this table is taken for the narrowest, so that no size is overstated.
    dtype, width = DTYPES.get(code, (f"dtype{code}", 1))
    dynamism = pick(DYNAMISMS, tensor.scalar(8, "b"), "kind of shape")
    return Value("tensor", dtype, shape, dynamism, width * element_count(shape), planned=tensor.has(6))


def element_count(shape: tuple[int, ...]) -> int:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) >= 2**63:
        raise MalformedError("a tensor has an impossible shape")
    return math.prod(shape)
