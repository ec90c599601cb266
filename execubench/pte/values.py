"""The values that a method takes, gives and holds."""

import math
from dataclasses import dataclass

from execubench.pte.flatbuffer import FlatTable, MalformedError, pick

INT = 2
BOOL = 3
DOUBLE = 4
TENSOR = 5
STRING = 6
SCALAR_TYPES: dict[int, tuple[str, type]] = {INT: ("q", int), BOOL: ("?", bool), DOUBLE: ("d", float)}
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
WIDTHS = dict(DTYPES.values())
MAX_RANK = 64


@dataclass(frozen=True)
class Value:
    """All but ``kind`` and ``scalar`` is for tensors."""

    kind: str
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    """Upper bounds, where ``dynamism`` is ``bounded``."""
    dynamism: str = "static"
    bytes: int = 0
    planned: bool = False
    """Whether it lies in the method's planned memory."""
    dim_order: tuple[int, ...] = ()
    """Its axes as they lie in memory, the outermost first."""
    scalar: bool | int | float | None = None
    """A scalar's value. An export fixes that of an input, and the runtime refuses any other."""

    def __str__(self) -> str:
        if self.kind != "tensor":
            return self.kind
        note = {"static": "", "bounded": " at most", "unbounded": " unbounded"}[self.dynamism]
        return f"{self.dtype}{list(self.shape)}{note}"


def read_value(value: FlatTable) -> Value:
    kind = value.scalar(0, "B")
    if kind == TENSOR and (tensor := value.table(1)):
        return read_tensor(tensor)
    name = KINDS[kind] if kind < len(KINDS) else f"type {kind}"
    if kind in SCALAR_TYPES and (body := value.table(1)):
        code, convert = SCALAR_TYPES[kind]
        return Value(name, scalar=convert(body.scalar(0, code)))
    return Value(name)


def dtype_name(tensor: FlatTable) -> str:
    code = tensor.scalar(0, "b")
    return DTYPES[code][0] if code in DTYPES else f"dtype{code}"


def read_tensor(tensor: FlatTable) -> Value:
    code = tensor.scalar(0, "b")
    shape = tensor.scalars(2, "i")
    # A type that is newer than this table is taken for the narrowest, so that no size is overstated.
    width = DTYPES[code][1] if code in DTYPES else 1
    dynamism = pick(DYNAMISMS, tensor.scalar(8, "b"), "kind of shape")
    size = width * element_count(shape)
    return Value("tensor", dtype_name(tensor), shape, dynamism, size, tensor.has(6), tensor.scalars(3, "B"))


def element_count(shape: tuple[int, ...]) -> int:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) >= 2**63:
        raise MalformedError("a tensor has an impossible shape")
    return math.prod(shape)
