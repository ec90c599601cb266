"""One method of a program: the values that it takes, gives and holds, and its KV cache."""

import math
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from execubench.pte.flatbuffer import FlatTable, MalformedError, pick
from execubench.pte.storage import Extent, Storage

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

# The arguments that are caches, of shape [batch, tokens, heads, head size].
CACHE_WRITERS = {
    "llama::update_cache": (1,),
    "llama::update_cache_with_indices": (1,),
    "llama::sdpa_with_kv_cache": (3, 4),
}
# Exports without the custom operators use these. So do other models, so a target must fit a stated window.
GENERAL_WRITERS = dict.fromkeys(("aten::index_put", "aten::index_put_", "aten::index_copy"), (0,))
WRITERS = CACHE_WRITERS | GENERAL_WRITERS

KERNEL_CALL = 1
DELEGATE_CALL = 2
EXTERNAL = 1
BOUNDED = 1
UNBOUNDED = 2
OWN_NAMESPACES = ("aten", "dim_order_ops", "executorch_prim", "llama", "quantized_decomposed", "torchao")

Constant = bool | int | float | str

TENSOR_CODES = {"bool": "?", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}
MAX_TENSOR_ELEMENTS = 1024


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
    shape = tensor.scalars(2, "i")
    dynamism = pick(DYNAMISMS, tensor.scalar(8, "b"), "kind of shape")
    size = _tensor_bytes(tensor)
    return Value("tensor", dtype_name(tensor), shape, dynamism, size, tensor.has(6), tensor.scalars(3, "B"))


def _tensor_bytes(tensor: FlatTable) -> int:
    # A type that is newer than DTYPES is taken for the narrowest, so that no size is overstated.
    return WIDTHS.get(dtype_name(tensor), 1) * element_count(tensor.scalars(2, "i"))


def element_count(shape: tuple[int, ...]) -> int:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) >= 2**63:
        raise MalformedError("a tensor has an impossible shape")
    return math.prod(shape)


@dataclass(frozen=True)
class KvCache:
    tensors: int
    tokens: int
    bytes: int
    bytes_per_token: int
    """What one more token of window would add. Layers with a shorter, sliding window add nothing."""
    shortest_tokens: int
    """Less than ``tokens`` where some layers have a sliding window."""


@dataclass(frozen=True)
class CallerCacheSize:
    """A KV cache that the caller owns and passes in, as static exports for NPUs have it."""

    tensors: int
    tokens: int
    bytes: int


@dataclass(frozen=True)
class Partition:
    """A part of the graph that a backend runs."""

    backend: str
    blob: Extent
    compile_specs: Mapping[str, Extent]


class Place(NamedTuple):
    """Where a tensor lies in planned memory. Tensors that are not alive together may overlap."""

    buffer: int
    offset: int
    bytes: int


class Bounded(NamedTuple):
    """What depends on the bounds of dynamic shapes: planned tensors, and the partitions that take or give one."""

    places: frozenset[Place]
    blobs: frozenset[Extent]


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
    bounded: Bounded
    unbounded_tensors: int
    dtypes: frozenset[str]
    """Of all its tensors outside delegates."""
    returns_an_input: bool
    """As a method does that writes over one."""

    @property
    def planned_bytes(self) -> int:
        return sum(self.planned_buffers[1:])

    @property
    def caller_cache(self) -> CallerCacheSize | None:
        return _find_caller_cache(self.inputs, self.outputs)

    @property
    def delegates(self) -> list[str]:
        return sorted({partition.backend for partition in self.partitions})


def vendor_kernels(kernels: Iterable[str]) -> list[str]:
    """Return those that are not ExecuTorch's own."""
    return sorted(name for name in kernels if name.partition("::")[0] not in OWN_NAMESPACES)


def is_constant(plan: FlatTable) -> bool:
    return not plan.length(3) and not any(chain.length(2) for chain in plan.tables(5))


def read_method(plan: FlatTable, storage: Storage, window: int | None) -> Method:
    values = list(plan.tables(2))
    by_index = {
        i: tensor for i, value in enumerate(values) if value.scalar(0, "B") == TENSOR and (tensor := value.table(1))
    }
    tensors = by_index.values()
    operators = [(operator.string(0), operator.string(1)) for operator in plan.tables(6)]
    partitions = []
    for delegate in plan.tables(7):
        specs = {spec.string(0): Extent(*spec.vector(1)) for spec in delegate.tables(2)}
        partitions.append(Partition(delegate.string(0), storage.blob(delegate.table(1)), specs))
    planned_buffers = list(plan.scalars(8, "q"))
    if min(planned_buffers[1:], default=0) < 0:
        raise MalformedError("a planned buffer has a negative size")
    instructions = list(instructions_of(plan))
    calls = [(pick(operators, call.scalar(0, "i"), "operator"), call) for call in _calls(instructions, KERNEL_CALL)]
    delegated = [
        (pick(partitions, call.scalar(0, "i"), "delegate"), call) for call in _calls(instructions, DELEGATE_CALL)
    ]
    writes = [(name, call.scalars(1, "i")) for (name, _), call in calls if name in WRITERS]
    ranked = sorted(Counter(operator for operator, _ in calls).items(), key=lambda item: (-item[1], item[0]))
    return Method(
        name=plan.string(0),
        inputs=_values_at(plan.scalars(3, "i"), values),
        outputs=_values_at(plan.scalars(4, "i"), values),
        planned_buffers=planned_buffers,
        kv_cache=_find_kv_cache(writes, values, window),
        instructions=len(instructions),
        kernel_calls={".".join(filter(None, operator)): count for operator, count in ranked},
        operators=sorted({name for name, _ in operators}),
        partitions=partitions,
        delegate_calls=len(delegated),
        constants=frozenset(filter(None, (constant_of(tensor, storage) for tensor in tensors))),
        external_tensors={key: read_tensor(tensor).bytes for tensor in tensors if (key := _external_key(tensor))},
        bounded=_find_bounded(by_index, delegated),
        unbounded_tensors=sum(tensor.scalar(8, "b") == UNBOUNDED for tensor in tensors),
        dtypes=frozenset(dtype_name(tensor) for tensor in tensors),
        returns_an_input=not set(plan.scalars(3, "i")).isdisjoint(plan.scalars(4, "i")),
    )


def _find_bounded(tensors: Mapping[int, FlatTable], delegated: Iterable[tuple[Partition, FlatTable]]) -> Bounded:
    bounded = {index: tensor for index, tensor in tensors.items() if tensor.scalar(8, "b") == BOUNDED}
    places = (
        Place(at.scalar(0, "I"), at.scalar(2, "I") << 32 | at.scalar(1, "I"), _tensor_bytes(tensor))
        for tensor in bounded.values()
        if (at := tensor.table(6))
    )
    blobs = (part.blob for part, call in delegated if not bounded.keys().isdisjoint(call.scalars(1, "i")))
    return Bounded(frozenset(places), frozenset(blobs))


def constant_of(tensor: FlatTable, storage: Storage) -> Extent | None:
    """Find a tensor's constant data. A planned tensor's index points into the mutable data instead."""
    if not tensor.has(6) and (index := tensor.scalar(5, "I")) and not _external_key(tensor):
        return pick(storage.constants, index, "constant")
    return None


def _external_key(tensor: FlatTable) -> str | None:
    extra = tensor.table(9)
    return extra.string(1) if extra and extra.scalar(2, "b") == EXTERNAL else None


def instructions_of(plan: FlatTable) -> Iterator[tuple[int, FlatTable | None]]:
    """Yield the kind of each instruction, with its table."""
    for chain in plan.tables(5):
        for instruction in chain.tables(2):
            yield instruction.scalar(0, "B"), instruction.table(1)


def _calls(instructions: Sequence[tuple[int, FlatTable | None]], wanted: int) -> list[FlatTable]:
    return [call for kind, call in instructions if kind == wanted and call]


def _values_at(indices: Sequence[int], values: Sequence[FlatTable]) -> list[Value]:
    return [read_value(pick(values, index, "value")) for index in indices]


def _find_kv_cache(
    writes: Iterable[tuple[str, Sequence[int]]], values: Sequence[FlatTable], window: int | None
) -> KvCache | None:
    """Find the KV cache among a method's values.

    Its tensors have no names, so they are known by the operators that write to them.
    ``writes`` lists the operator and the arguments of each call to one of ``WRITERS``.
    """
    targets = {pick(arguments, place, "argument"): name for name, arguments in writes for place in WRITERS[name]}
    caches = []
    for index, name in targets.items():
        tensor = read_value(pick(values, index, "value"))
        if tokens := _cached_tokens(tensor, name, window):
            caches.append((tokens, tensor.bytes))
    if not caches:
        return None
    longest = max(tokens for tokens, _ in caches)
    per_token = sum(size // tokens for tokens, size in caches if tokens == longest)
    return KvCache(len(caches), longest, sum(size for _, size in caches), per_token, min(caches)[0])


def _cached_tokens(tensor: Value, writer: str, window: int | None) -> int | None:
    if len(tensor.shape) != 4 or not tensor.planned:
        return None
    if window in tensor.shape[1:3]:
        return window
    if writer in CACHE_WRITERS:
        return tensor.shape[1]
    is_sliding = window is not None and tensor.shape[0] == 1 and tensor.shape[2] < window
    return tensor.shape[2] if is_sliding else None


def _find_caller_cache(inputs: Sequence[Value], outputs: Sequence[Value]) -> CallerCacheSize | None:
    """Find the cache among the inputs of a method that takes tokens.

    Each output after the logits holds the new entries of one of the last inputs. It is of that input's type, and
    differs from it at most in the axis of the tokens.
    """
    updates = outputs[1:]
    if not 2 <= len(updates) < len(inputs) or inputs[0].dtype not in ("int32", "int64"):
        return None
    caches = inputs[-len(updates) :]
    lengths = [_token_axis_length(cache, update) for cache, update in zip(caches, updates, strict=True)]
    if not all(lengths):
        return None
    tokens = Counter(lengths).most_common(1)[0][0]
    return CallerCacheSize(len(caches), tokens, sum(cache.bytes for cache in caches))


def _token_axis_length(cache: Value, update: Value) -> int:
    """Return how many tokens a cache holds, or 0 if the update is not one of it."""
    if cache.dtype != update.dtype or len(cache.shape) != len(update.shape) or len(cache.shape) < 3 or not cache.bytes:
        return 0
    differing = [held for held, new in zip(cache.shape, update.shape, strict=True) if held != new]
    if len(differing) > 1:
        return 0
    return differing[0] if differing else max(cache.shape)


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
