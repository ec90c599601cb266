"""The outputs of constant methods, which is how an export describes itself."""

import struct

from execubench.pte.flatbuffer import FlatTable, pick
from execubench.pte.method import constant_of
from execubench.pte.storage import Storage
from execubench.pte.values import STRING, TENSOR, element_count, read_tensor, read_value

Constant = bool | int | float | str

TENSOR_CODES = {"bool": "?", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}
MAX_TENSOR_ELEMENTS = 1024


def read_constants(plan: FlatTable, storage: Storage) -> list[Constant]:
    """Read the outputs of a constant method.

    A small tensor gives its elements. Any other value that has no literal form gives its type in angle brackets.
    """
    values = list(plan.tables(2))
    outputs = [pick(values, index, "value") for index in plan.scalars(4, "i")]
    return [constant for value in outputs for constant in _constants(value, storage)]


def _constants(value: FlatTable, storage: Storage) -> list[Constant]:
    kind = value.scalar(0, "B")
    body = value.table(1)
    described = read_value(value)
    if described.scalar is not None:
        return [described.scalar]
    if body and kind == STRING:
        return [body.string(0)]
    elements = _elements(body, storage) if body and kind == TENSOR else []
    return elements or [f"<{described}>"]


def _elements(table: FlatTable, storage: Storage) -> list[Constant]:
    tensor = read_tensor(table)
    extent = constant_of(table, storage)
    code = TENSOR_CODES.get(tensor.dtype or "")
    count = element_count(tensor.shape)
    if not (code and extent and 0 < count <= MAX_TENSOR_ELEMENTS and tensor.bytes <= extent.size):
        return []
    table.buffer.spend(count // 16)
    return list(struct.unpack(f"<{count}{code}", storage.source.read(extent.start, tensor.bytes)))
