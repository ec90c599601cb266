"""What an LLM export says about itself."""

from collections.abc import Collection
from dataclasses import dataclass

from execubench.errors import ExecubenchError
from execubench.pte.codes import NOT_FOUND, describe_code
from execubench.pte.convention import REFUSED, Convention, UnknownConventionError, find_convention
from execubench.pte.method import Method
from execubench.pte.program import Program, stated_window

PLAIN_OPERATORS = ("aten::", "executorch_prim::", "dim_order_ops::", "llama::")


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
    if REFUSED.keys() & program.metadata.keys():
        return True
    if stated_window(program.metadata) is None or "encoder" in program.methods:
        return False
    forward = program.methods.get("forward")
    takes_floats = forward and forward.inputs and "float" in (forward.inputs[0].dtype or "")
    is_text_encoder = "get_dtype" in program.metadata and "use_kv_cache" not in program.metadata
    return not (takes_floats or is_text_encoder)


def llm_metadata(program: Program, name: str) -> LlmMetadata:
    if not is_llm(program):
        raise ExecubenchError(no_llm_reason(program, name))
    try:
        convention = find_convention(program, stated_window(program.metadata))
    except UnknownConventionError as error:
        raise ExecubenchError(
            f"execubench can't generate text with {name}: it is {error}. "
            "`--workload tensor --method all` times its methods; docs/models.md lists the exports that generate."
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
    stated = stated_window(program.metadata) or 0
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
    elif stated_window(program.metadata) is None:
        why = "its metadata states no window, such as `get_max_seq_len`"
    else:
        why = "it does not go on from tokens"
    return f"{name} is no LLM export: {why}. `--workload tensor` runs it."


def require_backends(needed: Collection[str], registered: Collection[str], name: str) -> None:
    if missing := sorted(set(needed) - set(registered)):
        raise ExecubenchError(
            f"{name} needs {', '.join(missing)}, and this runtime has only {', '.join(sorted(registered))}. "
            f"Loading it would end in {describe_code(NOT_FOUND)}"
        )
