"""Requests to the Hugging Face Hub, through huggingface_hub, which also does the authentication.

This is slow to import, so ``files.py`` loads it only when the cache can't answer.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError, TransientError, UnavailableError, is_transient
from execubench.hub.files import HubFile, NotInRepoError

METADATA_TIMEOUT_S = 30
XET_STATUS = re.compile(r"HTTP status \w+ error \(([0-9]{3})")

RANGES_DEADLINE_S = 300
MAX_REDIRECTS = 5
RETRY_WAITS_S = (0.5, 2.0)
CONTENT_RANGE = re.compile(r"bytes (?P<first>\d+)-\d+/(?P<size>\d+)")


def repo_info(file: HubFile, unreachable: str | None = None) -> tuple[str, list[str]]:
    """Return the commit that a revision stands for, and the repository's files at that commit."""
    with _translated_errors(file, unreachable):
        info = HfApi().repo_info(
            file.repo, revision=file.revision, repo_type=file.repo_type, timeout=METADATA_TIMEOUT_S
        )
    return str(info.sha), [sibling.rfilename for sibling in getattr(info, "siblings", None) or []]


def download(file: HubFile, cache: Path, again: bool) -> Path:
    """Download a file into the cache. With ``again``, a copy that is there is replaced."""
    with _translated_errors(file), _translated_xet_errors(file):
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
def _translated_xet_errors(file: HubFile) -> Iterator[None]:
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
            if not offset and (response.status_code == 416 or _is_empty(response)):
                return b"", 0
            response.raise_for_status()
            sent = CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if response.status_code != 206 or not sent or int(sent["first"]) != offset:
                raise ExecubenchError(f"The server does not give {self.file} in parts. Download it, and inspect that.")
            return self._body(response, length), int(sent["size"])

    def _body(self, response: httpx2.Response, length: int) -> bytes:
        data = bytearray()
        for chunk in response.iter_raw():
            self._check_deadline()
            data += chunk
            if len(data) > length:
                break
        return bytes(data)

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise TransientError(f"Reading {self.file} took over {RANGES_DEADLINE_S} s. Try again, or download it.")


def _is_empty(response: httpx2.Response) -> bool:
    return response.status_code == 200 and response.headers.get("Content-Length") == "0"
