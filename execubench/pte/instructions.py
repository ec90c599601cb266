"""A method's instructions, described for a profile."""

from collections.abc import Collection, Iterator
from pathlib import Path

from execubench.pte.backends.xnnpack import XNNPACK, read_layers
from execubench.pte.flatbuffer import FlatTable, pick
from execubench.pte.method import DELEGATE_CALL, KERNEL_CALL, instructions_of
from execubench.pte.program import Program, parse_program, root_table
from execubench.pte.source import ByteSource, open_file
from execubench.pte.values import read_value
from execubench.schemas.profile import Layer, ProgramInstruction


def describe_instructions(path: Path, methods: Collection[str]) -> dict[str, list[ProgramInstruction]]:
    with open_file(path) as source:
        program = parse_program(source)
        plans = (plan for plan in root_table(source).tables(1) if plan.string(0) in methods)
        return {plan.string(0): list(_instructions(plan, program, source)) for plan in plans}


def _instructions(plan: FlatTable, program: Program, source: ByteSource) -> Iterator[ProgramInstruction]:
    values = list(plan.tables(2))
    kernels = [".".join(filter(None, [each.string(0), each.string(1)])) for each in plan.tables(6)]
    partitions = program.methods[plan.string(0)].partitions
    for kind, call in instructions_of(plan):
        if call and kind == KERNEL_CALL:
            last = [read_value(pick(values, index, "value")) for index in call.scalars(1, "i")[-1:]]
            output = str(last[0]) if last and last[0].dtype else ""
            yield ProgramInstruction(name=pick(kernels, call.scalar(0, "i"), "operator") or "unnamed", output=output)
        elif call and kind == DELEGATE_CALL:
            partition = pick(partitions, call.scalar(0, "i"), "delegate")
            found = read_layers(source, partition.blob) if partition.backend == XNNPACK else []
            layers = [Layer(kind=name, weights=shape) for name, shape in found]
            yield ProgramInstruction(name=partition.backend or "unnamed", layers=layers)
        else:
            yield ProgramInstruction(name="control flow")
