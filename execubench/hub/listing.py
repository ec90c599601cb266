"""What an organisation and its repositories contain, asked through huggingface_hub's session and credentials.

The client's own listing calls are not used: some have no timeout, some never retry, and the rest sleep for as long as
the server says.
"""

import hashlib
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated, TypeVar
from urllib.parse import quote, urlsplit

import httpx2
from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from execubench.common.files import MIB
from execubench.errors import EvidenceError, TransientError, UnavailableError
from execubench.hub.client import METADATA_TIMEOUT_S, translate
from execubench.hub.files import HubFile, git_blob_id
from execubench.schemas.base import Count, Sha256
from execubench.schemas.inventory import Commit, Repo

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_DELAYS_S = (1.0, 2.0, 4.0)
LONGEST_WAIT_S = 330  # The Hub counts requests in windows of five minutes.
MAX_PAGES = 1000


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

    def file(self, path: str) -> HubFile:
        return HubFile(self.repo, self.revision, path)

    def read(self, path: str, limit_bytes: int) -> bytes:
        blob = self.blobs[path]
        file = self.file(path)
        if blob.size > limit_bytes:
            raise EvidenceError(f"{path} is over the limit of {limit_bytes / MIB:g} MiB")
        data = _ask("GET", hf_hub_url(self.repo, path, revision=self.revision), str(file)).content
        is_intact = blob.lfs.sha256 == _sha256(data) if blob.lfs else blob.blob_id in (None, git_blob_id(data))
        if len(data) != blob.size or not is_intact:
            raise TransientError(f"{file} did not arrive as the Hub lists it. Try again.")
        return data

    def sha256(self, path: str, limit_bytes: int) -> str:
        """Return a file's sha256. The Hub knows the sha256 of LFS files alone. Any other is downloaded."""
        return lfs.sha256 if (lfs := self.blobs[path].lfs) else _sha256(self.read(path, limit_bytes))

    def require_access(self, path: str) -> None:
        """Raise unless a file may be fetched. A gated repository lists its files to people who may not fetch them."""
        _ask("HEAD", hf_hub_url(self.repo, path, revision=self.revision), str(self.file(path)))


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
            return _ask_once(method, url)
        except (httpx2.HTTPError, OfflineModeIsEnabled) as cause:
            error = translate(cause, what, f"to ask for {what}")
            asked = _asked_wait_s(cause)
        if not isinstance(error, TransientError) or (delay := next(delays, None)) is None:
            raise error
        if asked > LONGEST_WAIT_S:
            raise RateLimitedError(f"The Hub asks for a wait of {asked:.0f} s. Try again then, or run `hf auth login`.")
        log.info("No answer about %s yet; asking again in %.0f s", what, max(delay, asked))
        time.sleep(max(delay, asked))


def _ask_once(method: str, url: str) -> httpx2.Response:
    response = get_session().request(
        method, url, headers=build_hf_headers(), timeout=METADATA_TIMEOUT_S, follow_redirects=method == "GET"
    )
    return response.raise_for_status() if response.is_error else response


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
