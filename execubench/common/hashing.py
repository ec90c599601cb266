"""sha256 of files, text and values."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# Hashing a smaller file takes no longer than looking its hash up.
MIN_REMEMBERED_BYTES = 2**20
# A write in the same tick of a file system's clock leaves a file's times as they were.
SETTLED_NS = 5 * 10**9
# On these the kernel sets a file's change time at every write, and no program can set it back.
LOCAL_FILE_SYSTEMS = {"apfs", "btrfs", "ext4", "f2fs", "overlay", "xfs", "zfs"}


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_sha256(path: Path) -> str:
    """Hash a large file once, and keep the hash in the cache for as long as the file's stamp stays the same.

    This is for planning. A job reads its files again when it stages them, and so does every check of evidence.
    """
    from execubench.common.locations import cache_dir  # Other environments import this module, and lack its libraries.

    status = path.stat()
    if status.st_size < MIN_REMEMBERED_BYTES:
        return sha256_file(path)
    stamp = file_stamp(status)
    note = cache_dir("hashes") / sha256_text(f"{path.resolve()} {stamp}")
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{64}", kept := note.read_bytes()):
            return kept.decode()
    may_keep = _next_write_changes_stamp(path, status)
    sha256 = sha256_file(path)
    if may_keep and file_stamp(path.stat()) == stamp:
        note.write_text(sha256)
    return sha256


def file_stamp(status: os.stat_result) -> str:
    """Return a text that changes with any write to a file, and when another file takes its place."""
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _next_write_changes_stamp(path: Path, status: os.stat_result) -> bool:
    import psutil

    file_systems = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    real = path.resolve()
    file_system = next(filter(None, map(file_systems.get, (real, *real.parents))), None)
    # A time in whole seconds comes from a container's image, and two images can have the same.
    is_own_time = file_system in LOCAL_FILE_SYSTEMS and status.st_ctime_ns % 10**9 != 0
    if is_own_time and time.time_ns() - status.st_ctime_ns > SETTLED_NS:
        with suppress(OSError), path.open("rb") as file:
            os.fsync(file.fileno())  # A write through a memory map sets the times only if its page has been flushed.
            return True
    return False


def sha256_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def sha256_json(value: object) -> str:
    """Hash a JSON value, whatever the order of its keys."""
    return sha256_text(json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False))


def sha256_files(paths: Iterable[Path]) -> str:
    """Hash the contents of several files, wherever they lie and in whatever order they come."""
    return sha256_json(sorted(sha256_file(path) for path in paths))
