"""Finds the KV cache. Its tensors have no names, so they are known by the operators that write to them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from execubench.pte.flatbuffer import FlatTable, pick
from execubench.pte.values import Value, read_value

# The arguments that are caches, of shape [batch, tokens, heads, head size].
CACHE_WRITERS = {
    "llama::update_cache": (1,),
    "llama::update_cache_with_indices": (1,),
    "llama::sdpa_with_kv_cache": (3, 4),
}
# Exports without the custom operators use these. So do other models, so a target must fit a stated window.
GENERAL_WRITERS = dict.fromkeys(("aten::index_put", "aten::index_put_", "aten::index_copy"), (0,))
WRITERS = CACHE_WRITERS | GENERAL_WRITERS


@dataclass(frozen=True)
class KvCache:
    tensors: int
    tokens: int
    bytes: int
    bytes_per_token: int
    """What one more token of window would add. Layers with a shorter, sliding window add nothing."""
    shortest_tokens: int
    """Less than ``tokens`` where some layers have a sliding window."""


def find_kv_cache(
    writes: Iterable[tuple[str, Sequence[int]]], values: Sequence[FlatTable], window: int | None
) -> KvCache | None:
    """Find the KV cache among a method's values.

    ``writes`` holds the operator and the arguments of each call to one of ``WRITERS``.
    """
    targets = {pick(arguments, place, "argument"): name for name, arguments in writes for place in WRITERS[name]}
    caches = []
    for index, name in targets.items():
        tensor = read_value(pick(values, index, "value"))
        if tokens := _tokens(tensor, name, window):
            caches.append((tokens, tensor.bytes))
    if not caches:
        return None
    longest = max(tokens for tokens, _ in caches)
    per_token = sum(size // tokens for tokens, size in caches if tokens == longest)
    return KvCache(len(caches), longest, sum(size for _, size in caches), per_token, min(caches)[0])


def _tokens(tensor: Value, writer: str, window: int | None) -> int | None:
    if len(tensor.shape) != 4 or not tensor.planned:
        return None
    if window in tensor.shape[1:3]:
        return window
    if writer in CACHE_WRITERS:
        return tensor.shape[1]
    is_sliding = window is not None and tensor.shape[0] == 1 and tensor.shape[2] < window
    return tensor.shape[2] if is_sliding else None
