"""Where the bytes of a .pte or a .ptd lie, and what each of them is for: constants, named data or delegate blobs."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from execubench.pte.flatbuffer import Buffer, FlatTable, MalformedError, pick
from execubench.pte.source import PTD, PTE, ByteSource, invalid, read_head, require_bytes, require_kind

IN_SEGMENT = 1

# The header's name, then the start and size of the tables, and of the segments.
DATA_FILE_HEADER = struct.Struct("<8x4s4xQQQQ")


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


def _read_segments(tables: Iterable[FlatTable], base: int) -> list[Extent]:
    return [Extent(base + table.scalar(0, "Q"), table.scalar(1, "Q")) for table in tables]


def _last_byte(segments: Iterable[Extent]) -> int:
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


class Storage:
    """The data that a program's methods point at."""

    def __init__(self, source: ByteSource, root: FlatTable, segment_base: int) -> None:
        self.source = source
        self._segments = _read_segments(root.tables(4), segment_base)
        require_bytes(source, _last_byte(self._segments), PTE)
        self.inline_constants = [Extent(*buffer.vector(0)) for buffer in root.tables(2)]
        self._inline_blobs = [Extent(*blob.vector(0)) for blob in root.tables(3)]
        self._mutable = [self._segment(table.scalar(0, "I")) for table in root.tables(6) if table.length(1)]
        self.named = {entry.string(0): self._segment(entry.scalar(1, "I")) for entry in root.tables(7)}
        self._blobs: set[Extent] = set()
        self._constant_segment = Extent(0, 0)
        self.constants = self.inline_constants
        # Entry 0 only stands for "no data", and a file without constants need not have the segment.
        table = root.table(5)
        offsets = table.scalars(1, "Q") if table else ()
        self.has_old_layout = not offsets
        if table and len(offsets) > 1:
            self._constant_segment = self._segment(table.scalar(0, "I"))
            self.constants = _cut(self._constant_segment, offsets)

    @property
    def holds_only_empty_constants(self) -> bool:
        return self.constants is not self.inline_constants and not self._constant_segment.size

    def blob(self, reference: FlatTable | None) -> Extent:
        if reference is None:
            raise MalformedError("a delegate has no data")
        places = self._segments if reference.scalar(0, "b") == IN_SEGMENT else self._inline_blobs
        blob = pick(places, reference.scalar(1, "I"), "delegate blob")
        self._blobs.add(blob)
        return blob

    def account(self, tables_end: int) -> ByteAccount:
        """Account for the file's bytes. Call it once the methods have named their blobs."""
        parts = {
            "constants": [self._constant_segment, *self.inline_constants],
            "mutable_data": self._mutable,
            "delegate_blobs": [*self._blobs, *self._inline_blobs],
            "named_data": list(self.named.values()),
            "unreferenced": self._segments,
        }
        return account(self.source.size, tables_end, parts)

    def _segment(self, index: int) -> Extent:
        return pick(self._segments, index, "segment")


def _cut(segment: Extent, offsets: tuple[int, ...]) -> list[Extent]:
    """Return each tensor of a segment, with the padding that follows it."""
    if max(offsets) > segment.size:
        raise MalformedError("a constant lies outside its segment")
    ends = dict(pairwise([*sorted(set(offsets)), segment.size]))
    return [Extent(segment.start + offset, ends[offset] - offset) for offset in offsets]


@dataclass(frozen=True)
class DataFile:
    """A .ptd: weights that a program keeps outside itself."""

    name: str
    size: int
    account: ByteAccount
    entries: dict[str, int]
    """Bytes by key."""


def parse_data_file(source: ByteSource) -> DataFile:
    head = read_head(source)
    require_kind(source.name, head, PTD)
    require_bytes(source, DATA_FILE_HEADER.size, PTD)
    magic, tables_start, tables_bytes, segment_base, _ = DATA_FILE_HEADER.unpack_from(head)
    try:
        if magic != b"FH01":
            raise MalformedError("its header is unknown")
        require_bytes(source, tables_end := tables_start + tables_bytes, PTD)
        root = Buffer(source, 0, tables_end).root(0)
        segments = _read_segments(root.tables(1), segment_base)
        require_bytes(source, _last_byte(segments), PTD)
        named = {entry.string(0): pick(segments, entry.scalar(1, "I"), "segment") for entry in root.tables(2)}
        parts = account(source.size, tables_end, {"named_data": named.values(), "unreferenced": segments})
    except MalformedError as error:
        raise invalid(source.name, f"is cut short or damaged: {error}", PTD) from None
    return DataFile(source.name, source.size, parts, {key: extent.size for key, extent in named.items()})
