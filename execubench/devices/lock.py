"""One job at a time on a device, among all execubench processes of this machine, whatever their cache or store."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from execubench.devices.base import Device
from execubench.errors import ExecubenchError

log = logging.getLogger(__name__)

WAIT_S = 6 * 3600
POLL_S = 0.2
# Not the temporary folder of the user's variables, which differs between users and services.
FOLDER = "/tmp/execubench-locks"


def using(device: Device) -> AbstractContextManager[None]:
    return _locked(device.lock_name, fcntl.LOCK_EX)


@contextmanager
def between_measurements() -> Iterator[None]:
    """Delay measurements on this machine, for work that would slow one. Several such blocks can go on at once."""
    with _locked("host", fcntl.LOCK_SH):
        yield


@contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    folder = Path(os.environ.get("EXECUBENCH_LOCK_DIR") or FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / f"{name}.lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o444)
    try:
        with suppress(PermissionError):  # Other users take turns too.
            os.fchmod(descriptor, 0o444)
            if not folder.is_symlink() and str(folder) == FOLDER:
                folder.chmod(0o777)
        _acquire(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _acquire(descriptor: int, mode: int) -> None:
    started = time.monotonic()
    said = False
    while (waited_s := time.monotonic() - started) < WAIT_S:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        if waited_s > 2 and not said:
            log.info("Waiting for another execubench process that is using this device")
            said = True
        time.sleep(POLL_S)
    raise ExecubenchError(f"Another execubench process has held the device for {WAIT_S // 3600} hours. Stop it.")
