"""Sustained work: a long job's memory, the share on an idle machine, and a stand-in phone that slows by a curve."""

import json
import multiprocessing
import os
import resource
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from execubench.models.inventory.pins import DEFAULT
from execubench.schemas.summary import Metric
from execubench.store.opening import LocalStore
from execubench.store.raw import REQUESTS
from tests.support import TINY
from tests.support.local_runs import cells_of
from tests.support.records import reported
from tests.support.sustained import sustained_job

from .stand_in import with_stand_in

MINUTES = 1.5
# The stand-in's speed falls in a straight line between two moments, and so passes 90% a quarter of the way.
FALL_S = (40, 48)
LOW = 0.6
MOMENT_S = 42
CYCLE_S = 0.02
# Of each cycle, in which the runner runs before it slows.
COOL_SHARE = 0.9


def main() -> bool:
    return all([_memory(), _idle_machine(), with_stand_in(__name__)])


def _verdict(text: str, is_met: bool) -> bool:
    print(f"  {text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def _peak_mib(work: Callable[..., object], store: LocalStore, **settings: Any) -> float:
    work(store, **settings)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _record(store: LocalStore, minutes: int) -> None:
    sustained_job(store, minutes, turn_s=1, load_mw=3000)


def _memory() -> bool:
    """Each is a process of its own. A turn takes a second, and the meter is read twice in it."""
    peaks = {}
    for minutes in (6, 60):
        with tempfile.TemporaryDirectory() as folder:
            for name, work, settings in (("record", _record, {"minutes": minutes}), ("report", reported, {})):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    peaks[name, minutes] = pool.apply(_peak_mib, [work, LocalStore(Path(folder))], settings)
    met = []
    for name in ("record", "report"):
        short, long = peaks[name, 6], peaks[name, 60]
        met.append(
            _verdict(f"to {name}: {short:.0f} MiB for 6 minutes, {long:.0f} for 60, target 2 times", long <= 2 * short)
        )
    return all(met)


def _metrics(store: LocalStore, model: object, **settings: Any) -> dict[str, Metric]:
    (cell,) = cells_of(store, model, [{"name": "sustained", "minutes": MINUTES}], **settings)
    return dict(cell.metrics)


def _idle_machine() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        metrics = _metrics(LocalStore(Path(folder)), DEFAULT)
    warm, cold = (metrics[name] for name in ("load_ms", "cold_load_ms"))
    cold_ms = f"{cold.best_value:.0f} ms" if cold.best_value else f"an unknown time: {cold.reason}"
    print(f"  the default model loads in {warm.best_value:.0f} ms, and from cold in {cold_ms}")
    share, slowed = metrics["sustained_share"].value or 0, metrics["seconds_to_throttle"].value
    return _verdict(
        f"it keeps {share:.3f} of its speed, slowing at {slowed}; target 0.95 to 1.05",
        0.95 <= share <= 1.05 and not slowed,
    )


def _start_of_the_work(store: LocalStore) -> float:
    """Wait for the first request after the warm-ups, and return when it began."""
    while True:
        for file in store.root.glob(f"raw/*/{REQUESTS}"):
            for record in map(json.loads, file.read_text().split("\n")[:-1]):
                if record["phase"] == "measure":
                    return time.monotonic() - float(record["ended_ns"] - record["started_ns"]) / 1e9
        time.sleep(CYCLE_S)


def _throttle(store: LocalStore, stop: threading.Event) -> None:
    """Stop the phone's runner for a share of each cycle. It is stopped from the start, since a stop has a cost too."""
    started = _start_of_the_work(store)
    (runner,) = (each.pid for each in psutil.Process(os.getppid()).children(True) if each.name().startswith("qemu"))
    with suppress(ProcessLookupError):
        while not stop.is_set():
            fallen = min(max((time.monotonic() - started - FALL_S[0]) / (FALL_S[1] - FALL_S[0]), 0), 1)
            running_s = CYCLE_S * COOL_SHARE * (1 - (1 - LOW) * fallen)
            os.kill(runner, signal.SIGSTOP)
            time.sleep(CYCLE_S - running_s)
            os.kill(runner, signal.SIGCONT)
            time.sleep(running_s)


def _slowing_phone() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        store, stop = LocalStore(Path(folder)), threading.Event()
        threading.Thread(target=_throttle, args=[store, stop], daemon=True).start()
        metrics = _metrics(store, TINY, devices="adb", engine="builtin")
        stop.set()
    share, moment_s = (metrics[name].value or 0 for name in ("sustained_share", "seconds_to_throttle"))
    text = (
        f"a phone that keeps {LOW} and slows at {MOMENT_S} s is found to keep {share:.3f} and slow at {moment_s:.1f} s"
    )
    return _verdict(text, abs(share - LOW) <= 0.03 and abs(moment_s / MOMENT_S - 1) <= 0.1)


if __name__ == "__main__":
    raise SystemExit(not _slowing_phone())
