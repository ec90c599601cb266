"""Takes one paid run from `reserved` to `pulled`: upload, schedule, wait, pull.

Each step starts from what the ledger says, since another process that shares the store may have moved the run on.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import live_workers
from execubench.devicefarm.pull import NO_NOTE
from execubench.devicefarm.runs.dispatch import Dispatch, Dispatcher
from execubench.devicefarm.runs.steps import RunSteps, age_s, going, stop_runs
from execubench.errors import EvidenceError, ExecubenchError, TransientError, in_words
from execubench.plans.jobs import has_an_answer
from execubench.plans.units import UnitResult, WorkUnit
from execubench.schemas.farm import PaidRun
from execubench.schemas.plan import FarmSettings
from execubench.store.base import Store
from execubench.store.raw import RawJob

log = logging.getLogger(__name__)

STARTED = ("PREPARING", "RUNNING", "STOPPING")
UNSENT = ("reserved", "sending")
# How long set-up and teardown may take, beyond a run's timeout.
LATE = timedelta(minutes=15)
DOWNLOAD_STARTS_WITHIN = timedelta(minutes=10)
# How long a stop may take to have an effect.
STOP_S = 30 * 60
TOO_LONG = "That has gone on for too long. Run again later."

# Runs in a row: of one model on one phone, and of any.
MAX_EMPTY_ALIKE = 3
MAX_EMPTY = 8


class Breaker:
    def __init__(self) -> None:
        self._empty_alike = Counter[str]()
        self._empty = 0
        self._lock = threading.Lock()

    def record(self, run: PaidRun, useful: bool) -> None:
        with self._lock:
            if useful:
                self._empty_alike[_kind(run)] = 0
                self._empty = 0
            else:
                self._empty_alike[_kind(run)] += 1
                self._empty += 1

    def require_worth_sending(self, run: PaidRun) -> None:
        if self._empty_alike[_kind(run)] >= MAX_EMPTY_ALIKE or self._empty >= MAX_EMPTY:
            raise ExecubenchError("It was not sent, since several runs in a row gave nothing.")


def _kind(run: PaidRun) -> str:
    """Return a run's name without its random end, which leaves its model and phone."""
    return run.name.rpartition("-")[0]


@dataclass
class FarmRun:
    name: str
    steps: RunSteps
    dispatcher: Dispatcher | None = None
    """None for a run that is only collected."""
    settings: FarmSettings = field(default_factory=FarmSettings)
    breaker: Breaker = field(default_factory=Breaker)
    _ours: bool = False
    _excused_s: float = 0
    """Its age when it last waited behind a run of ours."""
    _stopped_at: float | None = None
    _failing_since: float | None = None

    @property
    def site(self) -> Site:
        return self.steps.farm.site

    @property
    def label(self) -> str:
        """Its model and phone, and the random end of its name in Device Farm."""
        return self.name.removeprefix("execubench-")

    def read(self) -> PaidRun:
        """Return the run as the ledger has it. A store that is out of reach gets the same patience as AWS."""
        deadline = time.monotonic() + self.site.patience.outage
        while True:
            self.steps.require_not_halted()
            try:
                return self.steps.ledger_file.read().runs[self.name]
            except TransientError as error:
                if time.monotonic() > deadline:
                    raise TransientError(f"{error} {TOO_LONG}") from None
                log.warning("%s", error)
            self.steps.pause()

    def needs_sending(self) -> bool:
        run = self.read()
        return run.state in UNSENT and self.dispatcher is not None and self.dispatcher.can_send(run)

    def upload(self) -> Dispatch:
        """Upload the app, the test package and the spec, and return the request that schedules them."""
        assert self.dispatcher
        run = self.read()
        self.breaker.require_worth_sending(run)
        return self.dispatcher.request(run)

    def schedule(self, dispatch: Dispatch) -> None:
        """Wait for a free place, and send the request. After an unclear answer, look for the run by its name."""
        while (run := self.read()).state in UNSENT:
            with self._riding_out_outages():
                if run.state == "reserved":
                    self.breaker.require_worth_sending(run)
                    if going(self.steps.ledger_file.read()) < self.settings.concurrency:
                        dispatch = self.upload() if dispatch.is_stale else dispatch
                        self.steps.send(run, dispatch.request, self.settings.concurrency, dispatch.start_by)
                elif self._take_over(run):
                    self.steps.look_up(run)
            if self.read().state in UNSENT:
                self.steps.pause()
        if run.state == "void":
            raise ExecubenchError(why_incomplete(run))

    def wait(self) -> None:
        """Wait until the run has ended. If another live process looks after it, wait until that has pulled it."""
        log.info("Waiting for %s to get its phone and to end", self.name)
        while (run := self.read()).is_open:
            if run.state == "reserved":
                raise ExecubenchError("Another plan has reserved this work. Run again once that has ended.")
            with self._riding_out_outages():
                if self._take_over(run) and self._advance(run).state in ("settled", "pulled"):
                    return
            self.steps.pause()
        if run.state == "void":
            raise ExecubenchError(why_incomplete(run))

    def pull(self, last_attempt: bool) -> None:
        """Bring the run's evidence into the store. Raise unless every folder that was ordered is there."""
        run = self.read()
        if run.state == "settled" and run.owner == self.steps.worker:
            run = self.steps.pull(run, last_attempt)
        store = self.steps.ledger_file.store
        kept = sum(store.folder(shard.folder).exists() for shard in run.claims)
        log.info(
            "%s ended %s after %.1f paid minutes, and gave %d of %d folders",
            *(run.name, run.result, run.minutes, kept, len(run.claims)),
        )
        if run.is_open:
            raise EvidenceError(
                f"{' '.join(run.problems)} Running again pulls it again. To pay for its work anew instead, run "
                f"`execubench devicefarm reconcile --give-up {run.name}`."
            )
        if kept < len(run.claims):
            raise EvidenceError(why_incomplete(run))

    def finish(self, fault: BaseException | None) -> None:
        """Tell the breaker how the run went. After a fault, see that it costs no more and holds no place."""
        run = self.read()
        root = self.steps.ledger_file.store.root
        if (self._ours and run.minutes) or isinstance(fault, TransientError):
            self.breaker.record(run, useful=any(_has_a_result(root / shard.folder) for shard in run.claims))
        if fault is None:
            return
        if run.state == "reserved" and self.needs_sending():
            self.steps.ledger_file.move(run.name, "withdraw", problems=[in_words(fault)])
        elif run.is_open and run.owner == self.steps.worker:
            stop_runs(self.steps, [run], "execubench could not look after it")
            self.steps.abandon(run)

    def _take_over(self, run: PaidRun) -> bool:
        """Say whether this process looks after the run, adopting it if its owner has gone."""
        if run.owner != self.steps.worker and run.owner not in live_workers(self.steps.ledger_file.read()):
            run = self.steps.adopt(run)
        self._ours = run.owner == self.steps.worker
        return self._ours

    def _advance(self, run: PaidRun) -> PaidRun:
        if run.state == "sending":
            run = self.steps.look_up(run)
        if run.state != "scheduled":
            return run
        run, status = self.steps.poll(run)
        if run.state == "scheduled":
            self._enforce_deadlines(run, status)
        return run

    def _enforce_deadlines(self, run: PaidRun, status: str) -> None:
        now = datetime.now(UTC)
        if status in STARTED and run.started is None:
            run = self.steps.ledger_file.amend(run.name, started=now)
        if run.stopped_because:
            self._stopped_at = self._stopped_at or time.monotonic()
            if time.monotonic() - self._stopped_at > STOP_S:
                raise ExecubenchError("It was stopped, and has not ended. Run `execubench devicefarm reconcile` later.")
        elif run.started:
            if _is_overdue(run):
                self.steps.stop(run, "it ran far past its timeout")
        elif run.start_by and now > run.start_by - DOWNLOAD_STARTS_WITHIN:
            self.steps.stop(run, "its model's address expired before it got a device")
        elif self._waits_behind_ours(run, status):
            self._excused_s = age_s(run)
        elif age_s(run) - self._excused_s > 60 * self.settings.max_queue_minutes:
            self.steps.stop(run, f"it got no device in {self.settings.max_queue_minutes} minutes")

    def _waits_behind_ours(self, run: PaidRun, status: str) -> bool:
        """Say whether a run of this ledger holds the place or the phone that this one waits for."""
        return any(
            other.may_be_running and other.started and not _is_overdue(other)
            for other in self.steps.ledger_file.read().runs.values()
            if status == "PENDING_CONCURRENCY" or other.device == run.device
        )

    @contextmanager
    def _riding_out_outages(self) -> Iterator[None]:
        """Swallow a transient error in a polling loop, unless such errors have gone on for too long."""
        try:
            yield
        except TransientError as error:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > self.site.patience.outage:
                raise TransientError(f"{error} {TOO_LONG}") from None
            log.warning("%s", error)
        else:
            self._failing_since = None


def _is_overdue(run: PaidRun) -> bool:
    return bool(run.started and datetime.now(UTC) > run.started + timedelta(minutes=run.timeout_minutes) + LATE)


def why_incomplete(run: PaidRun) -> str:
    """Say what the ledger knows of why a run gave less than was ordered."""
    stopped = [f"The run was stopped: {run.stopped_because}."] if run.stopped_because else []
    return " ".join([*stopped, *run.problems]) or "It was not delivered."


def _has_a_result(folder: Path) -> bool:
    if folder.parent.name == "comparisons":
        return any(has_an_answer(RawJob(launch)) for launch in folder.glob("*/"))
    return folder.exists() and (folder.parent.name != "raw" or has_an_answer(RawJob(folder)))


@dataclass(frozen=True)
class PulledRuns:
    store: Store
    runs: Sequence[PaidRun] = ()
    faults: Mapping[str, str] = field(default_factory=dict)
    """By run name, why one of its steps failed."""

    @property
    def used_minutes(self) -> float:
        return sum(run.minutes for run in self.runs)

    @property
    def shortfall(self) -> bool:
        """Whether some run was paid for, and its evidence is not all there."""
        paid = [run for run in self.runs if run.state != "void"]
        return any(run.is_open or self._missing(run) or NO_NOTE in run.problems for run in paid)

    def errors(self) -> dict[str, ExecubenchError]:
        """Return the error of each folder that was ordered and is not in the store."""
        errors = {}
        for run in self.runs:
            kind = ExecubenchError if run.state == "void" else EvidenceError
            for folder in self._missing(run):
                errors[folder] = kind(self.faults.get(run.name) or why_incomplete(run))
        return errors

    def result_of(self, unit: WorkUnit) -> UnitResult | None:
        """Return what the runs gave for a unit of work. None if none of them held it."""
        for run in self.runs:
            for shard in run.claims:
                if shard.work == unit.key and shard.replicate == unit.replicate:
                    return UnitResult(shard.folder, self.errors().get(shard.folder))
        return None

    def _missing(self, run: PaidRun) -> list[str]:
        """List the folders that are not on this machine. The pull has fetched all that the store has."""
        return [shard.folder for shard in run.claims if not (self.store.root / shard.folder).exists()]
