"""Reading files as people save them, and writing files so that none is ever seen half done."""

import codecs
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


def read_user_text(path: Path, limit_bytes: int) -> str:
    """Read UTF-8 or UTF-16, with or without a byte order mark, and give every line end as LF."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise ExecubenchError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit_bytes:
        raise ExecubenchError(f"{path} is over the limit of {limit_bytes / MIB:g} MiB. Is it the right file?")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ExecubenchError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
