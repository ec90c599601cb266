"""The processes that share a store: whether one is still there, and the leases that keep two off one job."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import psutil
from pydantic import TypeAdapter, ValidationError

from execubench.common.hashing import sha256_json
from execubench.common.locations import machine_name
from execubench.errors import ExecubenchError
from execubench.schemas.farm import Worker
from execubench.store.base import Store

log = logging.getLogger(__name__)

BEAT_S = 60
SILENT_FOR = timedelta(minutes=10)
LEASE_FILE = "ledger/leases.json"
LEASES = TypeAdapter(dict[str, Worker])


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


@contextmanager
def lease(store: Store, key: str) -> Iterator[bool]:
    """Take a lease, and yield whether this process got it. That of a process that has died is free."""
    got = _update_lease(store, key, take=True)
    if not got:
        yield False
        return
    try:
        with beating(lambda: _update_lease(store, key, take=True)):
            yield True
    finally:
        _update_lease(store, key, take=False)


def _update_lease(store: Store, key: str, take: bool) -> bool:
    me = this_worker()
    ours = [False]

    def change(text: str | None) -> str:
        try:
            leases = {name: worker for name, worker in LEASES.validate_json(text or "{}").items() if is_alive(worker)}
        except ValidationError:  # At worst a job is measured twice.
            leases = {}
        holder = leases.get(key, me)
        ours[0] = (holder.machine, holder.pid) == (me.machine, me.pid)
        if ours[0]:
            leases = {name: worker for name, worker in (leases | {key: me}).items() if take or name != key}
        return LEASES.dump_json(leases).decode()

    store.update_document(LEASE_FILE, change)
    return ours[0]
