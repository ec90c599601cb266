"""What an LLM export says about itself."""

from collections.abc import Collection
from dataclasses import dataclass

from execubench.errors import ExecubenchError
from execubench.pte.codes import NOT_FOUND, describe_code
from execubench.pte.program import Program


@dataclass(frozen=True)
class LlmMetadata:
    window: int
    vocabulary: int | None
    eos_ids: frozenset[int]


def llm_metadata(program: Program, name: str) -> LlmMetadata:
    def numbers(method: str) -> list[int]:
        return [int(value) for value in program.metadata.get(method, []) if isinstance(value, int)]

    # get_max_seq_len is the prefill chunk. Only old exports, which lack the other method, use it for the window.
    window = numbers("get_max_context_len") or numbers("get_max_seq_len")
    if "forward" not in program.methods or not window or window[0] < 2:
        raise ExecubenchError(
            f"{name} is not an LLM export: it needs a `forward` method and `get_max_seq_len` metadata. "
            "Make one with `execubench models export` or ExecuTorch's export_llm."
        )
    if numbers("use_kv_cache") == [0]:
        raise ExecubenchError(f"{name} has no KV cache, which execubench needs. Export it with use_kv_cache=True.")
    vocabulary = next(iter(numbers("get_vocab_size")), None)
    return LlmMetadata(window[0], vocabulary, frozenset(numbers("get_eos_ids") or numbers("get_eos_id")))


def require_backends(needed: Collection[str], registered: Collection[str], name: str) -> None:
    if missing := sorted(set(needed) - set(registered)):
        raise ExecubenchError(
            f"{name} needs {', '.join(missing)}, and this runtime has only {', '.join(sorted(registered))}. "
            f"Loading it would end in {describe_code(NOT_FOUND)}"
        )
