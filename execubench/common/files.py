"""Reading files as people save them, and writing files so that none is ever seen half done."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from execubench.errors import ExecubenchError

log = logging.getLogger(__name__)

MIB = 2**20
# Unicode's, and the code pages in which Windows programs save text.
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
ENCODINGS = (*UNICODE, "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "gb18030")


def read_user_bytes(path: Path, limit_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise ExecubenchError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit_bytes:
        raise ExecubenchError(f"{path} is over the limit of {limit_bytes / MIB:g} MiB. Is it the right file?")
    return data


def read_user_text(path: Path, limit_bytes: int) -> str:
    """Read a text file in any of ``ENCODINGS``, and give every line end as LF."""
    data = read_user_bytes(path, limit_bytes)
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ExecubenchError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    if encoding.lower() not in UNICODE:
        log.warning("%s is not UTF-8, and is read as %s. If that is wrong, save it as UTF-8.", path.name, encoding)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes) -> str:
    import chardet  # Slow to import.

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, no_match_encoding="utf-8")
    return found["encoding"] or "utf-8"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to; it takes the place of ``path`` only if the block ends well."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode())


@contextmanager
def exclusive(lock_file: Path, activity: str, timeout_s: float) -> Iterator[None]:
    """Keep other processes from ``activity``. The system frees the lock if its holder is killed."""
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another execubench process that is %s", activity)
        try:
            lock.acquire(timeout=timeout_s)
        except Timeout:
            raise ExecubenchError(
                f"Another execubench process is still {activity} after {timeout_s:.0f} s. Stop it, or try later."
            ) from None
    try:
        yield
    finally:
        lock.release()
