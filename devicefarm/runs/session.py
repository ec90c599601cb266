"""A process's time in the ledger: it signs in, and leaves no paid run going when it ends."""

import logging
import secrets
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from execubench.devicefarm.aws.api import Farm
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import LedgerFile, amend, forget_ended_rehearsals, release_unwatched
from execubench.devicefarm.runs.steps import RunSteps
from execubench.errors import ExecubenchError
from execubench.schemas.farm import Ledger, PaidRun, Worker
from execubench.store.base import Store
from execubench.store.workers import beating, this_worker

log = logging.getLogger(__name__)

# Prefect kills a cancelled flow after 30 s.
LOOK_FOR_S = 15


@dataclass(frozen=True)
class LedgerSession:
    steps: RunSteps
    worker: Worker

    def watch(self, ledger: Ledger, names: Iterable[str] = ()) -> None:
        """Note in the ledger that this process is alive, and waits for these runs too. Call it within an update."""
        earlier = ledger.workers.get(self.steps.worker, self.worker).runs
        runs = list(dict.fromkeys([*earlier, *names]))
        ledger.workers[self.steps.worker] = self.worker.model_copy(update={"seen": datetime.now(UTC), "runs": runs})

    def let_go(self) -> None:
        """Disown every open run, so that whatever ends this process next does not stop one that was meant to go on."""

        def disown(ledger: Ledger) -> None:
            for run in list(ledger.runs.values()):
                if run.owner == self.steps.worker and run.is_open:
                    amend(ledger, run.name, owner=None)

        self.steps.ledger_file.update(disown)


@contextmanager
def farm_session(site: Site, store: Store, flow_run: str | None = None) -> Iterator[LedgerSession]:
    steps = RunSteps(Farm(site), LedgerFile(store, site.rehearsal), secrets.token_hex(8))
    session = LedgerSession(steps, this_worker(flow_run))

    def sign_in(ledger: Ledger) -> None:
        if site.rehearsal and site.project_arn:
            forget_ended_rehearsals(ledger, site.project_arn)
        session.watch(ledger)

    def sign_out(ledger: Ledger) -> None:
        ledger.workers.pop(steps.worker, None)
        release_unwatched(ledger)

    steps.ledger_file.update(sign_in)
    try:
        with beating(lambda: steps.ledger_file.update(session.watch)):
            yield session
    finally:
        with _undisturbed():
            steps.halt()
            runs = steps.ledger_file.read().runs.values()
            ours = [run for run in runs if run.owner == steps.worker]
            ours += [run for run in runs if run.owner is None and run.name in steps.abandoned]
            stop_runs(steps, ours, "execubench was cancelled or failed")
            steps.ledger_file.update(sign_out)


def stop_runs(steps: RunSteps, runs: Iterable[PaidRun], because: str) -> None:
    """Stop runs. One that can't be stopped does not keep the others going. Those that are known to exist come first."""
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
    """Ignore signals for the block. A second Ctrl-C must not cut the stopping short."""
    signals = (
        (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    )
    before = {each: signal.signal(each, signal.SIG_IGN) for each in signals}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
