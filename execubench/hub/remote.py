"""A file on the Hugging Face Hub, read through range requests."""

import re
import time

import httpx2
from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from execubench.errors import ExecubenchError, TransientError
from execubench.hub.files import METADATA_TIMEOUT_S, HubFile, _in_words

DEADLINE_S = 300
MAX_REDIRECTS = 5
RETRY_WAITS_S = (0.5, 2.0)
CONTENT_RANGE = re.compile(r"bytes (?P<first>\d+)-\d+/(?P<size>\d+)")


class RemoteFile:
    """``file`` should name a commit, so that all pieces come from one version of it."""

    def __init__(self, file: HubFile) -> None:
        self.file = file
        self.name = file.path.rpartition("/")[2]
        self._deadline = time.monotonic() + DEADLINE_S
        with _in_words(file):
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
        with _in_words(self.file, f"so {self.file} can't be read"):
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
            _in_words(self.file, f"so {self.file} can't be read"),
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
            raise TransientError(f"Reading {self.file} took over {DEADLINE_S} s. Try again, or download it.")


def _is_empty(response: httpx2.Response) -> bool:
    return response.status_code == 200 and response.headers.get("Content-Length") == "0"
