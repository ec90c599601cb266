"""Files to and from presigned addresses, which no message repeats."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests

from execubench.devicefarm.site import is_loopback
from execubench.errors import EvidenceError, ExecubenchError, TransientError, is_transient
from execubench.files import MIB

CONTENT_TYPE = "application/octet-stream"
READ_TIMEOUT_S = 120
SLOWEST_BYTES_PER_S = 50_000


class _Paced(io.BufferedReader):
    def __init__(self, file: Path) -> None:
        super().__init__(io.FileIO(file))
        self._started = time.monotonic()

    def read(self, size: int | None = -1) -> bytes:
        _require_progress(self._started, self.tell())
        return super().read(size)


def put(file: Path, url: str) -> None:
    with _session(url, "upload") as session, _Paced(file) as body:
        status = session.put(url, body, headers={"Content-Type": CONTENT_TYPE}, timeout=READ_TIMEOUT_S).status_code
    if status != 200:
        kind = TransientError if status == 400 or is_transient(status) else ExecubenchError
        raise kind(f"AWS refused an upload (HTTP {status}).")


def get(url: str, to: Path, limit_bytes: int) -> None:
    started = time.monotonic()
    with (
        _session(url, "download") as session,
        session.get(url, stream=True, timeout=READ_TIMEOUT_S) as answer,
        to.open("wb") as kept,
    ):
        if answer.status_code != 200:  # An address that has expired gives 400 or 403, and is listed anew.
            raise TransientError(f"AWS refused the download (HTTP {answer.status_code}).")
        for block in answer.iter_content(MIB):
            kept.write(block)
            if kept.tell() > limit_bytes:
                raise EvidenceError(f"The archive is over {limit_bytes // MIB:,} MiB, which no job writes.")
            _require_progress(started, kept.tell())


@contextmanager
def _session(url: str, activity: str) -> Iterator[requests.Session]:
    try:
        with requests.Session() as session:
            session.trust_env = not is_loopback(url)
            yield session
    except requests.RequestException as error:
        raise TransientError(f"The {activity} broke ({type(error).__name__}).") from None


def _require_progress(started: float, done_bytes: int) -> None:
    if time.monotonic() - started > READ_TIMEOUT_S + done_bytes / SLOWEST_BYTES_PER_S:
        raise TransientError("A transfer has all but stalled. Check the network.")
