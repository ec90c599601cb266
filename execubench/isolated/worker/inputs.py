"""A request's inputs as the bindings take them."""

import math
import operator
from pathlib import Path
from typing import Any

import torch

from execubench.isolated.worker.connection import MAX_INTEGER, Request, RequestError, parse_integers, parse_number
from execubench.pte.method import Method, Value


def read_inputs(signature: Method, request: Request) -> list[Any]:
    expected = signature.inputs
    if signature.returns_an_input and any(each.kind == "tensor" and not each.planned for each in expected):
        # They would put an empty buffer for the output in the input's place.
        raise RequestError("The Python bindings can't run a method that returns an unplanned input. Use builtin")
    if len(request.values("input")) != len(expected):
        raise RequestError(f"The method takes {len(expected)} inputs")
    return [_input(index, *pair) for index, pair in enumerate(zip(request.values("input"), expected, strict=True))]


def _input(index: int, field: str, expected: Value) -> Any:
    kind, _, text = field.partition(":")
    if kind != expected.kind:
        raise RequestError(f"Input {index} is of another kind than the method takes")
    if kind == "tensor":
        return read_tensor(text, expected)
    if kind == "int":
        return parse_number(int, "input", text, -MAX_INTEGER - 1, MAX_INTEGER)
    if kind == "bool":
        return bool(parse_number(int, "input", text, 0, 1))
    return parse_number(float, "input", text, -math.inf, math.inf) if kind == "float" else None


def read_tensor(text: str, expected: Value) -> Any:
    sizes, _, path = text.partition(":")
    shape = parse_integers("input", sizes, 0, MAX_INTEGER)
    if len(shape) != len(expected.shape) or any(map(operator.gt, shape, expected.shape)):
        raise RequestError("A tensor's shape is outside the method's bounds")
    tensor = torch.empty(shape, dtype=getattr(torch, str(expected.dtype)))
    file = Path(path)
    if not file.is_file() or file.stat().st_size != tensor.nbytes:
        raise RequestError("An input's file is missing, or has another size than its tensor")
    with file.open("rb") as source:
        source.readinto(bytes_of(tensor))
    # The bindings copy a tensor's memory as it lies.
    order = expected.dim_order
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def bytes_of(tensor: Any) -> Any:
    """Return a contiguous tensor's memory as an array of bytes."""
    return tensor.reshape(-1).view(torch.uint8).numpy()
