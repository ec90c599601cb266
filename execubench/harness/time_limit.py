"""Ends the work on a test host while there is still time to seal it."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from execubench.common.files import MIB
from execubench.harness.job import OutOfTime

# Device Farm drops all of a job's files if they pass 1 GB.
MAX_RECORD_BYTES = 500 * MIB
LOOK_EVERY_S = 5
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@contextmanager
def limited(seconds: float | None, records: Path) -> Iterator[None]:
    """Raise ``OutOfTime`` into the block at most once. From then on, and after the block, signals are ignored."""
    reasons = ["Device Farm stopped the job."]
    done = threading.Event()
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)

    def stop(*_: object) -> None:
        if not done.is_set():
            done.set()
            raise OutOfTime(reasons[-1])

    def watch() -> None:
        while len(reasons) == 1 and not done.wait(min(LOOK_EVERY_S, max(deadline - time.monotonic(), 0))):
            if time.monotonic() >= deadline:
                reasons.append("The job reached its time limit.")
            elif _size(records) > MAX_RECORD_BYTES:
                reasons.append(f"The job's records passed {MAX_RECORD_BYTES // MIB} MiB.")
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    for each in SIGNALS:
        signal.signal(each, stop)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        done.set()
        watcher.join(LOOK_EVERY_S)


def _size(folder: Path) -> int:
    with suppress(FileNotFoundError):  # A draft can be renamed while it is looked at.
        return sum(file.stat().st_size for file in folder.rglob("*"))
    return 0
