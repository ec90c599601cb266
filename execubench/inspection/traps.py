"""Things in a file that are known to make it fail or run slowly."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from execubench.pte.codes import OLD_LAYOUT
from execubench.pte.llm import (
    UnknownConventionError,
    find_convention,
    gives_all_logits,
    is_llm,
    short_window_warning,
    takes_tokens,
)
from execubench.pte.memory import Prediction, bounded_bytes
from execubench.pte.method import Method, vendor_kernels
from execubench.pte.program import Program
from execubench.pte.storage import DataFile

HEAVY_OPERATORS = {"aten::addmm", "aten::bmm", "aten::convolution", "aten::linear", "aten::mm"}


@dataclass(frozen=True)
class Trap:
    code: str
    message: str


def find_traps(program: Program, data_files: Sequence[DataFile], prediction: Prediction) -> list[Trap]:
    traps = [*_in_layout(program), *_in_data(program, data_files), *_prefill_bound(program)]
    with suppress(UnknownConventionError):
        if warning := short_window_warning(program, find_convention(program)):
            traps.append(Trap("short_window", warning))
    return [*traps, *_undelegated(program), *_most_of_the_memory(program, prediction.peak_bytes)]


def _in_layout(program: Program) -> Iterator[Trap]:
    if program.holds_only_empty_constants:
        yield Trap(
            "empty_constants",
            "The constant segment holds only empty tensors. Older runtimes that read the file, rather than map it, "
            "abort with 0x23 (InvalidProgram). Take the empty tensors out of the model, and export it again.",
        )
    if program.has_inline_constants:
        yield Trap(
            "inline_constants",
            "The constants lie among the tables, which is deprecated. A runtime built without support for that "
            "refuses the file with 0x23 (InvalidProgram). Export it again with a current ExecuTorch.",
        )
    elif program.has_old_layout:
        yield Trap("old_layout", OLD_LAYOUT)
    if program.account.trailing:
        yield Trap(
            "trailing_bytes",
            f"{program.account.trailing:,} bytes follow the last segment. Check the file's hash.",
        )


def _in_data(program: Program, data_files: Sequence[DataFile]) -> Iterator[Trap]:
    needed = program.external_data
    given = {key: size for file in data_files for key, size in file.entries.items()}
    if needed and not data_files:
        yield Trap(
            "data_not_given",
            f"{len(needed)} tensors ({sum(needed.values()):,} bytes) lie in a .ptd file, without which the model "
            "does not load. They are counted as memory here. Pass the file with --data to check it.",
        )
    elif wrong := [key for key, size in needed.items() if given.get(key, -1) < size]:
        yield Trap(
            "data_mismatch",
            f"The data given lacks {len(wrong)} of the {len(needed)} tensors that the program needs, such as "
            f"{wrong[0]!r}, or holds them too small. The model won't load. Pass the .ptd that was exported with it.",
        )


def _prefill_bound(program: Program) -> Iterator[Trap]:
    forward = program.methods.get("forward")
    match program.metadata.get("get_max_seq_len"), program.metadata.get("get_max_context_len"):
        case [int(chunk)], [int(window)] if chunk < window and forward and forward.inputs:
            tokens = forward.inputs[0]
            if tokens.dynamism == "bounded" and tokens.shape[-1:] == (chunk - 1,):
                yield Trap(
                    "prefill_bound",
                    f"`forward` takes at most {chunk - 1} tokens, but get_max_seq_len says {chunk}. ExecuTorch's text "
                    f"runner fails on prompts of {chunk} tokens or more. Export with get_max_seq_len one lower in the "
                    "metadata. execubench's own engines are not affected.",
                )


def _undelegated(program: Program) -> Iterator[Trap]:
    left = {operator for method in program.methods.values() for operator in method.operators}
    if vendors := vendor_kernels({kernel for method in program.methods.values() for kernel in method.kernel_calls}):
        yield Trap(
            "vendor_operators",
            f"It calls {', '.join(vendors)}, which no wheel of ExecuTorch has. Only a build with them can run it.",
        )
    if heavy := sorted(left & HEAVY_OPERATORS):
        yield Trap(
            "heavy_undelegated",
            f"No backend took {', '.join(heavy)}. The runtime's own kernels for these can be far slower. "
            "Lower the model with a partitioner that supports them, such as XNNPACK's.",
        )


def _most_of_the_memory(program: Program, peak: int | None) -> Iterator[Trap]:
    """Name a choice of the export that takes over half of the peak. Logits are the narrower cause, so they go first."""
    if peak is None:
        return
    methods = program.methods.values()
    logits = {method.name: _logits_bytes(program, method) for method in methods if is_llm(program)}
    bounded = {method.name: bounded_bytes(program, method) for method in methods}
    if 2 * sum(logits.values()) > peak:
        method = program.methods[max(logits, key=logits.__getitem__)]
        yield Trap(
            "all_logits",
            f"`{method.name}` gives logits for every position, {method.outputs[0]}. They take "
            f"{_share(sum(logits.values()), peak)}, and generating text needs only the last position's. Export it to "
            "give only those, or with a smaller prefill chunk.",
        )
    elif 2 * sum(bounded.values()) > peak:
        method = program.methods[max(bounded, key=bounded.__getitem__)]
        inputs = [value for value in method.inputs if value.dynamism == "bounded"]
        largest = max(inputs, key=lambda value: value.bytes, default=None)
        cause = f"takes {largest}" if largest else "has tensors whose size depends on the data"
        yield Trap(
            "dynamic_bound",
            f"`{method.name}` {cause}. At their bounds, dynamic tensors take {_share(sum(bounded.values()), peak)}. "
            "Planned memory is allocated for the bound, however small the input. If real inputs are smaller, export "
            "it with a lower bound.",
        )


def _logits_bytes(program: Program, method: Method) -> int:
    """Return what logits for every position take, with any copies on the way to them. 0 for other methods."""
    if not (takes_tokens(method) and gives_all_logits(method) and method.inputs[0].shape[1] > 1):
        return 0
    size = method.outputs[0].bytes
    return size and max(size, bounded_bytes(program, method, size))


def _share(size: int, peak: int) -> str:
    return f"{min(size, peak) / 2**20:,.0f} MiB of the predicted {peak / 2**20:,.0f}"
