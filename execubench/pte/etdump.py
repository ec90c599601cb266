"""The timed events of an ETDump, which is ExecuTorch's profile."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from execubench.errors import EvidenceError
from execubench.pte.flatbuffer import Buffer, FlatTable, MalformedError
from execubench.pte.source import open_file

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
