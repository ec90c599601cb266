"""Tells whether a process that holds something in a shared store is still there."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import psutil

from execubench.common.hashing import sha256_json
from execubench.common.locations import machine_name
from execubench.errors import ExecubenchError
from execubench.schemas.farm import Worker

log = logging.getLogger(__name__)

BEAT_S = 60
SILENT_FOR = timedelta(minutes=10)


@cache
def this_machine() -> str:
    """Return this machine's id. Processes that share this can see each other."""
    marks = [machine_name(), str(os.getuid())]
    with suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return sha256_json(marks)[:16]


def this_worker(flow_run: str | None = None) -> Worker:
    started = _started(psutil.Process())
    now = datetime.now(UTC)
    return Worker(machine=this_machine(), pid=os.getpid(), started=started, seen=now, flow_run=flow_run)


def is_alive(worker: Worker) -> bool:
    """Say whether a process is still there.

    One on this machine is looked up. One elsewhere counts as alive until it has been silent for ten minutes.
    """
    if worker.machine != this_machine():
        return datetime.now(UTC) - worker.seen < SILENT_FOR
    with suppress(psutil.Error):
        process = psutil.Process(worker.pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(_started(process) - worker.started) < 2
    return False


def _started(process: psutil.Process) -> float:
    """Return a process's start from the boot, so that setting the clock changes nothing."""
    return process.create_time() - psutil.boot_time()


@contextmanager
def beating(beat: Callable[[], object]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(BEAT_S):
            try:
                beat()
            except (ExecubenchError, OSError) as error:
                log.warning("Can't tell the store that this process is alive: %s", error)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(BEAT_S)
