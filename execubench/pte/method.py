"""One method of a program, with its KV cache."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from execubench.pte.flatbuffer import FlatTable, MalformedError, pick
from execubench.pte.storage import Extent, Storage
from execubench.pte.values import TENSOR, Value, dtype_name, read_tensor, read_value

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
UNBOUNDED = 2
OWN_NAMESPACES = ("aten", "dim_order_ops", "executorch_prim", "llama", "quantized_decomposed", "torchao")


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
    tensors = [tensor for value in values if value.scalar(0, "B") == TENSOR and (tensor := value.table(1))]
    operators = [(operator.string(0), operator.string(1)) for operator in plan.tables(6)]
    partitions = [_partition(delegate, storage) for delegate in plan.tables(7)]
    instructions = list(instructions_of(plan))
    calls = [(pick(operators, call.scalar(0, "i"), "operator"), call) for call in _calls(instructions, KERNEL_CALL)]
    delegated = [pick(partitions, call.scalar(0, "i"), "delegate") for call in _calls(instructions, DELEGATE_CALL)]
    writes = [(name, call.scalars(1, "i")) for (name, _), call in calls if name in WRITERS]
    return Method(
        name=plan.string(0),
        inputs=_values_at(plan.scalars(3, "i"), values),
        outputs=_values_at(plan.scalars(4, "i"), values),
        planned_buffers=_planned_buffers(plan),
        kv_cache=_find_kv_cache(writes, values, window),
        instructions=len(instructions),
        kernel_calls=_by_full_name(Counter(operator for operator, _ in calls)),
        operators=sorted({name for name, _ in operators}),
        partitions=partitions,
        delegate_calls=len(delegated),
        constants=frozenset(filter(None, (constant_of(tensor, storage) for tensor in tensors))),
        external_tensors={key: read_tensor(tensor).bytes for tensor in tensors if (key := _external_key(tensor))},
        unbounded_tensors=sum(tensor.scalar(8, "b") == UNBOUNDED for tensor in tensors),
        dtypes=frozenset(dtype_name(tensor) for tensor in tensors),
        returns_an_input=not set(plan.scalars(3, "i")).isdisjoint(plan.scalars(4, "i")),
    )


def constant_of(tensor: FlatTable, storage: Storage) -> Extent | None:
    """Find a tensor's constant data. A planned tensor's index points into the mutable data instead."""
    if not tensor.has(6) and (index := tensor.scalar(5, "I")) and not _external_key(tensor):
        return pick(storage.constants, index, "constant")
    return None


def _partition(delegate: FlatTable, storage: Storage) -> Partition:
    specs = {spec.string(0): Extent(*spec.vector(1)) for spec in delegate.tables(2)}
    return Partition(delegate.string(0), storage.blob(delegate.table(1)), specs)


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


def _by_full_name(counts: Mapping[tuple[str, str], int]) -> dict[str, int]:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return {".".join(filter(None, operator)): count for operator, count in ranked}


def _values_at(indices: Sequence[int], values: Sequence[FlatTable]) -> list[Value]:
    return [read_value(pick(values, index, "value")) for index in indices]


def _planned_buffers(plan: FlatTable) -> list[int]:
    sizes = list(plan.scalars(8, "q"))
    if min(sizes[1:], default=0) < 0:
        raise MalformedError("a planned buffer has a negative size")
    return sizes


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
