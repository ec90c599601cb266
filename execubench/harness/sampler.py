"""Reads a device's sensors in the background, and at both ends of every request."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from execubench.devices.base import Sensors
from execubench.devices.procfs import PROCESSOR_FIELDS
from execubench.engines.base import Clock
from execubench.harness.disturbance import ProcessorTimes
from execubench.schemas.protocol import Protocol
from execubench.schemas.sample import SampleRecord, Trigger
from execubench.store.records import Journal

STOP_TIMEOUT_S = 60


class Sampler:
    """Heat can be slow to read, so it has a thread of its own, and the next tick writes it down."""

    def __init__(self, sensors: Sensors, samples: Journal, protocol: Protocol, clock: Clock) -> None:
        self._sensors = sensors
        self._samples = samples
        self._protocol = protocol
        self._clock = clock
        self.processor_times: list[ProcessorTimes] = []
        self._unwritten_heat: list[dict[str, Any]] = []
        self._failure: Exception | None = None
        # Held from the reading of the time to the write, so that the file is in time order.
        self._lock = threading.Lock()

    def take(self, trigger: Trigger) -> SampleRecord:
        if self._failure:
            raise self._failure
        slow = [self._sensors.heat(), self._sensors.pss() if trigger == "request_end" else {}]
        return self._write(trigger, slow)

    @contextmanager
    def ticking(self) -> Iterator[None]:
        stop = threading.Event()
        tick_ms = self._protocol.sample_period_ms
        # Heat is read half a tick before the tick that will carry it.
        beats = (
            [(self._tick, tick_ms, 0), (self._read_heat, self._protocol.heat_period_ms, tick_ms / 2)] if tick_ms else []
        )
        threads = [threading.Thread(target=self._repeat, args=[stop, *beat], daemon=True) for beat in beats]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join(STOP_TIMEOUT_S)

    def _repeat(self, stop: threading.Event, action: Callable[[], None], period_ms: int, early_ms: float) -> None:
        period_ns = period_ms * 1_000_000
        # Beats keep to a fixed grid, so the time that a reading takes does not add up.
        while not stop.wait((period_ns - (self._clock() + early_ms * 1e6) % period_ns) / 1e9):
            try:
                action()
            except Exception as error:  # noqa: BLE001
                self._failure = error  # Raised in the job's own thread at its next sample.
                return

    def _read_heat(self) -> None:
        self._unwritten_heat = [self._sensors.heat()]

    def _tick(self) -> None:
        heat = self._unwritten_heat
        self._write("tick", [heat.pop()] if heat else [])

    def _write(self, trigger: Trigger, slow: list[dict[str, Any]]) -> SampleRecord:
        with self._lock:
            now = self._clock()
            parts = [*slow, self._sensors.memory_and_clocks()]
            if trigger != "tick":
                parts.append(self._sensors.processor_times())
            readings = {name: value for part in parts for name, value in part.items()}
            readings["raw"] = {source: text for part in parts for source, text in part.get("raw", {}).items()} or None
            sample = SampleRecord(t_ns=now, trigger=trigger, **readings)
            self._samples.append(sample)
            if all(name in readings for name in PROCESSOR_FIELDS):
                self.processor_times.append(ProcessorTimes(now, *(readings[name] for name in PROCESSOR_FIELDS)))
        return sample
