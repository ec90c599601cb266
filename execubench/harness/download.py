"""A model's way onto a test host. Its address may be presigned, so no message repeats it."""

import hashlib
import logging
import time

import requests

from execubench.errors import ExecubenchError, TransientError, is_transient
from execubench.files import MIB
from execubench.harness.order import Download

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (1, 5, 15)
READ_TIMEOUT_S = 30
# A sixth of the slowest download seen on a test host. Every second of it is billed.
SLOWEST_BYTES_PER_S = 2 * MIB


def download(file: Download) -> None:
    file.path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 2 * READ_TIMEOUT_S + file.bytes / SLOWEST_BYTES_PER_S
    for delay_s in RETRY_DELAYS_S:
        try:
            return _attempt(file, deadline)
        except TransientError as error:
            log.warning("%s", error)
            time.sleep(delay_s)
    return _attempt(file, deadline)


def _attempt(file: Download, deadline: float) -> None:
    name, digest = file.path.name, hashlib.sha256()
    try:
        with requests.get(file.url, stream=True, timeout=READ_TIMEOUT_S) as answer, file.path.open("wb") as kept:
            if (status := answer.status_code) != 200:
                kind = TransientError if is_transient(status) else ExecubenchError
                raise kind(f"The test host was refused {name} (HTTP {status}).")
            for block in answer.iter_content(MIB):
                digest.update(block)
                kept.write(block)
                if kept.tell() > file.bytes:
                    break
                if time.monotonic() > deadline:
                    raise ExecubenchError(f"The download of {name} to the test host is too slow, and was given up.")
    except requests.RequestException as error:
        raise TransientError(f"The download of {name} to the test host broke ({type(error).__name__}).") from None
    if digest.hexdigest() != file.sha256:
        raise ExecubenchError(f"{name} has another sha256 on the test host than the plan pinned.")
