"""Things in a file that are known to make it fail or run slowly."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from execubench.pte.codes import OLD_LAYOUT
from execubench.pte.llm import UnknownConventionError, find_convention, short_window_warning
from execubench.pte.method import vendor_kernels
from execubench.pte.program import Program
from execubench.pte.storage import DataFile

HEAVY_OPERATORS = {"aten::addmm", "aten::bmm", "aten::convolution", "aten::linear", "aten::mm"}


@dataclass(frozen=True)
class Trap:
    code: str
    message: str


def find_traps(program: Program, data_files: Sequence[DataFile]) -> list[Trap]:
    traps = [*_in_layout(program), *_in_data(program, data_files), *_prefill_bound(program)]
    with suppress(UnknownConventionError):
        if warning := short_window_warning(program, find_convention(program)):
            traps.append(Trap("short_window", warning))
    return [*traps, *_undelegated(program)]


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
