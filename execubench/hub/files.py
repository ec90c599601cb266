"""Files from the Hugging Face Hub, kept in the cache. Authentication is left to huggingface_hub."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled

from execubench.common.hashing import sha256_file
from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError, TransientError, UnavailableError, is_transient

log = logging.getLogger(__name__)

METADATA_TIMEOUT_S = 30
XET_STATUS = re.compile(r"HTTP status \w+ error \(([0-9]{3})")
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
        return HubFile(self.repo, self.revision, path, sha256, self.repo_type)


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
    with _in_words(file, unreachable=f"so {file} can't be looked up. A cached file is found by its commit"):
        info = HfApi().repo_info(
            file.repo, revision=file.revision, repo_type=file.repo_type, timeout=METADATA_TIMEOUT_S
        )
    return HubFile(file.repo, str(info.sha), file.path, file.sha256, file.repo_type)


def list_files(repo: HubFile) -> list[str]:
    with _in_words(repo):
        info = HfApi().repo_info(
            repo.repo, revision=repo.revision, repo_type=repo.repo_type, timeout=METADATA_TIMEOUT_S
        )
    return [sibling.rfilename for sibling in getattr(info, "siblings", None) or []]


def fetch(file: HubFile) -> Path:
    """Return the file's path in the cache. A copy that is there with the right hash costs no request.

    Raises:
        UnavailableError: The Hub refuses the file, or this machine has no way to the Hub.
        TransientError: The Hub was busy or the transfer broke.
    """
    cached = _cached(file)
    if cached and _is_sound(cached, file.sha256):
        return cached
    if cached and file.sha256 and _hub_hash(cached) and _is_sound(cached, None):
        raise _wrong_pin(file, sha256_file(cached))
    if cached:
        log.warning("The cached copy of %s is damaged; fetching it again", file.path)
    with _in_words(file), _xet_errors_in_words(file):
        _require_a_connection(file)
        path = Path(
            hf_hub_download(
                file.repo,
                file.path,
                revision=file.revision,
                repo_type=file.repo_type,
                cache_dir=cache_dir("hub"),
                force_download=cached is not None,
                etag_timeout=METADATA_TIMEOUT_S,
            )
        )
    if file.sha256 and (found := sha256_file(path)) != file.sha256:
        raise _wrong_pin(file, found)
    return path


def cached_copy(file: HubFile) -> Path | None:
    """Return the file's path if the cache has it. Its hash is not checked."""
    with suppress(NotInRepoError):
        return _cached(file)
    return None


def _require_a_connection(file: HubFile) -> None:
    """Fail at once if the Hub is out of reach.

    With no network, a download would retry for some twenty seconds. Every other outcome is left to it.
    """
    url = hf_hub_url(file.repo, file.path, revision=file.revision, repo_type=file.repo_type)
    try:
        get_hf_file_metadata(url, timeout=METADATA_TIMEOUT_S)
    except httpx2.ConnectError:
        raise
    except (HfHubHTTPError, httpx2.HTTPError):
        return


def require_hub() -> None:
    """Raise unless the Hub answers.

    Any answer will do: whether a repository is open to this user shows when it is asked for.
    """
    try:
        get_session().head(constants.ENDPOINT, timeout=METADATA_TIMEOUT_S / 3)
    except (httpx2.HTTPError, OfflineModeIsEnabled):
        raise UnavailableError(
            "The Hub can't be reached from here, so only local and cached files can be used."
        ) from None


def git_blob_id(data: bytes) -> str:
    """Return the hash by which the Hub knows a file that is not in LFS."""
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


def _wrong_pin(file: HubFile, found: str) -> ExecubenchError:
    return ExecubenchError(f"{file} has sha256 {found}, not the pinned {file.sha256}. Don't use it; check the pin.")


def _is_sound(cached: Path, pinned: str | None) -> bool:
    if not (expected := pinned or _hub_hash(cached)):
        return True
    return expected == (git_blob_id(cached.read_bytes()) if COMMIT.fullmatch(expected) else sha256_file(cached))


def _hub_hash(cached: Path) -> str | None:
    """Return a cached file's hash on the Hub.

    The cache links each file to a blob that is named by the Hub's hash of it.
    """
    name = cached.readlink().name if cached.is_symlink() else ""
    return name if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", name) else None


def _cached(file: HubFile) -> Path | None:
    if not COMMIT.fullmatch(file.revision):
        return None
    with _in_words(file):
        found = try_to_load_from_cache(file.repo, file.path, cache_dir("hub"), file.revision, file.repo_type)
    if isinstance(found, str):
        return Path(found)
    if found is not None:  # The cache also remembers what a commit lacks, so that this is known offline.
        raise NotInRepoError(f"The Hub has no {file} (HTTP 404).")
    return None


@contextmanager
def _in_words(file: HubFile, unreachable: str | None = None) -> Iterator[None]:
    """Turn the Hub client's errors into ours.

    The client's own messages may quote a signed URL, so none is passed on.
    """
    try:
        yield
    except HFValidationError:
        raise ExecubenchError(f"{file.repo!r} is not a repository name. Write it as owner/repo.") from None
    except (HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled, httpx2.HTTPError, ValueError) as error:
        raise translate(error, str(file), unreachable or f"and {file} is not in the cache") from None


@contextmanager
def _xet_errors_in_words(file: HubFile) -> Iterator[None]:
    """Turn the errors of hf_xet, which downloads most large files, into ours. They are untyped, and quote URLs."""
    try:
        yield
    except (RuntimeError, ConnectionError) as error:
        if isinstance(error, OfflineModeIsEnabled):
            raise
        status = XET_STATUS.search(str(error))
        if status and not is_transient(int(status[1])):
            raise UnavailableError(f"The Hub's storage refuses {file} (HTTP {status[1]}).") from None
        if "No space left" in str(error):
            raise ExecubenchError(f"The disk is too full for {file}. Free some space in {cache_dir()}.") from None
        raise TransientError(f"The transfer of {file} from the Hub's storage broke. Try again.") from None


def translate(error: BaseException, what: str, unreachable: str) -> ExecubenchError:
    """Return our error for one of the client's.

    ``unreachable`` ends the sentence that says there is no way to the Hub.
    """
    while isinstance(error, LocalEntryNotFoundError | ValueError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, HfHubHTTPError | httpx2.HTTPStatusError):
        status = error.response.status_code
        if is_transient(status):
            return TransientError(f"The Hub is busy (HTTP {status}) and did not give {what}. Try again later.")
        if status == 404:
            return NotInRepoError(f"The Hub has no {what} (HTTP 404).")
        return UnavailableError(f"The Hub refuses {what} (HTTP {status}).")
    if isinstance(error, httpx2.TransportError) and not isinstance(error, httpx2.ConnectError | httpx2.ProxyError):
        return TransientError(f"The transfer of {what} broke ({type(error).__name__}). Try again.")
    return UnavailableError(f"The Hub can't be reached from here, {unreachable}.")
