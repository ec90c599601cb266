"""Where a file's bytes lie, and what each of them is for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from execubench.pte.flatbuffer import FlatTable, MalformedError


class Extent(NamedTuple):
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class ByteAccount:
    """The parts add up to the file's size."""

    program: int
    """Headers and tables, without the data that old files keep among them."""
    constants: int = 0
    mutable_data: int = 0
    """The first values of buffers that the model changes."""
    named_data: int = 0
    delegate_blobs: int = 0
    unreferenced: int = 0
    """Segments that nothing points at."""
    padding: int = 0
    trailing: int = 0
    """After the last segment."""


def read_segments(tables: Iterable[FlatTable], base: int) -> list[Extent]:
    return [Extent(base + table.scalar(0, "Q"), table.scalar(1, "Q")) for table in tables]


def last_byte(segments: Iterable[Extent]) -> int:
    return max((segment.end for segment in segments if segment.size), default=0)


def account(size: int, tables_end: int, parts: Mapping[str, Iterable[Extent]]) -> ByteAccount:
    """Account for a file's bytes.

    An extent counts once, under the first part that lists it. Parts are named like the account's fields.
    """
    owners: dict[Extent, str] = {}
    for part, extents in parts.items():
        for extent in extents:
            owners.setdefault(extent, part)
    totals = dict.fromkeys([*parts, "padding"], 0) | {"program": tables_end}
    position = 0
    for extent in sorted(extent for extent in owners if extent.size):
        if extent.start < position or extent.start < tables_end < extent.end:
            raise MalformedError(f"two of its parts overlap at offset {extent.start}")
        if extent.start < tables_end:
            totals["program"] -= extent.size
        else:
            totals["padding"] += extent.start - max(position, tables_end)
        totals[owners[extent]] += extent.size
        position = extent.end
    return ByteAccount(**totals, trailing=size - max(position, tables_end))
