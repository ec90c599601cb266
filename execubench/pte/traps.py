"""Things in a file that are known to make it fail or run slowly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from execubench.pte.data_file import DataFile
from execubench.pte.program import Program

HEAVY_OPERATORS = {"aten::addmm", "aten::bmm", "aten::convolution", "aten::linear", "aten::mm"}


@dataclass(frozen=True)
class Trap:
    code: str
    message: str


def find_traps(program: Program, data_files: Sequence[DataFile]) -> list[Trap]:
    return [*_in_layout(program), *_in_data(program, data_files), *_prefill_bound(program), *_undelegated(program)]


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
    if program.account.trailing:
        yield Trap(
            "trailing_bytes",
            f"{program.account.trailing:,} bytes follow the last segment. Check the file's hash.",
        )


def _in_data(program: Program, data_files: Sequence[DataFile]) -> Iterator[Trap]:
    needed, given = program.external_data, {key: size for file in data_files for key, size in file.entries.items()}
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
                    "metadata. execubench's host server is not affected.",
                )


def _undelegated(program: Program) -> Iterator[Trap]:
    left = {operator for method in program.methods.values() for operator in method.operators}
    if heavy := sorted(left & HEAVY_OPERATORS):
        yield Trap(
            "heavy_undelegated",
            f"No backend took {', '.join(heavy)}. The runtime's own kernels for these can be far slower. "
            "Lower the model with a partitioner that supports them, such as XNNPACK's.",
        )
