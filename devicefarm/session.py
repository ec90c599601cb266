"""A process's time in the ledger: it signs in, books, and leaves no paid run going when it ends."""

import logging
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from execubench.devicefarm.api import Farm
from execubench.devicefarm.booking import Booking, require_within, work_out
from execubench.devicefarm.ledger import LedgerBook, release_unwatched
from execubench.devicefarm.site import Site
from execubench.devicefarm.steps import Steps
from execubench.devicefarm.work import Work
from execubench.errors import ExecubenchError
from execubench.schemas.farm import Ledger, PaidRun, Worker
from execubench.store.local import Store
from execubench.store.workers import beating, this_worker

log = logging.getLogger(__name__)

# Prefect kills a cancelled flow after 30 s.
LOOK_FOR_S = 15


@dataclass(frozen=True)
class Session:
    steps: Steps
    worker: Worker

    def watch(self, ledger: Ledger, names: Iterable[str] = ()) -> None:
        """Within an update: say that this process is alive, and waits for these runs too."""
        earlier = ledger.workers.get(self.steps.worker, self.worker).runs
        runs = list(dict.fromkeys([*earlier, *names]))
        ledger.workers[self.steps.worker] = self.worker.model_copy(update={"seen": datetime.now(UTC), "runs": runs})

    def book(self, works: Sequence[Work], campaign: str | None, gate: Callable[[Booking], None]) -> Booking:
        def reserve(ledger: Ledger) -> Booking:
            gate(booking := work_out(ledger, works, self.steps.farm.site, campaign))
            ledger.runs.update({run.name: run for run in booking.new})
            self.watch(ledger, (run.name for run in booking.runs))
            return booking

        return self.steps.book.update(reserve)


def within(ceiling: float | None) -> Callable[[Booking], None]:
    return lambda booking: require_within(booking, ceiling)


@contextmanager
def farm_session(site: Site, store: Store, flow_run: str | None = None) -> Iterator[Session]:
    steps = Steps(Farm(site), LedgerBook(store, site.rehearsal), secrets.token_hex(8))
    session = Session(steps, this_worker(flow_run))

    def sign_out(ledger: Ledger) -> None:
        ledger.workers.pop(steps.worker, None)
        release_unwatched(ledger)

    steps.book.update(session.watch)
    try:
        with beating(lambda: steps.book.update(session.watch)):
            yield session
    finally:
        with _undisturbed():
            ours = [run for run in steps.book.read().runs.values() if run.owner == steps.worker]
            stop_runs(steps, ours, "execubench was cancelled or failed")
            steps.book.update(sign_out)


def stop_runs(steps: Steps, runs: Iterable[PaidRun], because: str) -> None:
    """One that can't be stopped does not keep the others going. Those that are known to exist come first."""
    deadline = time.monotonic() + LOOK_FOR_S
    for run in sorted((run for run in runs if run.may_be_running), key=lambda run: run.state == "sending"):
        try:
            while run.state == "sending" and (run := steps.look_up(run)).state == "sending":
                if time.monotonic() > deadline:
                    raise ExecubenchError("It is not listed yet.")
                time.sleep(steps.farm.site.patience.poll / 5)
            if run.state == "scheduled" and not run.stopped_because:
                steps.stop(run, because)
        except (ExecubenchError, OSError) as error:
            log.warning("%s may still be running. %s Run `execubench devicefarm reconcile`.", run.name, error)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A second Ctrl-C must not cut the stopping short."""
    signals = (
        (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    )
    before = {each: signal.signal(each, signal.SIG_IGN) for each in signals}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
