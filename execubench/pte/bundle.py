"""A bundled program (.bpte): a program with test inputs and the outputs that they must give."""

from dataclasses import dataclass

from execubench.pte.flatbuffer import Buffer, MalformedError
from execubench.pte.identify import BUNDLE, PTE, invalid, kind_of, read_head
from execubench.pte.source import ByteSource


@dataclass(frozen=True)
class BundledProgram:
    """The program's bytes, as a source of their own."""

    bundle: ByteSource
    start: int
    size: int
    test_cases: dict[str, int]
    """By method."""

    @property
    def name(self) -> str:
        return self.bundle.name

    def read(self, offset: int, length: int) -> bytes:
        return self.bundle.read(self.start + offset, length)


def bundled_program(source: ByteSource) -> BundledProgram | None:
    """Return the program inside a bundle. None if the file is no bundle."""
    if kind_of(read_head(source)) != BUNDLE:
        return None
    try:
        root = Buffer(source, 0, source.size).root(0)
        test_cases = {suite.string(0): suite.length(1) for suite in root.tables(1)}
        return BundledProgram(source, *root.vector(2), test_cases)
    except MalformedError as error:
        raise invalid(source.name, f"is a bundled program that is cut short or damaged: {error}", PTE) from None
