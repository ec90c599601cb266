"""Samples a job's device, lets it cool and sends it requests, and writes each sample and request down as it ends."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from execubench.common.text import without_local_names
from execubench.devices.base import Sensors
from execubench.devices.procfs import PROCESSOR_FIELDS
from execubench.engines.requests import Clock, Generate, Request, RunningEngine, ServerEndpoint, Turn
from execubench.engines.timing import derive
from execubench.errors import ExecubenchError
from execubench.harness.measurement import ProcessorTimes
from execubench.schemas.job import Cooldown
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, Placement, RequestRecord
from execubench.schemas.sample import SampleRecord, Trigger
from execubench.store.records import Journal
from execubench.workloads.base import CallReader
from execubench.workloads.replies import whole_reply

log = logging.getLogger(__name__)

# More failures in a row than this mean a broken engine, and going on would only spend device time.
MAX_FAILURES_IN_A_ROW = 5
STOP_TIMEOUT_S = 60

STATUS = "thermal_status"
# A device has stopped cooling when no reading has fallen by more than this in a minute. A chip's reading jitters.
STEADY_S = 60
STEADY_FALL = {STATUS: 0, "skin_c": 0.2, "battery_c": 0.2, "soc_c": 1.0}
# How far over a limit a device may idle. Of 45 idle phones, the warmest was 2 C over, at status 1.
IDLE_EXCESS = {STATUS: 1, "skin_c": 4.0, "battery_c": 4.0, "soc_c": 4.0}
# How far over its idle reading a device counts as back there.
IDLE_TOLERANCE = {STATUS: 1, "skin_c": 0.5, "battery_c": 0.5, "soc_c": 2.0}

Readings = Mapping[str, float]
Outcome = Literal["cool", "idle", "timed_out"]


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

    def take(self, trigger: Trigger, with_pss: bool = False) -> SampleRecord:
        if self._failure:
            raise self._failure
        slow = [self._sensors.heat(), self._sensors.pss() if with_pss else {}]
        return self._write(trigger, slow)

    def take_quickly(self, trigger: Trigger) -> SampleRecord:
        """Leave heat to the ticks, for work that must not pause."""
        if self._failure:
            raise self._failure
        return self._write(trigger, [] if self._protocol.sample_period_ms else [self._sensors.heat()])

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
    is_sustained: bool = False
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The start and the end of each request but the warm-ups."""
    first_run_ms: float | None = None
    _has_run: bool = False
    _failures_in_a_row: int = 0
    _fatal: str | None = None
    _answered: bool = False
    _last_error: str | None = None

    def send(self, ask: Request, placement: Placement, read_calls: CallReader | None = None) -> RequestRecord:
        self.require_working_engine()
        if isinstance(ask, Generate) and self.protocol.cache_mode == "off":
            ask = replace(ask, reuse_cache=False)
        self._sample("request_start")
        exchange = self._judge(self.engine.send(ask, self.protocol.request_timeout_s, self.clock))
        if exchange.error:
            exchange = exchange.model_copy(update={"error": without_local_names(exchange.error)})
        try:
            # Reading PSS walks every page, which takes a good part of what a few steps of decode do.
            self._sample("request_end", with_pss=not (isinstance(ask, Turn) and ask.prompt is None))
        finally:
            derived = derive(exchange, self.engine.runtime.timing_source, self.protocol)
            calls = list(read_calls(whole_reply(exchange))) if read_calls and exchange.status == "ok" else None
            record = RequestRecord(**dict(placement), **dict(derived), **dict(exchange), calls=calls)
            self.requests.append(record)
        if record.status == "ok" and not self._has_run:
            self._has_run = True
            self.first_run_ms = self.engine.first_run_ms() if self.engine.first_run_ms else _first_run_ms(record)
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

    def _sample(self, trigger: Trigger, with_pss: bool = False) -> None:
        if self.is_sustained:
            self.sampler.take_quickly(trigger)
        else:
            self.sampler.take(trigger, with_pss)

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


def _first_run_ms(record: RequestRecord) -> float | None:
    return next(iter(record.execution.latencies_ms), None) if record.execution else record.ttft_ms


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


@dataclass
class CooldownGate:
    """One job's gate. It learns how warm the device idles, so that it waits to find that out only once."""

    read: Callable[[], SampleRecord]
    protocol: Protocol
    clock: Clock
    sleep: Callable[[float], None] = time.sleep
    idle: Readings | None = None
    """The readings of a device that idles over a limit."""
    idle_sample: SampleRecord | None = None
    """The first sample in which the device was cool or idle."""

    def wait(self) -> Cooldown:
        """Wait until the device is cool, or stops cooling. A sensor that falls silent keeps its last reading."""
        started_ns = self.clock()
        history: list[tuple[float, Readings]] = []
        readings: dict[str, float] = {}
        while True:
            sample = self.read()
            waited_s = (self.clock() - started_ns) / 1e9
            readings = readings | sample.model_dump(include=set(STEADY_FALL), exclude_none=True)
            if not readings:
                return Cooldown(started_ns=started_ns, waited_s=waited_s, outcome="no_sensor")
            history.append((waited_s, readings))
            if outcome := self._outcome(history):
                break
            if len(history) == 1:
                log.info("Waiting up to %.0f s for the device to cool", self.protocol.cooldown_limit_s)
            self.sleep(min(self.protocol.cooldown_limit_s - waited_s, self.protocol.heat_period_ms / 1000))
        if outcome == "timed_out":
            log.warning("The device did not cool. The requests that follow are flagged not_cooled.")
            return Cooldown(started_ns=started_ns, waited_s=waited_s, outcome=outcome)
        self.idle_sample = self.idle_sample or sample
        if outcome == "idle":
            self.idle = self.idle or readings
        return Cooldown(started_ns=started_ns, waited_s=waited_s, outcome=outcome, idle_sample_ns=sample.t_ns)

    def _outcome(self, history: list[tuple[float, Readings]]) -> Outcome | None:
        """Say how the wait ends, if it ends now."""
        waited_s, readings = history[-1]
        limits = heat_limits(readings, self.protocol)
        warm = [name for name, limit in limits.items() if readings[name] >= limit]
        if not warm:
            return "cool"
        if self.idle and all(readings[name] < self.idle.get(name, 0) + IDLE_TOLERANCE[name] for name in warm):
            return "idle"
        earlier = next((each for at_s, each in reversed(history) if waited_s - at_s >= STEADY_S), None)
        if earlier and all(earlier.get(name, 0) - readings[name] <= STEADY_FALL[name] for name in limits):
            is_near = all(readings[name] < limits[name] + IDLE_EXCESS[name] for name in warm)
            # A device that was cool or idle earlier in the job has been warmed since.
            return "idle" if is_near and not self.idle_sample else "timed_out"
        return "timed_out" if waited_s >= self.protocol.cooldown_limit_s else None


def heat_limits(readings: Readings, protocol: Protocol) -> dict[str, float]:
    """Return the values from which these readings count as warm.

    Status alone is not enough: a phone can lose most of its speed at status 0.
    """
    limits = {STATUS: 1, "skin_c": protocol.max_skin_c, "battery_c": protocol.max_battery_c}
    if "skin_c" not in readings:
        limits["soc_c"] = protocol.max_soc_c
    return {name: limit for name, limit in limits.items() if name in readings}
