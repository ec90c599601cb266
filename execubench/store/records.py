"""Records on disk, and the seals of their folders. Whatever can't be read is named by file and line.

A manifest lists every file of a folder with its size and hash. A folder that has one never changes.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from execubench.common.files import write_text
from execubench.common.hashing import sha256_file
from execubench.errors import EvidenceError
from execubench.schemas.base import Record, first_problem
from execubench.schemas.manifest import Manifest, ManifestEntry

R = TypeVar("R", bound=Record)

MANIFEST = "manifest.json"
# File managers drop these into any folder that is looked at.
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def write_record(path: Path, record: Record) -> None:
    write_text(path, record.model_dump_json(indent=2) + "\n")


def read_record(path: Path, kind: type[R]) -> R:
    return parse_record(kind, read_bytes(path), str(path))


def each_line(path: Path, kind: type[R]) -> Iterator[R]:
    """Read a file of JSON lines, one record at a time."""
    for number, line in enumerate(read_lines(path), 1):
        yield parse_record(kind, line, f"{path}:{number}")


def read_lines(path: Path) -> Iterator[bytes]:
    with _as_evidence(path), path.open("rb") as file:
        yield from (line.rstrip(b"\r\n") for line in file)


def read_bytes(path: Path) -> bytes:
    with _as_evidence(path):
        return path.read_bytes()


@contextmanager
def _as_evidence(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EvidenceError(f"{path}: can't be read ({error.strerror})") from error


def parse_record(kind: type[R], data: bytes | str, where: str) -> R:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        raise EvidenceError(": ".join(filter(None, [where, first_problem(error)]))) from None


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


def is_sealed(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def is_copy(folder: Path) -> bool:
    """Say whether a folder was sealed under another name."""
    try:
        return read_record(folder / MANIFEST, Manifest).id != folder.name
    except EvidenceError:
        return False


def seal(folder: Path) -> None:
    if not is_sealed(folder):
        files = [_entry(folder, name) for name in file_names_in(folder)]
        write_record(folder / MANIFEST, Manifest(id=folder.name, files=files))


def seal_problems(folder: Path) -> list[str]:
    """List every way in which a folder differs from its manifest."""
    if not is_sealed(folder):
        state = (
            "it was never sealed, so the job may be running or was killed" if folder.is_dir() else "so is its folder"
        )
        return [f"{folder / MANIFEST}: is missing; {state}"]
    try:
        manifest = read_record(folder / MANIFEST, Manifest)
    except EvidenceError as error:
        return [str(error)]
    listed = {entry.path: entry for entry in manifest.files}
    present = set(file_names_in(folder))
    return [
        *(f"{folder / name}: is missing" for name in sorted(listed.keys() - present)),
        *(f"{folder / name}: was added after sealing" for name in sorted(present - listed.keys())),
        *(
            f"{folder / name}: was changed after sealing (its size or sha256 differs from the manifest's)"
            for name in sorted(present & listed.keys())
            if _entry(folder, name) != listed[name]
        ),
    ]


def file_names_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in LITTER)
    return sorted({path.relative_to(folder).as_posix() for path in files} - {MANIFEST})


def _entry(folder: Path, name: str) -> ManifestEntry:
    return ManifestEntry(path=name, bytes=(folder / name).stat().st_size, sha256=sha256_file(folder / name))
