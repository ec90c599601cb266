"""A file that is read in pieces, so that memory and traffic don't grow with its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from execubench.errors import ExecubenchError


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
