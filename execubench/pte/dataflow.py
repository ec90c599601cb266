"""What a method's instructions show of its inputs and outputs. Nothing inside a delegate can be seen."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from execubench.pte.flatbuffer import FlatTable, MalformedError, open_file, pick
from execubench.pte.method import DELEGATE_CALL, KERNEL_CALL, TENSOR, WRITERS, Value, instructions_of, read_value
from execubench.pte.program import root_table
from execubench.pte.storage import PTE, invalid

TENSOR_LISTS = (10, 11)
# The argument that indexes the first one.
LOOKUPS = {
    "aten::embedding": 1,
    "aten::index": 1,
    "aten::index_select": 2,
    **{f"quantized_decomposed::embedding_{width}": 5 for width in ("byte", "4bit", "2bit")},
}
# Every element of the result is one of the first argument.
REARRANGING = {
    *(f"aten::{name}_copy" for name in ("_to", "alias", "expand", "permute", "select", "slice", "view")),
    *(f"aten::{name}" for name in ("clone", "squeeze_copy", "unsqueeze_copy")),
    "dim_order_ops::_clone_dim_order",
    "dim_order_ops::_to_dim_order_copy",
    "executorch_prim::et_view",
}


class Table(NamedTuple):
    rows: int
    width: int


@dataclass(frozen=True)
class Dataflow:
    input_names: list[str | None]
    """The keywords that the export was called with."""
    output_names: list[str | None]
    """The keys of the dictionary that it returns."""
    tables: dict[int, Table]
    """By the place of an input, the smallest table that it indexes."""
    changed_inputs: int
    """So many outputs come before the method's own: ExecuTorch gives back each input that it wrote over."""
    returned_inputs: frozenset[int]
    """The places of the outputs that are inputs."""
    last_operators: list[str | None]
    """What computed each output. None for a delegate."""
    has_state: bool
    """Whether it writes to a tensor that its next execution may read."""


def read_dataflow(pte: Path, method: str) -> Dataflow:
    with open_file(pte) as source:
        try:
            return _Walk(next(plan for plan in root_table(source).tables(1) if plan.string(0) == method)).dataflow()
        except MalformedError as error:
            raise invalid(source.name, f"is cut short or damaged: {error}", PTE) from None


class _Walk:
    """Follows each tensor back to the input that it is a part of, or to the operator that computed it."""

    def __init__(self, plan: FlatTable) -> None:
        self._plan = plan
        self._values = list(plan.tables(2))
        self._value = cache(lambda index: read_value(pick(self._values, index, "value")))
        self._inputs = plan.scalars(3, "i")
        self._origins: dict[int, int | str | None] = {}
        self._last_written: dict[tuple[int, ...], int] = {}
        self._tables: dict[int, Table] = {}
        self._has_state = False
        for place, index in enumerate(self._inputs):
            self._write(index, place)

    def dataflow(self) -> Dataflow:
        operators = [operator.string(0) for operator in self._plan.tables(6)]
        for kind, call in instructions_of(self._plan):
            if call and kind == KERNEL_CALL and (arguments := call.scalars(1, "i")):
                self._call(pick(operators, call.scalar(0, "i"), "operator"), arguments)
            elif call and kind == DELEGATE_CALL:  # Its arguments don't say which of them it writes.
                for index in set(call.scalars(1, "i")) - self._origins.keys():
                    self._write(index, None)
        outputs = self._plan.scalars(4, "i")
        trees = self._plan.table(1)
        input_names, output_names = (_leaf_names(trees.string(slot)) if trees else [] for slot in (0, 1))
        changed = len(outputs) - len(output_names)
        if not output_names or changed < 0 or not all(map(self._is_like_an_input, outputs[:changed])):
            changed, output_names = 0, [None] * len(outputs)
        return Dataflow(
            input_names=input_names if len(input_names) == len(self._inputs) else [None] * len(self._inputs),
            output_names=[*[None] * changed, *output_names],
            tables=self._tables,
            changed_inputs=changed,
            returned_inputs=frozenset(place for place, index in enumerate(outputs) if index in self._inputs),
            last_operators=[each if isinstance(each := self._origin(index), str) else None for index in outputs],
            has_state=self._has_state,
        )

    def _call(self, operator: str, arguments: Sequence[int]) -> None:
        if len(arguments) > LOOKUPS.get(operator, math.inf):
            self._look_up(operator, arguments)
        is_in_place = operator.endswith("_") or (operator in WRITERS and not operator.startswith("aten::"))
        if is_in_place:
            targets = [pick(arguments, place, "argument") for place in WRITERS.get(operator, (0,))]
            self._has_state |= any(not isinstance(self._origin(each), int) for each in targets)
        else:
            origin = self._origin(arguments[0]) if operator in REARRANGING else operator
            for index in self._tensors_in(arguments[-1]):
                self._write(index, origin)

    def _look_up(self, operator: str, arguments: Sequence[int]) -> None:
        table: Value = self._value(arguments[0])
        axis = self._value(arguments[1]).scalar if operator == "aten::index_select" else 0
        is_constant = "embedding" in operator or not table.planned
        indices = self._tensors_in(arguments[LOOKUPS[operator]])
        if is_constant and axis == 0 and table.shape and table.shape[0] and len(indices) == 1:
            place = self._origin(indices[0])
            if isinstance(place, int):
                found = Table(table.shape[0], table.shape[-1])
                self._tables[place] = min(found, self._tables.get(place, found))

    def _tensors_in(self, index: int) -> Sequence[int]:
        value = pick(self._values, index, "value")
        body = value.table(1)
        return body.scalars(0, "i") if body and value.scalar(0, "B") in TENSOR_LISTS else [index]

    def _origin(self, index: int) -> int | str | None:
        """A view takes no instruction: it is a tensor that nothing wrote, at the address of another."""
        if index < 0:
            return None
        viewed = index if index in self._origins else self._last_written.get(self._address(index), index)
        return self._origins.get(viewed)

    def _write(self, index: int, origin: int | str | None) -> None:
        self._origins[index] = origin
        if index >= 0 and (address := self._address(index)):
            self._last_written[address] = index

    def _address(self, index: int) -> tuple[int, ...]:
        value = pick(self._values, index, "value")
        tensor = value.table(1) if value.scalar(0, "B") == TENSOR else None
        allocation = tensor.table(6) if tensor else None
        return tuple(allocation.scalar(slot, "I") for slot in range(3)) if allocation else ()

    def _is_like_an_input(self, index: int) -> bool:
        output = self._value(index)
        return any((each.dtype, each.shape) == (output.dtype, output.shape) for each in map(self._value, self._inputs))


def _leaf_names(tree: str) -> list[str | None]:
    """Name the leaves of a pytree, as PyTorch writes one, by the keys above them. Empty if it can't be read."""
    try:
        return [".".join(path) or None for path in _paths(json.loads(tree)[1], ())]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def _paths(node: dict[str, Any], above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if node["type"] is None:
        yield above
        return
    children = node["children_spec"]
    context = node["context"]
    keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else context
    has_keys = isinstance(keys, list) and len(keys) == len(children) and all(isinstance(key, str) for key in keys)
    for number, child in enumerate(children):
        yield from _paths(child, (*above, keys[number]) if has_keys else (*above, str(number)) if above else ())
