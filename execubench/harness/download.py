"""A model's way onto a test host."""

import logging
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file
from execubench.common.transfer import Pace, TooSlowError, TransferError, download
from execubench.errors import ExecubenchError
from execubench.harness.instructions import Download

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (1, 5, 15)
# A sixth of the slowest download seen on a test host. Every second of it is billed.
PACE = Pace(silence_s=30, slowest_bytes_per_s=2 * MIB)


def make_room_for(downloads: Sequence[Download], temporary: Path) -> None:
    """Have the downloads' folders lie in a temporary one, which AWS promises a test may write to, if it has room."""
    if sum(file.bytes for file in downloads) > shutil.disk_usage(temporary).free:
        return
    for folder in {file.path.parent for file in downloads}:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.symlink_to(tempfile.mkdtemp(dir=temporary), target_is_directory=True)


def download_model(file: Download) -> None:
    """Download a file and check its hash. A test host has no Prefect to retry for it."""
    name = file.path.name
    file.path.parent.mkdir(parents=True, exist_ok=True)
    for delay_s in (*RETRY_DELAYS_S, None):
        try:
            with file.path.open("wb") as kept:
                download(file.url, kept, file.bytes, PACE)
            break
        except TransferError as error:
            problem = f"The download of {name} to the test host failed ({error})."
            if delay_s is None or not error.transient or isinstance(error, TooSlowError):
                raise ExecubenchError(problem) from None
            log.warning("%s", problem)
            time.sleep(delay_s)
    if sha256_file(file.path) != file.sha256:
        raise ExecubenchError(f"{name} has another sha256 on the test host than the plan pinned.")
