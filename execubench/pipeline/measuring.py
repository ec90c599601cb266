"""Does a unit of work on a local device, unless another process has done it or is doing it."""

import logging
import time
from contextlib import suppress

from execubench.devices.registry import WAIT_S, open_device, using
from execubench.errors import ExecubenchError, TransientError
from execubench.harness.assignments import run_assignment
from execubench.plans.units import WorkUnit
from execubench.store.base import Store
from execubench.store.workers import lease

log = logging.getLogger(__name__)

POLL_S = 1


def measure(unit: WorkUnit, folder: str, store: Store, wait: bool = True) -> str | None:
    """Measure a unit into a folder, under its lease. Return that folder, or another process's that answers for it.

    Without ``wait``, return None if another process holds the lease. Work that fails is sealed, and then raised.
    """
    deadline = time.monotonic() + WAIT_S
    while time.monotonic() < deadline:
        with lease(store, f"{unit.key}-r{unit.replicate}") as ours:
            if ours:
                return unit.stored_folder(store) or _run_and_seal(unit, folder, store)
        if not wait:
            return None
        time.sleep(POLL_S)
    raise ExecubenchError(f"Another process has held this job for {WAIT_S // 3600} hours. Stop it, and run again.")


def _run_and_seal(unit: WorkUnit, folder: str, store: Store) -> str:
    """Lock the device, do the work, and seal its folder however the work ends.

    The folder is sealed before the lease is given up, so that whoever takes it next finds the work done. If a shared
    store is out of reach, the `seal` task tries again.
    """
    path = store.folder(folder)
    device = open_device(unit.device_name)
    with using(device):
        try:
            failure = run_assignment(unit.assignment(folder), path, device)
        except BaseException:
            with suppress(OSError, ExecubenchError):
                store.seal(path)
            raise
        try:
            store.seal(path)
        except TransientError as error:
            log.warning("%s", error)
    if failure:
        raise ExecubenchError(failure)
    return folder
