"""The one downloader and uploader. An address may be presigned, so no message repeats it."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

import requests

from execubench.common.files import MIB
from execubench.common.locations import is_loopback
from execubench.errors import ExecubenchError, is_transient

CONTENT_TYPE = "application/octet-stream"
BLOCK_BYTES = 2**16


class TransferError(ExecubenchError):
    """A transfer failed. The message is only the cause, for the caller to put in a sentence."""

    def __init__(self, cause: str, *, transient: bool, status: int | None = None) -> None:
        super().__init__(cause)
        self.transient = transient
        self.status = status


class TooLargeError(TransferError):
    def __init__(self, limit_bytes: int) -> None:
        super().__init__(f"the answer is over {limit_bytes / MIB:,.4g} MiB", transient=False)


class TooSlowError(TransferError):
    def __init__(self) -> None:
        super().__init__("it has all but stalled", transient=True)


class UnreachableError(TransferError):
    """No answer came at all."""


@dataclass(frozen=True)
class Pace:
    """The deadline of a transfer, which grows with the bytes that have moved."""

    silence_s: float
    slowest_bytes_per_s: float

    def require(self, started: float, moved_bytes: int) -> None:
        if time.monotonic() - started > self.silence_s + moved_bytes / self.slowest_bytes_per_s:
            raise TooSlowError


def download(url: str, to: BinaryIO, limit_bytes: int, pace: Pace) -> None:
    """Write what an address holds to a file, in one attempt."""
    started = time.monotonic()
    with _session(url) as session, session.get(url, stream=True, timeout=pace.silence_s) as answer:
        _require_success(answer.status_code)
        for block in answer.iter_content(BLOCK_BYTES):
            to.write(block)
            if to.tell() > limit_bytes:
                raise TooLargeError(limit_bytes)
            pace.require(started, to.tell())


def served_bytes(url: str, timeout_s: float) -> int:
    """Fetch the first byte that an address holds, with no credentials of this machine, and return its whole size."""
    anonymous: dict[str, Any] = {"headers": {"Range": "bytes=0-0"}, "auth": lambda request: request}  # No .netrc
    with _session(url) as session, session.get(url, stream=True, timeout=timeout_s, **anonymous) as answer:
        if answer.status_code != HTTPStatus.PARTIAL_CONTENT:
            _require_success(answer.status_code)
        if not next(answer.iter_content(1), None):
            raise TransferError("the answer is empty", transient=True)
        size = answer.headers.get("Content-Range", answer.headers.get("Content-Length", "")).rpartition("/")[2]
    return int(size) if size.isdecimal() else 0


def upload(file: Path, url: str, pace: Pace) -> None:
    """PUT a file to an address, in one attempt."""
    with _session(url) as session, _PacedFile(file, pace) as body:
        answer = session.put(url, body, headers={"Content-Type": CONTENT_TYPE}, timeout=pace.silence_s)
    _require_success(answer.status_code)


class _PacedFile(io.BufferedReader):
    def __init__(self, file: Path, pace: Pace) -> None:
        super().__init__(io.FileIO(file))
        self._pace = pace
        self._started = time.monotonic()

    def read(self, size: int | None = -1) -> bytes:
        self._pace.require(self._started, self.tell())
        return super().read(size)


@contextmanager
def _session(url: str) -> Iterator[requests.Session]:
    try:
        with requests.Session() as session:
            session.trust_env = not is_loopback(url)  # No proxy reaches this machine's loopback.
            yield session
    except ValueError:
        raise TransferError("the address is not valid", transient=False) from None
    except requests.ConnectionError as error:
        raise UnreachableError(type(error).__name__, transient=True) from None
    except requests.RequestException as error:
        raise TransferError(type(error).__name__, transient=True) from None


def _require_success(status: int) -> None:
    if status != 200:
        raise TransferError(f"HTTP {status}", transient=is_transient(status), status=status)
