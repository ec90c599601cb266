"""Locks that hold for all execubench processes of this machine, whatever their user, cache or store."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Not the temporary folder of the user's variables, which differs between users and services.
FOLDER = "/tmp/execubench-locks"


@contextmanager
def lock_file(name: str) -> Iterator[int]:
    """Open a lock's file. Whatever lock is taken on it ends with the block."""
    path = _path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o444)
    try:
        with suppress(PermissionError):  # Other users take turns too.
            os.fchmod(descriptor, 0o444)
            if not path.parent.is_symlink() and str(path.parent) == FOLDER:
                path.parent.chmod(0o777)
        yield descriptor
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def in_use(name: str) -> Iterator[None]:
    """Show for the block that a live process has something in hand."""
    with lock_file(name) as descriptor:
        try_lock(descriptor, fcntl.LOCK_SH)
        try:
            yield
        finally:
            _path(name).unlink(missing_ok=True)


def is_in_use(name: str) -> bool:
    with lock_file(name) as descriptor:
        if is_free := try_lock(descriptor, fcntl.LOCK_EX):
            _path(name).unlink(missing_ok=True)
    return not is_free


def _path(name: str) -> Path:
    return Path(os.environ.get("EXECUBENCH_LOCK_DIR") or FOLDER, f"{name}.lock")
