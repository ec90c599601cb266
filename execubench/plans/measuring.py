"""Runs one job of a grid on a device at hand, unless another process has done it or is doing it."""

import time
from contextlib import suppress

from execubench.devices.lock import WAIT_S, using
from execubench.devices.registry import open_device
from execubench.errors import ExecubenchError
from execubench.harness.job import run_job
from execubench.plans.grid import PlannedJob
from execubench.store.leases import lease
from execubench.store.local import Store

POLL_S = 1


def measure(job: PlannedJob, store: Store, wait: bool = True) -> str | None:
    """The id of the job that answers for it. None if another process holds it, unless this one should ``wait``."""
    if job.entry.origin != "new":
        return job.entry.job_id
    deadline = time.monotonic() + WAIT_S
    while time.monotonic() < deadline:
        with lease(store, job.spec.cache_key()) as ours:
            if ours:
                return dict(store.complete_replicates(job.spec)).get(job.spec.replicate) or _run(job, store)
        if not wait:
            return None
        time.sleep(POLL_S)
    raise ExecubenchError(f"Another process has held this job for {WAIT_S // 3600} hours. Stop it, and run again.")


def _run(job: PlannedJob, store: Store) -> str:
    """The folder is kept before the lease is given up, so that whoever takes it next finds the job done."""
    folder = store.raw(job.entry.job_id)
    with using(device := open_device(job.target.name)):
        try:
            record = run_job(job.spec, folder, job.files, device, job.target.engine)
        except BaseException:
            with suppress(OSError, ExecubenchError):
                store.keep(folder)
            raise
        store.keep(folder)
    if record.failure:
        raise ExecubenchError(record.failure)
    return folder.name
