"""Reads FlatBuffers tables from a file that can't be trusted: every offset and length is checked."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from mmap import mmap
from typing import Any


class MalformedError(Exception):
    """An offset or a length points outside the buffer."""


class Buffer:
    """Allows reads in proportion to its size, so that tables that point at each other can't make reading endless."""

    def __init__(self, data: bytes | mmap, size: int) -> None:
        self._data = data
        self._size = size
        self._reads_left = 1000 + 4 * size

    def unpack(self, code: str, offset: int, count: int = 1) -> tuple[Any, ...]:
        self._reads_left -= 1 + count // 8
        if self._reads_left < 0:
            raise MalformedError("its tables refer to each other without end")
        if offset < 0 or offset + count * struct.calcsize(code) > self._size:
            raise MalformedError(f"offset {offset} lies outside the program")
        return struct.unpack_from(f"<{count}{code}", self._data, offset)

    def follow(self, offset: int) -> int:
        return offset + int(self.unpack("I", offset)[0])

    def root(self) -> "Table":
        return Table(self, self.follow(0))


@dataclass(frozen=True)
class Table:
    """Fields are named by slot. An absent field reads as zero or as empty."""

    buffer: Buffer
    offset: int

    def scalar(self, slot: int, code: str) -> Any:
        field = self._field(slot)
        return self.buffer.unpack(code, field)[0] if field else 0

    def table(self, slot: int) -> "Table | None":
        field = self._field(slot)
        return Table(self.buffer, self.buffer.follow(field)) if field else None

    def scalars(self, slot: int, code: str) -> tuple[Any, ...]:
        start, length = self._vector(slot)
        return self.buffer.unpack(code, start, length)

    def string(self, slot: int) -> str:
        return bytes(self.scalars(slot, "s")[0]).decode(errors="replace")

    def length(self, slot: int) -> int:
        return self._vector(slot)[1]

    def tables(self, slot: int) -> Iterator["Table"]:
        return (self.element(slot, index) for index in range(self.length(slot)))

    def element(self, slot: int, index: int) -> "Table":
        start, length = self._vector(slot)
        if not 0 <= index < length:
            raise MalformedError(f"index {index} lies outside a list of {length}")
        return Table(self.buffer, self.buffer.follow(start + 4 * index))

    def _field(self, slot: int) -> int:
        vtable = self.offset - self.buffer.unpack("i", self.offset)[0]
        if 4 + 2 * slot >= self.buffer.unpack("H", vtable)[0]:
            return 0
        relative: int = self.buffer.unpack("H", vtable + 4 + 2 * slot)[0]
        return relative and self.offset + relative

    def _vector(self, slot: int) -> tuple[int, int]:
        if not (field := self._field(slot)):
            return 0, 0
        start = self.buffer.follow(field)
        return start + 4, self.buffer.unpack("I", start)[0]
