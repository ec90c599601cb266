"""Takes runs from `reserved` to `pulled`, a few at a time, and stops them if anything ends the process."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from execubench.devicefarm.dispatch import Dispatcher
from execubench.devicefarm.ledger import live_workers
from execubench.devicefarm.steps import Steps, age_s, going
from execubench.devicefarm.work import has_an_answer
from execubench.errors import ExecubenchError, TransientError
from execubench.schemas.farm import Ledger, PaidRun
from execubench.schemas.plan import FarmSettings
from execubench.store.raw import RawJob

log = logging.getLogger(__name__)

STARTED = ("PREPARING", "RUNNING", "STOPPING")
# Beyond a run's timeout: for set-up and teardown; and for a stop to take effect.
LATE_S, STOP_S = 15 * 60, 30 * 60
# So many paid runs in a row with no result mean that the rest would be wasted: of one model on one phone, or of any.
MAX_EMPTY_ALIKE, MAX_EMPTY = 3, 8


@dataclass
class Driver:
    steps: Steps
    names: Sequence[str]
    dispatcher: Dispatcher | None = None
    settings: FarmSettings = field(default_factory=FarmSettings)
    left: dict[str, str] = field(default_factory=dict)
    """Runs that stay open, and why this process has given up on them."""
    failure: Exception | None = None
    """What ended a wait. It concerns every run, and not only the one that was waited for."""
    _started: dict[str, float] = field(default_factory=dict)
    _failing_since: dict[str, float] = field(default_factory=dict)
    _empty: Counter[str] = field(default_factory=Counter)

    def wait_for(self, name: str, between: Callable[[], None] = lambda: None) -> PaidRun:
        """All the runs move on meanwhile."""
        while (run := self.steps.book.read().runs[name]).is_open and name not in self.left:
            between()
            try:
                if not self._step():
                    time.sleep(self.steps.farm.site.patience.poll)
            except Exception as error:
                self.failure = error
                raise
        return run

    def _step(self) -> bool:
        """Whether any run changed its state."""
        ledger = before = self.steps.book.read()
        full = going(ledger) >= self.settings.concurrency
        for name in self.names:
            run = ledger.runs[name]
            if (
                run.is_open
                and name not in self.left
                and (not full if run.state == "reserved" else self._is_ours(run, ledger))
            ):
                answered, ledger = self._try(run), self.steps.book.read()
                full = not answered or going(ledger) >= self.settings.concurrency
        return any(ledger.runs[name].state != before.runs[name].state for name in self.names)

    def _is_ours(self, run: PaidRun, ledger: Ledger) -> bool:
        return run.owner == self.steps.worker or run.owner not in live_workers(ledger)

    def _try(self, run: PaidRun) -> bool:
        try:
            if run.state == "reserved":
                self._send(run)
            else:
                self._advance(run if run.owner == self.steps.worker else self.steps.adopt(run))
            self._failing_since.pop(run.name, None)
        except TransientError as error:
            since = self._failing_since.setdefault(run.name, time.monotonic())
            if time.monotonic() - since > self.steps.farm.site.patience.outage:
                raise ExecubenchError(f"{error} That has gone on for too long. Run again later.") from None
            log.warning("%s", error)
            time.sleep(self.steps.farm.site.patience.poll)
            return False
        return True

    def _send(self, run: PaidRun) -> None:
        if not (self.dispatcher and self.dispatcher.can_send(run)):
            self.left[run.name] = "Another plan has reserved this work. Run again once that has ended."
            return
        try:
            if self._empty[_kind(run)] >= MAX_EMPTY_ALIKE or self._empty[""] >= MAX_EMPTY:
                raise ExecubenchError("It was not sent, since several paid runs in a row gave nothing.")
            request = self.dispatcher.request(run)
        except TransientError:
            raise
        except ExecubenchError as error:
            self.steps.book.amend(run.name, "reserved", state="void", problems=[str(error)])
        else:
            self.steps.send(run, request, self.settings.concurrency)

    def _advance(self, run: PaidRun) -> None:
        if run.owner != self.steps.worker:
            return
        if run.state == "sending":
            run = self.steps.look_up(run)
        if run.state == "scheduled":
            run = self._watch(*self.steps.poll(run))
        if run.state == "settled":
            self._note(self.steps.pull(run))

    def _watch(self, run: PaidRun, status: str) -> PaidRun:
        if run.state != "scheduled":
            return run
        limit_s, queue_s = 60 * run.timeout_minutes + LATE_S, 60 * self.settings.max_queue_minutes
        running_s = time.monotonic() - self._started.setdefault(run.name, time.monotonic()) if status in STARTED else 0
        if run.stopped_because:
            if time.monotonic() - self._started.setdefault(f"stop {run.name}", time.monotonic()) > STOP_S:
                self.left[run.name] = "It was stopped, and has not ended. Run `execubench devicefarm reconcile` later."
                return self.steps.book.amend(run.name, owner=None)  # So that it holds no place.
        elif running_s > limit_s or age_s(run) > queue_s + limit_s:
            return self.steps.stop(run, "it ran far past its timeout")
        elif run.name not in self._started and age_s(run) > queue_s:
            return self.steps.stop(run, f"it got no device in {self.settings.max_queue_minutes} minutes")
        return run

    def _note(self, run: PaidRun) -> None:
        root = self.steps.book.store.root
        kept = sum((root / claim.folder).exists() for claim in run.claims)
        useful = any(_has_a_result(root / claim.folder) for claim in run.claims)
        for kind in ("", _kind(run)) if run.minutes else ():
            self._empty[kind] = 0 if useful else self._empty[kind] + 1
        log.info(
            "%s ended %s after %.1f paid minutes, and gave %d of %d folders",
            *(run.name, run.result, run.minutes, kept, len(run.claims)),
        )
        if run.is_open:
            self.left[run.name] = (
                f"{' '.join(run.problems)} Running again pulls it again. To pay for its work anew instead, run "
                f"`execubench devicefarm reconcile --give-up {run.name}`."
            )


def _kind(run: PaidRun) -> str:
    """Its name without the random end gives its model and phone."""
    return run.name.rpartition("-")[0]


def _has_a_result(folder: Path) -> bool:
    if folder.parent.name == "comparisons":
        return any(has_an_answer(RawJob(launch)) for launch in folder.glob("*/"))
    return folder.exists() and (folder.parent.name != "raw" or has_an_answer(RawJob(folder)))
