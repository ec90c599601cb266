"""The timed events of an ETDump, which is ExecuTorch's profile, and the instructions that they refer to."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from execubench.errors import EvidenceError
from execubench.pte.delegates import XNNPACK, read_layers
from execubench.pte.flatbuffer import Buffer, ByteSource, FlatTable, MalformedError, open_file, pick
from execubench.pte.method import DELEGATE_CALL, KERNEL_CALL, instructions_of, read_value
from execubench.pte.program import Program, parse_program, root_table
from execubench.schemas.profile import Layer, ProgramInstruction

# A size comes before the FlatBuffer.
SIZE_BYTES = 4
IDENTIFIER = b"ED00"
RUN = "Execute"
WHOLE = "Method::execute"
KERNEL = "OPERATOR_CALL"
DELEGATE = "DELEGATE_CALL"


class Event(NamedTuple):
    name: str
    instruction: int
    """Its place in the method, or -1."""
    in_delegate: bool
    ns: int


def read_runs(path: Path) -> list[list[Event]]:
    """Return the events of each execution of a method."""
    with open_file(path) as source:
        try:
            buffer = Buffer(source, 0, source.size)
            if buffer.scalars("s", 2 * SIZE_BYTES, len(IDENTIFIER)) != (IDENTIFIER,):
                raise MalformedError("its identifier is another")
            return [list(_events(run)) for run in buffer.root(SIZE_BYTES).tables(1) if run.string(0) == RUN]
        except MalformedError as error:
            raise EvidenceError(f"{path}: is no ETDump, or is damaged: {error}. Profile the model again.") from None


def _events(run: FlatTable) -> Iterator[Event]:
    for event in filter(None, (each.table(0) for each in run.tables(3))):
        in_delegate = event.has(3) or event.has(4)
        name = event.string(0) or event.string(4) or str(event.scalar(3, "i"))
        instruction = event.scalar(2, "i") if event.has(2) else -1
        yield Event(name, instruction, in_delegate, max(event.scalar(7, "Q") - event.scalar(6, "Q"), 0))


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
