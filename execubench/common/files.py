"""Reading files as people save them, and writing files so that none is ever seen half done."""

import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from execubench.errors import ExecubenchError

log = logging.getLogger(__name__)

MIB = 2**20
LINE_END = re.compile(r"\r\n?|\n")


def read_user_bytes(path: Path, limit_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise ExecubenchError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit_bytes:
        raise ExecubenchError(f"{path} is over the limit of {limit_bytes / MIB:g} MiB. Is it the right file?")
    return data


def read_user_text(path: Path, limit_bytes: int, errors: str = "strict") -> str:
    """Read text in UTF-8, or in what its byte-order mark says, and give every line end as LF."""
    data = read_user_bytes(path, limit_bytes)
    try:
        text = data.decode(encoding_of(data), errors)
    except UnicodeDecodeError as error:
        raise _not_text(path, error.object[: error.start].decode(error.encoding), "this is not UTF-8 text") from error
    # UTF-16 without a mark can be valid UTF-8.
    if "\0" in text:
        raise _not_text(path, text.partition("\0")[0], "this line has NUL bytes, so it is not UTF-8 text")
    # Ctrl-Z is how old Windows tools end a file.
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def encoding_of(data: bytes) -> str:
    """Return the encoding that a byte-order mark names, or else UTF-8."""
    found = json.detect_encoding(data)
    # It names a byte order only where it has no mark, and guesses.
    return "utf-8" if found.endswith(("-le", "-be")) else found


def _not_text(path: Path, before: str, problem: str) -> ExecubenchError:
    in_excel = ' (in Excel, as "CSV UTF-8")' if path.suffix.lower() in (".csv", ".tsv") else ""
    return ExecubenchError(f"{path}:{len(LINE_END.split(before))}: {problem}. Save the file as UTF-8{in_excel}.")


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


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft of a folder, with room beside it for temporary files. Only for the holder of its lock.

    The folder appears whole or not at all. The next attempt clears what a killed one left.
    """
    scratch = folder.with_name(f".{folder.name}.part")
    shutil.rmtree(scratch, ignore_errors=True)
    draft = scratch / "draft"
    try:
        draft.mkdir(parents=True)
        yield draft
        if folder.exists():
            folder.rename(scratch / "damaged")
        draft.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def made_once(folder: Path, fill: Callable[[Path], None], activity: str, timeout_s: float) -> Path:
    """Return a folder of the cache, which one process fills if it is missing. It appears whole or not at all."""
    with exclusive(Path(f"{folder}.lock"), activity, timeout_s):
        if not folder.exists():
            with replacing_folder(folder) as draft:
                fill(draft)
    return folder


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
