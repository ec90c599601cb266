"""A remembered hash is never that of other bytes."""

import mmap
import os
import time
from types import SimpleNamespace

import psutil
import pytest

from execubench.common import hashing
from execubench.common.hashing import remembered_sha256, sha256_file

TICK_S = 0.02


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The files that were read, with a settling time of one tick of the kernel's clock."""
    found = []
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "SETTLED_NS", TICK_S * 10**9)
    monkeypatch.setattr(hashing, "sha256_file", lambda path: found.append(path) or sha256_file(path))
    return found


@pytest.fixture
def model(tmp_path, reads):
    path = tmp_path / "model.pte"
    path.write_bytes(bytes(hashing.MIN_REMEMBERED_BYTES))
    time.sleep(2 * TICK_S)
    mounts = [each for each in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(each.mountpoint)]
    if max(mounts, key=lambda each: len(each.mountpoint)).fstype not in hashing.LOCAL_FILE_SYSTEMS:
        pytest.skip("no hash is remembered on the temporary folder's file system")
    return path


def test_an_unchanged_file_is_read_once(model, reads):
    assert remembered_sha256(model) == remembered_sha256(model) == sha256_file(model)
    assert reads == [model]


@pytest.mark.parametrize("in_place", [True, False])
def test_other_bytes_of_the_same_size_and_date_get_their_own_hash(model, in_place):
    before = remembered_sha256(model)
    old = model.stat()
    written = model if in_place else model.with_name("other.pte")
    written.write_bytes(b"x" * old.st_size)
    os.utime(written, ns=(old.st_atime_ns, old.st_mtime_ns))
    written.replace(model)
    assert remembered_sha256(model) == sha256_file(model) != before


def test_a_second_write_through_a_memory_map_is_seen(model):
    with model.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 1
        time.sleep(2 * TICK_S)
        before = remembered_sha256(model)
        mapped[0] = 2
        assert remembered_sha256(model) == sha256_file(model) != before


@pytest.mark.parametrize("doubt", ["just written", "on a network"])
def test_a_file_whose_stamp_proves_nothing_is_read_each_time(model, reads, monkeypatch, doubt):
    if doubt == "just written":
        monkeypatch.setattr(hashing, "SETTLED_NS", 3600 * 10**9)
    else:
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint="/", fstype="nfs4")])
    assert remembered_sha256(model) == remembered_sha256(model)
    assert reads == [model, model]


def test_a_damaged_note_is_not_believed(model, tmp_path):
    remembered_sha256(model)
    (note,) = (tmp_path / "cache/hashes").iterdir()
    note.write_text(note.read_text()[:40])
    assert remembered_sha256(model) == sha256_file(model)
