"""Requests to the Hugging Face Hub, through huggingface_hub, which also does the authentication.

This is slow to import, so ``files.py`` loads it only when the cache can't answer. Listings use only the client's
session: some of its own listing calls have no timeout, some never retry, and the rest sleep for as long as the server
says.
"""

import hashlib
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import quote, urlsplit

import httpx2
from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from execubench.common.files import MIB
from execubench.common.locations import cache_dir
from execubench.errors import EvidenceError, ExecubenchError, TransientError, UnavailableError, is_transient
from execubench.hub.files import HubFile, NotInRepoError, git_blob_id
from execubench.schemas.base import Count, Sha256
from execubench.schemas.inventory import Commit, Repo

log = logging.getLogger(__name__)

METADATA_TIMEOUT_S = 30
XET_STATUS = re.compile(r"HTTP status \w+ error \(([0-9]{3})")

RANGES_DEADLINE_S = 300
MAX_REDIRECTS = 5
RETRY_WAITS_S = (0.5, 2.0)
CONTENT_RANGE = re.compile(r"bytes (?P<first>\d+)-\d+/(?P<size>\d+)")

T = TypeVar("T")

RETRY_DELAYS_S = (1.0, 2.0, 4.0)
LONGEST_WAIT_S = 330  # The Hub counts requests in windows of five minutes.
MAX_PAGES = 1000


def repo_info(file: HubFile, unreachable: str | None = None) -> tuple[str, list[str]]:
    """Return the commit that a revision stands for, and the repository's files at that commit."""
    with _translated_errors(file, unreachable):
        info = HfApi().repo_info(
            file.repo, revision=file.revision, repo_type=file.repo_type, timeout=METADATA_TIMEOUT_S
        )
    return str(info.sha), [sibling.rfilename for sibling in getattr(info, "siblings", None) or []]


def download(file: HubFile, cache: Path, again: bool) -> Path:
    """Download a file into the cache. With ``again``, a copy that is there is replaced."""
    with _translated_errors(file), translated_xet_errors(str(file)):
        _require_a_connection(file)
        path = hf_hub_download(
            file.repo,
            file.path,
            revision=file.revision,
            repo_type=file.repo_type,
            cache_dir=cache,
            force_download=again,
            etag_timeout=METADATA_TIMEOUT_S,
        )
    return Path(path)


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


@contextmanager
def _translated_errors(file: HubFile, unreachable: str | None = None) -> Iterator[None]:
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
def translated_xet_errors(what: str) -> Iterator[None]:
    """Turn the errors of hf_xet, which moves most large files, into ours. They are untyped, and quote URLs."""
    try:
        yield
    except (RuntimeError, ConnectionError) as error:
        if isinstance(error, OfflineModeIsEnabled):
            raise
        status = XET_STATUS.search(str(error))
        if status and not is_transient(int(status[1])):
            raise UnavailableError(f"The Hub's storage refuses {what} (HTTP {status[1]}).") from None
        if "No space left" in str(error):
            raise ExecubenchError(f"The disk is too full for {what}. Free some space in {cache_dir()}.") from None
        raise TransientError(f"The transfer of {what} broke at the Hub's storage. Try again.") from None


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


class RemoteFile:
    """A file that is read through range requests. It should name a commit, so that all pieces are of one version."""

    def __init__(self, file: HubFile) -> None:
        self.file = file
        self.name = file.path.rpartition("/")[2]
        self._deadline = time.monotonic() + RANGES_DEADLINE_S
        with _translated_errors(file):
            self._url = hf_hub_url(file.repo, file.path, revision=file.revision)
        self._headers = httpx2.Headers({**build_hf_headers(), "Accept-Encoding": "identity"})
        self._is_resolved = False
        _, self.size = self._get(0, 1)

    def read(self, offset: int, length: int) -> bytes:
        if not length:
            return b""
        data, size = self._get(offset, length)
        if size != self.size or len(data) != length:
            raise TransientError(f"The Hub sent other bytes of {self.file} than were asked for. Try again.")
        return data

    def _get(self, offset: int, length: int) -> tuple[bytes, int]:
        for wait_s in RETRY_WAITS_S:
            try:
                return self._request(offset, length)
            except TransientError:
                self._check_deadline()
                time.sleep(wait_s)
        return self._request(offset, length)

    def _resolve(self) -> None:
        """Follow the Hub's redirects to the address of the bytes.

        The Hub signs that address for the range that was asked of it, so this asks for none.
        """
        hub = httpx2.URL(self._url).netloc
        with _translated_errors(self.file, f"so {self.file} can't be read"):
            for _ in range(MAX_REDIRECTS):
                response = get_session().head(
                    self._url, headers=self._headers, timeout=METADATA_TIMEOUT_S, follow_redirects=False
                )
                if response.next_request is None:
                    response.raise_for_status()
                    break
                # The client drops the token from a request to another host.
                self._url = str(response.next_request.url)
                self._headers = response.next_request.headers.copy()
                if response.next_request.url.netloc != hub:
                    break
        self._is_resolved = True

    def _request(self, offset: int, length: int) -> tuple[bytes, int]:
        """Fetch a range. Return the bytes, and the size of the whole file."""
        if not self._is_resolved:
            self._resolve()
        self._headers["Range"] = f"bytes={offset}-{offset + length - 1}"
        with (
            _translated_errors(self.file, f"so {self.file} can't be read"),
            get_session().stream("GET", self._url, headers=self._headers, timeout=METADATA_TIMEOUT_S) as response,
        ):
            is_empty = response.status_code == 200 and response.headers.get("Content-Length") == "0"
            if not offset and (response.status_code == 416 or is_empty):
                return b"", 0
            response.raise_for_status()
            sent = CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if response.status_code != 206 or not sent or int(sent["first"]) != offset:
                raise ExecubenchError(f"The server does not give {self.file} in parts. Download it, and inspect that.")
            data = bytearray()
            for chunk in response.iter_raw():
                self._check_deadline()
                data += chunk
                if len(data) > length:
                    break
            return bytes(data), int(sent["size"])

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise TransientError(f"Reading {self.file} took over {RANGES_DEADLINE_S} s. Try again, or download it.")


class RateLimitedError(UnavailableError):
    """The Hub asks for a longer wait than ``LONGEST_WAIT_S``."""


class Lfs(BaseModel):
    sha256: Sha256


class Blob(BaseModel):
    rfilename: str
    size: Count
    blob_id: Annotated[str | None, Field(alias="blobId")] = None
    lfs: Lfs | None = None


class _Listed(BaseModel):
    id: Repo
    sha: Commit | None = None


class _Info(BaseModel):
    id: Repo
    sha: Commit
    siblings: list[Blob] = []


@dataclass(frozen=True)
class Snapshot:
    """A repository's files at one commit."""

    repo: str
    revision: str
    blobs: dict[str, Blob]
    _hashes: dict[str, str] = field(default_factory=dict)

    def read(self, path: str, limit_bytes: int) -> bytes:
        blob = self.blobs[path]
        file = HubFile(self.repo, self.revision, path)
        if blob.size > limit_bytes:
            raise EvidenceError(f"{path} is over the limit of {limit_bytes / MIB:g} MiB")
        data = _ask("GET", hf_hub_url(self.repo, path, revision=self.revision), str(file)).content
        is_intact = blob.lfs.sha256 == _sha256(data) if blob.lfs else blob.blob_id in (None, git_blob_id(data))
        if len(data) != blob.size or not is_intact:
            raise TransientError(f"{file} did not arrive as the Hub lists it. Try again.")
        return data

    def sha256(self, path: str, limit_bytes: int) -> str:
        """Return a file's sha256. The Hub knows the sha256 of LFS files alone. Any other is downloaded, once."""
        if path not in self._hashes:
            self._hashes[path] = lfs.sha256 if (lfs := self.blobs[path].lfs) else _sha256(self.read(path, limit_bytes))
        return self._hashes[path]

    def require_access(self, path: str) -> None:
        """Raise unless a file may be fetched. A gated repository lists its files to people who may not fetch them."""
        _ask("HEAD", hf_hub_url(self.repo, path, revision=self.revision), str(HubFile(self.repo, self.revision, path)))


def list_repos(organisation: str) -> dict[str, str | None]:
    """List each model repository with its newest commit, where the listing gives one."""
    # In order of creation, since the default order can change between two pages.
    query = f"author={quote(organisation)}&sort=createdAt&expand=sha"
    what = f"the repositories of {organisation}"
    found = dict[str, str | None]()
    asked = set[str]()
    while query not in asked and len(asked) < MAX_PAGES:
        asked.add(query)
        try:
            response = _ask("GET", f"{constants.ENDPOINT}/api/models?{query}", what)
        except UnavailableError as error:
            if found:
                raise EvidenceError(f"The listing broke off at page {len(asked)}. {error}") from None
            raise
        found |= {repo.id: repo.sha for repo in _parse(list[_Listed], response, what)}
        if not (following := response.links.get("next", {}).get("url")):
            return found
        query = urlsplit(following).query  # Only the query, so that the token goes to no other host.
    raise EvidenceError(f"The Hub's listing of {what} does not end.")


def snapshot(repo: str, revision: str = "main") -> Snapshot:
    """List a repository's files at one commit. A repository that was renamed answers under its new name."""
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}?blobs=true"
    what = str(HubFile(repo, revision, ""))
    info = _parse(_Info, _ask("GET", url, what), what)
    return Snapshot(info.id, info.sha, {blob.rfilename: blob for blob in info.siblings})


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _parse(kind: type[T], response: httpx2.Response, what: str) -> T:
    try:
        return TypeAdapter(kind).validate_json(response.content)
    except ValidationError:
        raise EvidenceError(f"The answer about {what} is not a Hub's. Check HF_ENDPOINT and any proxy.") from None


def _ask(method: str, url: str, what: str) -> httpx2.Response:
    delays = iter(RETRY_DELAYS_S)
    while True:
        try:
            response = get_session().request(
                method, url, headers=build_hf_headers(), timeout=METADATA_TIMEOUT_S, follow_redirects=method == "GET"
            )
            return response.raise_for_status() if response.is_error else response
        except (httpx2.HTTPError, OfflineModeIsEnabled) as cause:
            error = translate(cause, what, f"to ask for {what}")
            asked = _asked_wait_s(cause)
        if not isinstance(error, TransientError) or (delay := next(delays, None)) is None:
            raise error
        if asked > LONGEST_WAIT_S:
            raise RateLimitedError(f"The Hub asks for a wait of {asked:.0f} s. Try again then, or run `hf auth login`.")
        log.info("No answer about %s yet; asking again in %.0f s", what, max(delay, asked))
        time.sleep(max(delay, asked))


def _asked_wait_s(error: Exception) -> float:
    if not isinstance(error, httpx2.HTTPStatusError):
        return 0
    limit = parse_ratelimit_headers(error.response.headers)
    after = error.response.headers.get("Retry-After", "")
    # The window's end is given in whole seconds, rounded down.
    reset = limit.reset_in_seconds + 1 if limit and limit.remaining == 0 else 0
    with suppress(ValueError, TypeError):
        seconds = int(after) if after.isdigit() else (parsedate_to_datetime(after) - datetime.now(UTC)).total_seconds()
        return max(reset, seconds)
    return reset
