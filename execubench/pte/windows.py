"""What a model would need if it were exported with another window."""

from collections.abc import Sequence

from execubench.pte.method import Method
from execubench.pte.program import Program

# These read the cache where it lies. Other attention makes scores, masks and copies that are as long as the window.
IN_PLACE_ATTENTION = {"llama::custom_sdpa", "llama::custom_quantized_sdpa", "llama::sdpa_with_kv_cache"}
CACHE_COPIERS = {"quantized_decomposed::dequantize_per_token"}
NEXT_STEP = "Export it with that window, and inspect that."


def cache_change_bytes(methods: Sequence[Method], window: int) -> int:
    """Return what another window would add to the KV caches, or take from them."""
    caches = [method.kv_cache for method in methods if method.kv_cache]
    return sum(cache.bytes_per_token * (window - cache.tokens) for cache in caches)


def why_more_than_the_cache_changes(program: Program) -> str | None:
    """Say why the cache alone does not give the memory for another window, if it does not."""
    cached = [method for method in program.methods.values() if method.kv_cache]
    if any(IN_PLACE_ATTENTION.isdisjoint(each.operators) or CACHE_COPIERS & set(each.operators) for each in cached):
        return f"Its attention has tensors besides the cache that grow with the window, or its square. {NEXT_STEP}"
    if "get_max_context_len" not in program.metadata:
        return f"Its exporter ties the prefill chunk to the window, so its other tensors grow too. {NEXT_STEP}"
    return None
