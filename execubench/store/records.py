"""Records on disk. Whatever can't be read is named by file and line."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from execubench.common.files import write_text
from execubench.errors import EvidenceError
from execubench.schemas.base import Record

R = TypeVar("R", bound=Record)


def write_record(path: Path, record: Record) -> None:
    write_text(path, record.model_dump_json(indent=2) + "\n")


def read_record(path: Path, kind: type[R]) -> R:
    return parse_record(kind, read_bytes(path), str(path))


def read_lines(path: Path, kind: type[R]) -> list[R]:
    """Read a file of JSON lines. The record at index i stands on line i + 1."""
    return [
        parse_record(kind, line, f"{path}:{number}") for number, line in enumerate(read_bytes(path).splitlines(), 1)
    ]


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise EvidenceError(f"{path}: can't be read ({error.strerror})") from error


def parse_record(kind: type[R], data: bytes | str, where: str) -> R:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        problem = first["msg"].removeprefix("Value error, ")
        raise EvidenceError(": ".join(filter(None, [where, field, problem]))) from None


class Journal:
    """Appends records one by one, so that a job that dies keeps every finished one. Absent values are left out."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._length = 0
        self._lock = threading.Lock()

    def append(self, record: Record) -> None:
        line = memoryview(record.model_dump_json(exclude_none=True).encode() + b"\n")
        with self._lock:
            written = 0
            try:
                while written < len(line):
                    written += os.write(self._descriptor, line[written:])
                self._length += written
            except BaseException:
                os.ftruncate(self._descriptor, self._length)  # Half a line would make the whole file unreadable.
                raise


@contextmanager
def journal(path: Path) -> Iterator[Journal]:
    with path.open("ab", buffering=0) as file:
        try:
            yield Journal(file.fileno())
        finally:
            os.fsync(file.fileno())
