"""A KV cache that the caller holds and passes in, as static exports for NPUs have it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from execubench.pte.values import Value


@dataclass(frozen=True)
class CallerCacheSize:
    tensors: int
    tokens: int
    bytes: int


def find_caller_cache(inputs: Sequence[Value], outputs: Sequence[Value]) -> CallerCacheSize | None:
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
