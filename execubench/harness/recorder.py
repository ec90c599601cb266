"""Sends a job's requests, and writes each one down as it ends."""

from dataclasses import dataclass, field, replace

from execubench.common.privacy import without_local_names
from execubench.engines.base import Clock, Endpoint, Generate, Request, RunningEngine
from execubench.engines.timing import derive
from execubench.errors import ExecubenchError
from execubench.harness.sampler import Sampler
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, Placement, RequestRecord
from execubench.store.records import Journal
from execubench.workloads.base import CallReader

# More failures in a row than this mean a broken engine, and going on would only spend device time.
MAX_FAILURES_IN_A_ROW = 5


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
    def endpoint(self) -> Endpoint:
        return self.recorder.engine.text

    @property
    def warmups(self) -> int:
        return self.recorder.protocol.warmups

    def ask(self, ask: Request, read_calls: CallReader | None = None) -> Exchange:
        record = self.recorder.send(ask, self.placement, read_calls)
        self.placement = self.placement.model_copy(update={"step": self.placement.step + 1})
        return record
