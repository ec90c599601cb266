"""Reads FlatBuffers tables from a file that can't be trusted: every offset and length is checked.

The file is read in pieces, so that memory and traffic don't grow with its weights.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from execubench.errors import ExecubenchError

Item = TypeVar("Item")

PAGE_BYTES = 2**16
MAX_PAGES = 256
MAX_ELEMENTS = 2**20
MAX_READS = 2**24
MAX_SLOTS = 20
SCALARS = {code: struct.Struct(f"<{code}") for code in "?bBhHiIqQfds"}


class ByteSource(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes:
        """Read exactly these bytes. The caller keeps within ``size``."""


@dataclass(frozen=True)
class _LocalFile:
    name: str
    size: int
    descriptor: int

    def read(self, offset: int, length: int) -> bytes:
        data = os.pread(self.descriptor, length, offset)
        if len(data) < length:
            raise ExecubenchError(f"{self.name} shrank while it was read. Wait until it is written, and try again.")
        return data


@contextmanager
def open_file(path: Path) -> Iterator[ByteSource]:
    if path.exists() and not path.is_file():
        raise ExecubenchError(f"{path} is {'a folder' if path.is_dir() else 'a pipe or a device'}. Give a file.")
    with path.open("rb", buffering=0) as file:
        yield _LocalFile(path.name, os.fstat(file.fileno()).st_size, file.fileno())


class MalformedError(Exception):
    """The file contradicts its format or itself."""


class Buffer:
    """A stretch of a file, fetched a page at a time. Offsets count from the start of the file.

    It allows reads in proportion to its size, so that tables that point at each other can't make reading endless.
    """

    def __init__(self, source: ByteSource, start: int, end: int) -> None:
        self._source = source
        self._start = start
        self._end = end
        self._pages: dict[int, bytes] = {}
        self._vtables: dict[int, tuple[int, ...]] = {}
        self._reads_left = min(2000 + (end - start) // 2, MAX_READS)

    def root(self, start: int) -> "FlatTable":
        return FlatTable(self, self.follow(start))

    def follow(self, offset: int) -> int:
        relative: int = self.scalar("I", offset)
        return offset + relative

    def scalar(self, code: str, offset: int) -> Any:
        layout = SCALARS[code]
        self._reads_left -= 1
        if self._reads_left < 0 or not self._start <= offset <= self._end - layout.size:
            self.spend(0)
            raise MalformedError(f"offset {offset} lies outside its tables")
        number, within = divmod(offset - self._start, PAGE_BYTES)
        return layout.unpack_from(self._pages.get(number) or self._fetch(number), within)[0]

    def scalars(self, code: str, offset: int, count: int) -> tuple[Any, ...]:
        length = count * SCALARS[code].size
        self.require(offset, length)
        if count > MAX_ELEMENTS:
            raise MalformedError(f"a list has {count:,} entries, and the limit is {MAX_ELEMENTS:,}")
        self.spend(1 + length // 4)
        first, within = divmod(offset - self._start, PAGE_BYTES)
        numbers = range(first, first + (within + length + PAGE_BYTES - 1) // PAGE_BYTES)
        pages = [self._pages.get(number) or self._fetch(number) for number in numbers]
        data = pages[0] if len(pages) == 1 else b"".join(page[:PAGE_BYTES] for page in pages)
        return struct.unpack_from(f"<{count}{code}", data, within if length else 0)

    def vtable(self, table: int) -> tuple[int, ...]:
        """Return where each field lies in a table. Zero for an absent one."""
        offset = table - self.scalar("i", table)
        if offset not in self._vtables:
            slots = min(max(self.scalar("H", offset) // 2 - 2, 0), MAX_SLOTS)
            self._vtables[offset] = self.scalars("H", offset + 4, slots) + (0,) * (MAX_SLOTS - slots)
        return self._vtables[offset]

    def require(self, offset: int, length: int) -> None:
        if not self._start <= offset <= self._end - length:
            raise MalformedError(f"{length:,} bytes at offset {offset} lie outside its tables")

    def spend(self, reads: int) -> None:
        self._reads_left -= reads
        if self._reads_left < 0:
            raise MalformedError("its tables refer to each other without end")

    def _fetch(self, number: int) -> bytes:
        if len(self._pages) >= MAX_PAGES:
            del self._pages[next(iter(self._pages))]
        start = self._start + number * PAGE_BYTES
        # Pages overlap by the widest scalar, so that none is split between two.
        page = self._pages[number] = self._source.read(start, min(PAGE_BYTES + 8, self._end - start))
        return page


class FlatTable:
    """Fields are named by slot. An absent field reads as zero or as empty."""

    __slots__ = ("_fields", "_offset", "buffer")

    def __init__(self, buffer: Buffer, offset: int) -> None:
        self.buffer = buffer
        self._offset = offset
        self._fields = buffer.vtable(offset)

    def has(self, slot: int) -> bool:
        return bool(self._fields[slot])

    def scalar(self, slot: int, code: str) -> Any:
        field = self._fields[slot]
        return self.buffer.scalar(code, self._offset + field) if field else 0

    def table(self, slot: int) -> "FlatTable | None":
        field = self._fields[slot]
        return FlatTable(self.buffer, self.buffer.follow(self._offset + field)) if field else None

    def scalars(self, slot: int, code: str) -> tuple[Any, ...]:
        start, length = self.vector(slot)
        return self.buffer.scalars(code, start, length) if length else ()

    def string(self, slot: int) -> str:
        return b"".join(self.scalars(slot, "s")).decode(errors="replace")

    def length(self, slot: int) -> int:
        return self.vector(slot)[1]

    def tables(self, slot: int) -> Iterator["FlatTable"]:
        start, length = self.vector(slot)
        for index, relative in enumerate(self.buffer.scalars("I", start, length) if length else ()):
            yield FlatTable(self.buffer, start + 4 * index + relative)

    def vector(self, slot: int) -> tuple[int, int]:
        """Return where a vector's elements start, and how many there are."""
        if not (field := self._fields[slot]):
            return 0, 0
        start = self.buffer.follow(self._offset + field)
        length = self.buffer.scalar("I", start)
        self.buffer.require(start + 4, length)
        return start + 4, length


def pick(items: Sequence[Item], index: int, what: str) -> Item:
    """Return an entry that the file names by its index."""
    if not 0 <= index < len(items):
        raise MalformedError(f"it refers to {what} {index} and has {len(items)}")
    return items[index]
