"""One method of a program."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from execubench.pte.flatbuffer import MalformedError, Table, pick
from execubench.pte.kv_cache import WRITERS, KvCache, find_kv_cache
from execubench.pte.layout import Extent
from execubench.pte.storage import Storage
from execubench.pte.values import TENSOR, Value, read_tensor, read_value

KERNEL_CALL, DELEGATE_CALL = 1, 2
EXTERNAL = 1
UNBOUNDED = 2


@dataclass(frozen=True)
class Partition:
    """A part of the graph that a backend runs."""

    backend: str
    blob: Extent


@dataclass(frozen=True)
class Method:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    planned_buffers: list[int]
    """As the file lists them. Entry 0 is reserved, and no memory."""
    kv_cache: KvCache | None
    instructions: int
    kernel_calls: dict[str, int]
    """What was left undelegated: calls by ``operator.overload``."""
    operators: list[str]
    partitions: list[Partition]
    """In the order in which they are loaded."""
    delegate_calls: int
    constants: frozenset[Extent]
    external_tensors: dict[str, int]
    """Bytes by key, of the tensors that lie in a .ptd."""
    unbounded_tensors: int

    @property
    def planned_bytes(self) -> int:
        return sum(self.planned_buffers[1:])

    @property
    def delegates(self) -> list[str]:
        return sorted({partition.backend for partition in self.partitions})


def is_constant(plan: Table) -> bool:
    return not plan.length(3) and not any(chain.length(2) for chain in plan.tables(5))


def read_method(plan: Table, storage: Storage, window: int | None) -> Method:
    values = list(plan.tables(2))
    tensors = [tensor for value in values if value.scalar(0, "B") == TENSOR and (tensor := value.table(1))]
    operators = [(operator.string(0), operator.string(1)) for operator in plan.tables(6)]
    partitions = [Partition(delegate.string(0), storage.blob(delegate.table(1))) for delegate in plan.tables(7)]
    instructions = list(_instructions(plan))
    calls = [(pick(operators, call.scalar(0, "i"), "operator"), call) for call in _calls(instructions, KERNEL_CALL)]
    delegated = [pick(partitions, call.scalar(0, "i"), "delegate") for call in _calls(instructions, DELEGATE_CALL)]
    writes = [(name, call.scalars(1, "i")) for (name, _), call in calls if name in WRITERS]
    return Method(
        name=plan.string(0),
        inputs=_values_at(plan.scalars(3, "i"), values),
        outputs=_values_at(plan.scalars(4, "i"), values),
        planned_buffers=_planned_buffers(plan),
        kv_cache=find_kv_cache(writes, values, window),
        instructions=len(instructions),
        kernel_calls=_by_full_name(Counter(operator for operator, _ in calls)),
        operators=sorted({name for name, _ in operators}),
        partitions=partitions,
        delegate_calls=len(delegated),
        constants=frozenset(filter(None, (constant_of(tensor, storage) for tensor in tensors))),
        external_tensors={key: read_tensor(tensor).bytes for tensor in tensors if (key := _external_key(tensor))},
        unbounded_tensors=sum(tensor.scalar(8, "b") == UNBOUNDED for tensor in tensors),
    )


def constant_of(tensor: Table, storage: Storage) -> Extent | None:
    """A planned tensor's index points into the mutable data instead."""
    if not tensor.has(6) and (index := tensor.scalar(5, "I")) and not _external_key(tensor):
        return pick(storage.constants, index, "constant")
    return None


def _external_key(tensor: Table) -> str | None:
    extra = tensor.table(9)
    return extra.string(1) if extra and extra.scalar(2, "b") == EXTERNAL else None


def _instructions(plan: Table) -> Iterator[tuple[int, Table | None]]:
    for chain in plan.tables(5):
        for instruction in chain.tables(2):
            yield instruction.scalar(0, "B"), instruction.table(1)


def _calls(instructions: Sequence[tuple[int, Table | None]], wanted: int) -> list[Table]:
    return [call for kind, call in instructions if kind == wanted and call]


def _by_full_name(counts: Mapping[tuple[str, str], int]) -> dict[str, int]:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return {".".join(filter(None, operator)): count for operator, count in ranked}


def _values_at(indices: Sequence[int], values: Sequence[Table]) -> list[Value]:
    return [read_value(pick(values, index, "value")) for index in indices]


def _planned_buffers(plan: Table) -> list[int]:
    sizes = list(plan.scalars(8, "q"))
    if min(sizes[1:], default=0) < 0:
        raise MalformedError("a planned buffer has a negative size")
    return sizes
