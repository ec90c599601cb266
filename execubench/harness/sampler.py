"""Reads a device's sensors in the background, and at both ends of every request."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from execubench.devices.base import Sensors
from execubench.engines.base import Clock
from execubench.schemas.protocol import Protocol
from execubench.schemas.sample import SampleRecord, Trigger
from execubench.store.records import Journal

STOP_TIMEOUT_S = 30


class Sampler:
    def __init__(self, sensors: Sensors, samples: Journal, protocol: Protocol, clock: Clock) -> None:
        self._sensors = sensors
        self._samples = samples
        self._protocol = protocol
        self._clock = clock
        self._heat_due_ns = 0
        self._failure: Exception | None = None
        # Held from the reading of the time to the write, so that the file is in time order.
        self._lock = threading.Lock()

    def take(self, trigger: Trigger) -> SampleRecord:
        if self._failure:
            raise self._failure
        with self._lock:
            now = self._clock()
            readings = self._sensors.memory() | self._sensors.clocks()
            if trigger != "tick" or now >= self._heat_due_ns:
                readings |= self._sensors.heat()
                # Half a tick early, or a tick that comes a moment too soon would put the reading off by a whole one.
                wait_ms = self._protocol.heat_period_ms - (self._protocol.sample_period_ms or 0) / 2
                self._heat_due_ns = now + int(wait_ms * 1e6)
            if trigger == "request_end":
                readings |= self._sensors.pss()
            sample = SampleRecord(t_ns=now, trigger=trigger, **readings)
            self._samples.append(sample)
        return sample

    @contextmanager
    def ticking(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._tick_until, args=[stop], name="sampler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(STOP_TIMEOUT_S)

    def _tick_until(self, stop: threading.Event) -> None:
        if self._protocol.sample_period_ms is None:
            return
        period_ns = self._protocol.sample_period_ms * 1_000_000
        # Ticks keep to a fixed grid, so the time that a reading takes does not add up.
        while not stop.wait((period_ns - self._clock() % period_ns) / 1e9):
            try:
                self.take("tick")
            except Exception as error:  # noqa: BLE001
                self._failure = error  # Raised in the job's own thread at its next sample.
                return
