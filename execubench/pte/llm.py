"""What an LLM export says about itself, and how it is called: its convention.

That is read from its methods' signatures and its metadata. Both runners are told what this finds.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from execubench.errors import ExecubenchError
from execubench.options import Option
from execubench.pte.encoders import DECODERS, EMBEDDINGS, ENCODERS, Encoder, encoder_of, first_of
from execubench.pte.method import Method, Value
from execubench.pte.program import Program

INTEGER_TYPES = ("int32", "int64")
FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
MASK_TYPES = ("uint8", "uint16", "float16", "bfloat16", "float32")
# By these a position is wrapped around a ring.
RING_OPERATORS = {"llama::update_cache_with_indices", "aten::remainder"}
# The value of `get_logits_to_keep_mode` with which the caller says whose logits it wants.
SELECTED_LOGITS = 2
# Conventions that execubench knows of and can't call, by a metadata name that only they have.
REFUSED = {
    "kv_cache_specs": "Core ML's static LLM export, whose caller supplies rotary tables, masks and caches",
    "decode_kv_cache_specs": "Core ML's static LLM export, whose caller supplies rotary tables, masks and caches",
    "get_n_caches": "an export with an off-graph cache (MLX's --use-offgraph-cache), which its own runner supplies",
}

GEMMA_4 = (
    "an export as Gemma 4's, whose `text_decoder` takes tokens, positions and embeddings at once. It states no window "
    "and no end token, and execubench has neither that call nor Gemma 4's processor"
)
PLAIN_OPERATORS = ("aten::", "executorch_prim::", "dim_order_ops::", "llama::")


class UnknownConventionError(Exception):
    """The message completes "It is ..."."""


@dataclass(frozen=True)
class Convention:
    window: int
    """The most tokens that a prompt and its reply can have together."""
    chunk: int
    """The most tokens that one call takes."""
    cache: Literal["own", "caller", "none"] = "own"
    """Who holds the KV cache. With none, each step runs the whole text again."""
    methods: tuple[str, ...] = ("forward",)
    """The one that decodes, and then any other for prefill, or else the embedding and any encoder."""
    positions: Literal["start", "each", "none"] = "start"
    padded: bool = False
    """A call takes exactly a chunk, so a shorter one is filled up."""
    selects_logits: bool = False
    """A third input says which token's logits to give."""
    can_rewind: bool = True
    """False where the cache may write over old positions."""
    logit_scale: float = 1
    logit_zero_point: int = 0
    takes_embeddings: bool = False
    encoder: Encoder | None = None

    @property
    def prefill_method(self) -> str:
        return self.methods[0 if self.takes_embeddings else -1]

    @property
    def has_own_prefill(self) -> bool:
        """Whether two methods must share a cache that is inside the model."""
        return self.cache == "own" and self.prefill_method != self.methods[0]

    def __str__(self) -> str:
        cache = {"own": "its own KV cache", "caller": "a KV cache that the caller holds", "none": "no KV cache"}
        positions = {"start": "a start position", "each": "a position for each token", "none": "no position"}
        size = "exactly" if self.padded or self.chunk == 1 else "up to"
        prefill = f" through `{self.prefill_method}`" if self.has_own_prefill else ""
        media = f", and {self.encoder}" if self.encoder else ""
        return f"{cache[self.cache]}, {positions[self.positions]}, chunks of {size} {self.chunk:,}{prefill}{media}"


def find_convention(program: Program, method: str | None = None) -> Convention:
    """Return how to call a language model. ``method`` is one of its ``variants``."""
    window = program.window
    for name, description in REFUSED.items():
        if name in program.metadata:
            raise UnknownConventionError(description)
    if _is_gemma4(program):
        raise UnknownConventionError(GEMMA_4)
    if window is None or window < 2:
        raise UnknownConventionError("an export that states no window")
    if "kv_forward" in program.methods:
        return _with_caller_cache(program)
    if decoder := first_of(program, DECODERS):
        return _with_embeddings(program, decoder, window)
    # As ExecuTorch's text runner chooses them.
    forward = first_of(program, [method] if method else ["forward", "prefill"])
    if forward is None:
        choice = f". Name one with {Option.METHOD}" if variants(program) else ""
        others = ", ".join(program.methods) or "constants"
        raise UnknownConventionError(f"an export with no `forward`, only {others}{choice}")
    if not _gives_logits(forward):
        raise _unknown_signature(forward)
    if len(forward.inputs) == 1:
        return replace(_without_cache(program, forward, window), methods=(forward.name,))
    convention = _with_own_cache(program, forward, window)
    decode = program.methods.get("decode")
    if decode is None:
        return convention
    is_alike = _gives_logits(decode) and _kinds(decode) == _kinds(forward)
    if not is_alike or convention.padded or _is_padded(decode):
        raise _unknown_signature(decode)
    return replace(convention, methods=(decode.name, forward.name))


def variants(program: Program) -> list[str]:
    """Return the methods of a file that holds several LLMs, such as one with and one without a LoRA adapter."""
    stages = ("prefill", "decode", "kv_forward", "prefill_forward", *DECODERS, *EMBEDDINGS)
    found = [name for name, method in program.methods.items() if name not in stages and _gives_logits(method)]
    return found if found != ["forward"] else []


def _gives_logits(method: Method) -> bool:
    return takes_tokens(method) and method.outputs[0].dtype in FLOAT_TYPES


def _kinds(method: Method) -> list[tuple[str | None, int]]:
    return [(each.dtype, len(each.shape)) for each in method.inputs] + [(None, method.outputs[0].shape[-1])]


def _is_gemma4(program: Program) -> bool:
    inputs = program.methods["text_decoder"].inputs if "text_decoder" in program.methods else []
    return [each.dtype in INTEGER_TYPES for each in inputs] == [True, True, False]


def _with_embeddings(program: Program, decoder: Method, window: int) -> Convention:
    embedding = first_of(program, EMBEDDINGS)
    if embedding is None:
        raise UnknownConventionError(f"an export with a `{decoder.name}` and no `{EMBEDDINGS[0]}`")
    inputs = sorted(decoder.inputs, key=lambda each: each.dtype in INTEGER_TYPES)
    if not (len(inputs) == 2 and len(inputs[0].shape) == 3 and inputs[0].dtype in FLOAT_TYPES and decoder.outputs):
        raise _unknown_signature(decoder)
    rows = inputs[0]
    given = [(each.dtype, each.shape[-1:]) for each in embedding.outputs[:1]]
    if not takes_tokens(embedding) or len(embedding.inputs) > 1 or given != [(rows.dtype, rows.shape[-1:])]:
        raise _unknown_signature(embedding)
    convention = _with_own_cache(program, replace(decoder, inputs=inputs), window)
    if convention.padded or _is_padded(embedding):
        raise UnknownConventionError(f"an export whose `{decoder.name}` or `{embedding.name}` has a fixed chunk")
    methods = [program.methods[name] for name in ENCODERS if name in program.methods]
    if len(methods) > 1:
        raise UnknownConventionError(f"an export with two encoders, `{methods[0].name}` and `{methods[1].name}`")
    encoder = encoder_of(program, methods[0], rows.shape[-1]) if methods else None
    if methods and encoder is None:
        raise _unknown_signature(methods[0])
    names = tuple(each.name for each in (decoder, embedding, *methods))
    return replace(convention, methods=names, takes_embeddings=True, encoder=encoder)


def _without_cache(program: Program, forward: Method, window: int) -> Convention:
    chunk = _chunk(forward)
    if chunk == 1 or program.number("use_kv_cache"):
        raise UnknownConventionError("an export that takes no position, and keeps count of its tokens by itself")
    # The last token of a reply is never run.
    return Convention(min(window, chunk + 1), chunk, "none", positions="none", padded=_is_padded(forward))


def _with_own_cache(program: Program, forward: Method, window: int) -> Convention:
    selects_logits = program.number("get_logits_to_keep_mode") == SELECTED_LOGITS
    others = forward.inputs[1:]
    if len(others) != (2 if selects_logits else 1) or any(each.dtype not in INTEGER_TYPES for each in others):
        raise _unknown_signature(forward)
    chunk = _chunk(forward)
    positions = _positions(forward)
    padded = _is_padded(forward, selects_logits)
    has_ring = not RING_OPERATORS.isdisjoint(forward.operators)
    if padded and has_ring:
        raise UnknownConventionError("an export with a fixed chunk and a ring cache, which padding would write over")

    shortest = forward.kv_cache.shortest_tokens if forward.kv_cache else window
    if has_ring and forward.kv_cache:
        # A ring is twice its sliding window. A longer chunk would write over what its own first tokens need.
        chunk = min(chunk, max(shortest // 2, 1))
    elif not has_ring:
        # Without its custom cache, optimum-executorch gives a sliding layer a short cache that never wraps around.
        window = min(window, shortest)
    if padded:
        window -= chunk - 1
    is_hidden = forward.kv_cache is None and bool(forward.delegates)
    return Convention(
        window=window,
        chunk=chunk,
        methods=(forward.name,),
        positions=positions,
        padded=padded,
        selects_logits=selects_logits,
        can_rewind=not (has_ring or is_hidden),
    )


def _with_caller_cache(program: Program) -> Convention:
    """Read the convention of Qualcomm's static LLMs."""
    methods = [program.methods[name] for name in ("kv_forward", "prefill_forward") if name in program.methods]
    for method in methods:
        _require_caller_cache(method)
    decode = methods[0]
    if any(_cache_layout(each) != _cache_layout(decode) for each in methods):
        raise UnknownConventionError("an export whose `kv_forward` and `prefill_forward` have different caches")
    scale = program.metadata.get("get_logits_scale", [None])[0]
    is_quantized = decode.outputs[0].dtype not in FLOAT_TYPES
    if is_quantized and not (decode.outputs[0].dtype == "uint16" and isinstance(scale, float)):
        raise UnknownConventionError(f"an export whose logits are {decode.outputs[0].dtype}, with no known scale")
    return Convention(
        window=decode.inputs[1].shape[-1] - _chunk(decode) + 1,
        chunk=_chunk(methods[-1]),
        cache="caller",
        methods=tuple(method.name for method in methods),
        positions="each",
        padded=True,
        logit_scale=scale if is_quantized and isinstance(scale, float) else 1,
        logit_zero_point=(program.number("get_logits_zero_point") or 0) if is_quantized else 0,
    )


def _require_caller_cache(method: Method) -> None:
    """Refuse a method unless it takes tokens, a mask, positions, all keys and all values, in that order."""
    cache = method.caller_cache
    if cache is None or not takes_tokens(method):
        raise _unknown_signature(method)
    if len(method.inputs) - cache.tensors == 4:
        raise UnknownConventionError("Qualcomm's static LLM with a second mask for sliding windows, as Gemma has")
    if len(method.inputs) - cache.tensors != 3:
        raise _unknown_signature(method)
    tokens, mask, positions, *caches = method.inputs
    chunk = _chunk(method)
    half = len(caches) // 2
    fits = (
        mask.dtype in MASK_TYPES
        and mask.shape[-2:] == (chunk, cache.tokens + chunk)
        and positions.dtype in INTEGER_TYPES
        and positions.shape == tokens.shape
        and gives_all_logits(method)
        and all(keys.shape[-1] == cache.tokens for keys in caches[:half])
        and all(values.shape[-2] == cache.tokens for values in caches[half:])
    )
    if not fits:
        raise _unknown_signature(method)


def _cache_layout(method: Method) -> tuple[int, list[tuple[str | None, int]]]:
    """Return the length of a method's context, and the type and the bytes for each token of each of its caches."""
    context = method.inputs[1].shape[-1]
    return context, [(each.dtype, each.bytes // (context - _chunk(method))) for each in method.inputs[3:]]


def takes_tokens(method: Method) -> bool:
    if not (method.inputs and method.outputs and method.outputs[0].shape):
        return False
    tokens = method.inputs[0]
    return tokens.dtype in INTEGER_TYPES and len(tokens.shape) == 2 and tokens.shape[0] == 1 and tokens.shape[1] > 0


def _chunk(method: Method) -> int:
    """Return the input's own bound, since exporters make it one less than `get_max_seq_len` says."""
    return method.inputs[0].shape[1]


def _positions(forward: Method) -> Literal["start", "each"]:
    position = forward.inputs[1]
    chunk = _chunk(forward)
    if position.shape in ((), (1,), (1, 1)):
        return "start"
    if position.shape in ((chunk,), (1, chunk)):
        return "each"
    raise _unknown_signature(forward)


def gives_all_logits(method: Method) -> bool:
    return method.outputs[0].shape[-2:-1] == (_chunk(method),)


def _is_padded(method: Method, selects_logits: bool = False) -> bool:
    padded = method.inputs[0].dynamism == "static" and _chunk(method) > 1
    if padded and not (selects_logits or gives_all_logits(method)):
        raise UnknownConventionError(
            f"an export that takes exactly {_chunk(method)} tokens, and gives only the last one's logits"
        )
    return padded


def _unknown_signature(method: Method) -> UnknownConventionError:
    takes = _listed(method.inputs)
    return UnknownConventionError(f"an export whose `{method.name}` takes {takes} and gives {_listed(method.outputs)}")


def _listed(values: list[Value]) -> str:
    rest = f" and {len(values) - 4} more" if len(values) > 4 else ""
    return f"({', '.join(map(str, values[:4]))}{rest})"


@dataclass(frozen=True)
class LlmMetadata:
    convention: Convention
    vocabulary: int
    eos_ids: frozenset[int]
    is_float32: bool
    """False if any of it is quantized, or is in a backend that may compute in less."""

    @property
    def window(self) -> int:
        return self.convention.window


def is_llm(program: Program) -> bool:
    """Say whether a file describes itself as a language model.

    optimum-executorch also gives a window to encoders, and to models that have one, such as Whisper.
    """
    if REFUSED.keys() & program.metadata.keys() or _is_gemma4(program):
        return True
    if program.window is None or "encoder" in program.methods:
        return False
    forward = program.methods.get("forward")
    takes_floats = forward and forward.inputs and "float" in (forward.inputs[0].dtype or "")
    is_text_encoder = "get_dtype" in program.metadata and "use_kv_cache" not in program.metadata
    return not (takes_floats or is_text_encoder)


def llm_metadata(program: Program, name: str, method: str | None = None) -> LlmMetadata:
    if not is_llm(program):
        raise ExecubenchError(no_llm_reason(program, name))
    try:
        convention = find_convention(program, method)
    except UnknownConventionError as error:
        raise ExecubenchError(
            f"execubench can't generate text with {name}: it is {error}. "
            f"To time its methods, choose {Option.WORKLOAD.set_to('tensor')} and {Option.METHOD.set_to('all')}. "
            "docs/models.md lists the exports that generate."
        ) from None
    # Qualcomm's exporter writes the same end token for every model.
    ends = [] if convention.cache == "caller" else program.numbers("get_eos_ids") or program.numbers("get_eos_id")
    decode = program.methods[convention.methods[0]]
    return LlmMetadata(convention, decode.outputs[0].shape[-1], frozenset(ends), _is_float32(program, decode))


def _is_float32(program: Program, method: Method) -> bool:
    graphs = list(program.graphs_of(method))
    types = method.dtypes | {dtype for graph in graphs for dtype in graph.weight_elements}
    is_all_known = len(graphs) == len(method.partitions)
    is_plain = all(operator.startswith(PLAIN_OPERATORS) for operator in method.operators)
    return is_all_known and is_plain and types <= {"float32", "float64", "int32", "int64", "bool"}


def short_window_warning(program: Program, convention: Convention) -> str | None:
    """Say why a model has less than the window that it states, if its sliding window is the cause."""
    stated = program.window or 0
    if convention.cache != "own" or convention.padded or convention.window >= stated:
        return None
    return (
        f"It states a window of {stated:,} tokens, but some layers have a cache of only {convention.window:,} that "
        "never wraps around, so that is its window. With optimum-executorch, --use_custom_sdpa and "
        "--use_custom_kv_cache give the whole window."
    )


def no_llm_reason(program: Program, name: str) -> str:
    if "encoder" in program.methods:
        why = "it is an encoder with a decoder"
    elif program.window is None:
        why = "its metadata states no window, such as `get_max_seq_len`"
    else:
        why = "it does not go on from tokens"
    return f"{name} is no LLM export: {why}. Choose {Option.WORKLOAD.set_to('tensor')}."


def keeps_state(program: Program, method: Method) -> bool:
    """Say whether an LLM writes to a buffer besides its KV cache, as LFM2 does, and does not say that it clears it."""
    calls = Counter[str]()
    for kernel, count in method.kernel_calls.items():
        calls[kernel.partition(".")[0]] += count
    cache_copies = calls["aten::index_put"] + calls["aten::index_copy"]
    return calls["aten::copy_"] > cache_copies and not program.number("get_state_reset_at_zero")
