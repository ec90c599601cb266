"""Sends a job's requests and samples its device, and writes each down as it ends."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from execubench.common.privacy import without_local_names
from execubench.devices.base import Sensors
from execubench.devices.procfs import PROCESSOR_FIELDS
from execubench.engines.base import Clock, Generate, Request, RunningEngine, ServerEndpoint
from execubench.engines.timing import derive
from execubench.errors import ExecubenchError
from execubench.harness.measurement import ProcessorTimes
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, Placement, RequestRecord
from execubench.schemas.sample import SampleRecord, Trigger
from execubench.store.records import Journal
from execubench.workloads.base import CallReader

# More failures in a row than this mean a broken engine, and going on would only spend device time.
MAX_FAILURES_IN_A_ROW = 5
STOP_TIMEOUT_S = 60


class Sampler:
    """Reads the sensors in the background, and at both ends of every request.

    Heat can be slow to read, so it has a thread of its own, and the next tick writes it down.
    """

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


@dataclass
class Recorder:
    engine: RunningEngine
    sampler: Sampler
    requests: Journal
    protocol: Protocol
    clock: Clock
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The start and the end of each request but the warm-ups."""
    _failures_in_a_row: int = 0
    _fatal: str | None = None
    _answered: bool = False
    _last_error: str | None = None

    def send(self, ask: Request, placement: Placement, read_calls: CallReader | None = None) -> RequestRecord:
        self.require_working_engine()
        if isinstance(ask, Generate) and self.protocol.cache_mode == "off":
            ask = replace(ask, reuse_cache=False)
        self.sampler.take("request_start")
        exchange = self._judge(self.engine.send(ask, self.protocol.request_timeout_s, self.clock))
        if exchange.error:
            exchange = exchange.model_copy(update={"error": without_local_names(exchange.error)})
        try:
            self.sampler.take("request_end")
        finally:
            derived = derive(exchange, self.engine.runtime.timing_source, self.protocol)
            calls = list(read_calls(exchange.reply)) if read_calls and exchange.status == "ok" else None
            record = RequestRecord(**dict(placement), **dict(derived), **dict(exchange), calls=calls)
            self.requests.append(record)
        if record.phase == "measure":
            self.spans.append((record.started_ns, record.ended_ns))
        self._answered |= record.phase == "measure" and record.status == "ok"
        self._last_error = record.error or self._last_error
        return record

    @property
    def is_failing(self) -> bool:
        return bool(self._fatal or self._failures_in_a_row)

    def require_an_answer(self) -> None:
        """Raise if no request was answered. Such a job has failed, however few its rows, and must not be cached."""
        if not self._answered:
            raise ExecubenchError(f"Every request failed, the last with: {self._last_error}")

    def require_working_engine(self) -> None:
        if self._fatal:
            raise ExecubenchError(f"{self._fatal} Finished requests are kept; server.log may say more.")

    def _judge(self, exchange: Exchange) -> Exchange:
        if exchange.status in ("ok", "overflow"):
            self._failures_in_a_row = 0
            return exchange
        if death := self.engine.death():
            self._fatal = f"{death.what} in mid-request. {death.advice}".strip()
            return exchange.model_copy(update={"error": self._fatal})
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            self._fatal = f"{self._failures_in_a_row} requests in a row failed, the last with: {exchange.error}"
        return exchange


@dataclass
class RecordedSession:
    """One conversation's view of the recorder."""

    recorder: Recorder
    placement: Placement

    @property
    def endpoint(self) -> ServerEndpoint:
        endpoint = self.recorder.engine.endpoint
        assert isinstance(endpoint, ServerEndpoint), "planning refuses checks of an engine that is no server"
        return endpoint

    @property
    def warmups(self) -> int:
        return self.recorder.protocol.warmups

    def ask(self, ask: Request, read_calls: CallReader | None = None) -> Exchange:
        record = self.recorder.send(ask, self.placement, read_calls)
        self.placement = self.placement.model_copy(update={"step": self.placement.step + 1})
        return record
