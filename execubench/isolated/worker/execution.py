"""The commands for any method."""

import math
import operator
import struct
import time
from pathlib import Path
from typing import Any

import torch

from execubench.isolated.worker.connection import (
    MAX_INTEGER,
    Connection,
    Request,
    RequestError,
    parse_integers,
    parse_number,
)
from execubench.isolated.worker.model import LoadedModel
from execubench.pte.method import Method
from execubench.pte.values import Value

MAX_EXECUTIONS = 100_000
SCALAR_FORMATS: dict[type, str] = {bool: "<?", int: "<q", float: "<d"}


def execute(model: LoadedModel, request: Request, connection: Connection) -> None:
    executions = request.integer("executions", 1, MAX_EXECUTIONS)
    method = request.integer("method", 0, len(model.methods) - 1)
    inputs = _inputs(model.signature(method), request)
    times_ns = [_timed_run(model, method, inputs) for _ in range(executions)]
    for output in model.methods[method].get_outputs():
        _send_output(connection, output)
    connection.send({"times_ns": times_ns})


def encode(model: LoadedModel, request: Request, connection: Connection) -> None:
    method = request.integer("method", 0, len(model.methods) - 1)
    time_ns = _timed_run(model, method, _inputs(model.signature(method), request))
    outputs = model.methods[method].get_outputs()
    if not outputs or not isinstance(outputs[0], torch.Tensor):
        raise RequestError("The encoder gave no tensor")
    model.context = outputs[0]
    connection.send({"time_ns": time_ns})


def _timed_run(model: LoadedModel, method: int, inputs: list[Any]) -> int:
    model.methods[method].set_inputs(inputs)
    started_ns = time.monotonic_ns()
    try:
        model.methods[method].execute()
    except RuntimeError:
        model.reset()  # A method that has failed refuses to run again.
        raise
    return time.monotonic_ns() - started_ns


def _inputs(signature: Method, request: Request) -> list[Any]:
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
        return _tensor(text, expected)
    if kind == "int":
        return parse_number(int, "input", text, -MAX_INTEGER - 1, MAX_INTEGER)
    if kind == "bool":
        return bool(parse_number(int, "input", text, 0, 1))
    return parse_number(float, "input", text, -math.inf, math.inf) if kind == "float" else None


def _tensor(text: str, expected: Value) -> Any:
    sizes, _, path = text.partition(":")
    shape = parse_integers("input", sizes, 0, MAX_INTEGER)
    if len(shape) != len(expected.shape) or any(map(operator.gt, shape, expected.shape)):
        raise RequestError("A tensor's shape is outside the method's bounds")
    tensor = torch.empty(shape, dtype=getattr(torch, str(expected.dtype)))
    file = Path(path)
    if not file.is_file() or file.stat().st_size != tensor.nbytes:
        raise RequestError("An input's file is missing, or has another size than its tensor")
    with file.open("rb") as source:
        source.readinto(_bytes_of(tensor))
    # The bindings copy a tensor's memory as it lies.
    order = expected.dim_order
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _bytes_of(tensor: Any) -> Any:
    """Return a contiguous tensor's memory as an array of bytes."""
    return tensor.reshape(-1).view(torch.uint8).numpy()


def _send_output(connection: Connection, output: Any) -> None:
    if isinstance(output, torch.Tensor):
        connection.send({"output": "tensor", "shape": list(output.shape)}, _bytes_of(output.contiguous()).tobytes())
    elif type(output) in SCALAR_FORMATS:
        connection.send({"output": type(output).__name__}, struct.pack(SCALAR_FORMATS[type(output)], output))
    else:
        connection.send({"output": "other"})
