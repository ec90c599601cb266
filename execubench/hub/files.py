"""Files from the Hugging Face Hub, kept in the cache. Only a request to the Hub loads its client."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from execubench.common.hashing import remembered_sha256
from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError, UnavailableError

log = logging.getLogger(__name__)
COMMIT = re.compile(r"[0-9a-f]{40}")
HF_URL = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<path>.+))?")


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str
    path: str
    sha256: str | None = None
    repo_type: Literal["model", "dataset"] = "model"

    def __str__(self) -> str:
        kind = "datasets/" if self.repo_type == "dataset" else ""
        return f"hf://{kind}{self.repo}@{self.revision}/{self.path}".rstrip("/")

    def sibling(self, path: str, sha256: str | None = None) -> "HubFile":
        return replace(self, path=path, sha256=sha256)


class NotInRepoError(UnavailableError):
    """The Hub answered that there is no such repository, revision or file."""


def parse_hf_url(url: str) -> HubFile:
    """Read ``hf://owner/repo@revision/file``. The revision defaults to ``main``, and the file may be left out."""
    if not (match := HF_URL.fullmatch(url)):
        raise ExecubenchError(f"{url!r} is not a Hub address. Write it as hf://owner/repo@revision/file.")
    return HubFile(match["repo"], match["revision"] or "main", match["path"] or "")


def resolve_revision(file: HubFile) -> HubFile:
    """Return the same file at a commit, so that what is fetched beside it can't come from a later state of a branch."""
    if COMMIT.fullmatch(file.revision):
        return file
    from execubench.hub.client import repo_info

    commit, _ = repo_info(file, unreachable=f"so {file} can't be looked up. A cached file is found by its commit")
    return replace(file, revision=commit)


def list_files(repo: HubFile) -> list[str]:
    from execubench.hub.client import repo_info

    return repo_info(repo)[1]


def fetch(file: HubFile) -> Path:
    """Return the file's path in the cache. A copy that is there with the right hash costs no request.

    Raises:
        UnavailableError: The Hub refuses the file, or this machine has no way to the Hub.
        TransientError: The Hub was busy or the transfer broke.
    """
    path = _cached(file)
    if path and _is_intact(path, file.sha256):
        return path
    # A copy that has the Hub's own hash is not damaged. Then the pin is wrong.
    if not (path and _hub_hash(path) and _is_intact(path, None)):
        from execubench.hub.client import download

        if path:
            log.warning("The cached copy of %s is damaged; fetching it again", file.path)
        path = download(file, cache_dir("hub"), again=path is not None)
    if file.sha256 and (found := remembered_sha256(path)) != file.sha256:
        raise ExecubenchError(f"{file} has sha256 {found}, not the pinned {file.sha256}. Don't use it; check the pin.")
    return path


def cached_copy(file: HubFile) -> Path | None:
    """Return the file's path if the cache has it. Its hash is not checked."""
    with suppress(NotInRepoError):
        return _cached(file)
    return None


def git_blob_id(data: bytes) -> str:
    """Return the hash by which the Hub knows a file that is not in LFS."""
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


def _cached(file: HubFile) -> Path | None:
    """Look a file up in huggingface_hub's documented cache layout, as its own `try_to_load_from_cache` does.

    A path that could lead out of the cache is left for the client to refuse.
    """
    if not COMMIT.fullmatch(file.revision) or {"", ".."} & set(file.path.split("/")):
        return None
    repo = cache_dir("hub") / f"{file.repo_type}s--{file.repo.replace('/', '--')}"
    # The cache also remembers what a commit lacks, so that this is known offline.
    if os.path.isfile(repo / ".no_exist" / file.revision / file.path):  # noqa: PTH113
        raise NotInRepoError(f"The Hub has no {file} (HTTP 404).")
    path = repo / "snapshots" / file.revision / file.path
    return path if os.path.isfile(path) else None  # noqa: PTH113


def _is_intact(cached: Path, pinned: str | None) -> bool:
    if not (expected := pinned or _hub_hash(cached)):
        return True
    return expected == (git_blob_id(cached.read_bytes()) if COMMIT.fullmatch(expected) else remembered_sha256(cached))


def _hub_hash(cached: Path) -> str | None:
    """Return a cached file's hash on the Hub.

    The cache links each file to a blob that is named by the Hub's hash of it.
    """
    name = cached.readlink().name if cached.is_symlink() else ""
    return name if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", name) else None
