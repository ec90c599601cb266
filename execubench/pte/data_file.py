"""What a .ptd file holds: weights that a program keeps outside itself, by key."""

import struct
from dataclasses import dataclass

from execubench.pte.flatbuffer import Buffer, MalformedError, pick
from execubench.pte.identify import PTD, invalid, read_head, require_bytes, require_kind
from execubench.pte.layout import ByteAccount, account, last_byte, read_segments
from execubench.pte.source import ByteSource

# The header's name, then the start and size of the tables, and of the segments.
HEADER = struct.Struct("<8x4s4xQQQQ")


@dataclass(frozen=True)
class DataFile:
    name: str
    size: int
    account: ByteAccount
    entries: dict[str, int]
    """Bytes by key."""


def parse_data_file(source: ByteSource) -> DataFile:
    head = read_head(source)
    require_kind(source.name, head, PTD)
    require_bytes(source, HEADER.size, PTD)
    try:
        return _data_file(source, head)
    except MalformedError as error:
        raise invalid(source.name, f"is cut short or damaged: {error}", PTD) from None


def _data_file(source: ByteSource, head: bytes) -> DataFile:
    magic, tables_start, tables_bytes, segment_base, _ = HEADER.unpack_from(head)
    if magic != b"FH01":
        raise MalformedError("its header is unknown")
    require_bytes(source, tables_end := tables_start + tables_bytes, PTD)
    root = Buffer(source, 0, tables_end).root(0)
    segments = read_segments(root.tables(1), segment_base)
    require_bytes(source, last_byte(segments), PTD)
    named = {entry.string(0): pick(segments, entry.scalar(1, "I"), "segment") for entry in root.tables(2)}
    parts = account(source.size, tables_end, {"named_data": named.values(), "unreferenced": segments})
    return DataFile(source.name, source.size, parts, {key: extent.size for key, extent in named.items()})
