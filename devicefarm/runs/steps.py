"""A process's session in the ledger, and the steps of a paid run.

Each step is written to the ledger, so a kill between any two loses nothing. No paid run is left going at the end.
"""

import logging
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from execubench.devicefarm.aws.api import BusyError, Farm, Json, NotFoundError, RefusedError
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import (
    LedgerFile,
    amend,
    forget_ended_rehearsals,
    live_workers,
    move,
    release_unwatched,
)
from execubench.devicefarm.pull import pull_run
from execubench.errors import ExecubenchError, TransientError
from execubench.schemas.farm import Ledger, PaidRun, Worker
from execubench.store.base import Store
from execubench.store.workers import beating, this_worker

log = logging.getLogger(__name__)

NOT_CREATED = "Device Farm gave no clear answer to ScheduleRun, and lists no such run. Run again to schedule it anew."
MAY_BE_RUNNING = "%s may still be running. %s Run `execubench devicefarm reconcile`."
# Prefect kills a cancelled flow after 30 s.
LOOK_FOR_S = 15


def age_s(run: PaidRun) -> float:
    return (datetime.now(UTC) - run.sent).total_seconds() if run.sent else 0.0


def going(ledger: Ledger) -> int:
    """Count the runs that are going.

    A run that nobody looks after may have ended long ago, and must not hold a place for ever.
    """
    live = live_workers(ledger)
    return sum(run.may_be_running and run.owner in live for run in ledger.runs.values())


@dataclass(frozen=True)
class RunSteps:
    farm: Farm
    ledger_file: LedgerFile
    worker: str
    abandoned: set[str] = field(default_factory=set)
    """Runs that this process has given up on. It tries once more to stop them as it ends."""
    unstopped: dict[str, PaidRun] = field(default_factory=dict)
    """Its runs that may be going. They are known here too, so that they can be stopped without the ledger."""
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    """Called once the session has stopped its runs."""
    _halted: threading.Event = field(default_factory=threading.Event)
    _sending: threading.Lock = field(default_factory=threading.Lock)

    def halt(self) -> None:
        """Let no thread send another run. Once this returns, the ledger has every run that may have been sent."""
        with self._sending:
            self._halted.set()

    def require_not_halted(self) -> None:
        if self._halted.is_set():
            raise ExecubenchError("execubench was cancelled or failed.")

    def pause(self) -> None:
        """Wait until the next poll, or until the process halts."""
        self._halted.wait(self.farm.site.patience.poll)

    def send(self, run: PaidRun, request: Json, concurrency: int, start_by: datetime | None) -> None:
        """Schedule a run. Only the process that moves a run from `reserved` to `sending` sends it."""
        uploads = [request["appArn"], request["test"]["testPackageArn"], request["test"]["testSpecArn"]]

        def begin(ledger: Ledger) -> bool:
            about = {"uploads": uploads, "project_arn": request["projectArn"], "sent": datetime.now(UTC)}
            about |= {"owner": self.worker, "start_by": start_by}
            return going(ledger) < concurrency and move(ledger, run.name, "send", **about)

        with self._sending:
            self.require_not_halted()
            if not self.ledger_file.update(begin):
                return
            self.unstopped[run.name] = run.model_copy(update={"project_arn": request["projectArn"]})
        try:
            arn = self.farm.schedule(request)["arn"]
        except BusyError:
            del self.unstopped[run.name]
            self.ledger_file.move(run.name, "throttle", owner=None, sent=None)
            raise
        except RefusedError as error:
            del self.unstopped[run.name]
            self.ledger_file.move(run.name, "void", sent=None, problems=[str(error)])
        except TransientError as error:
            log.warning("%s Looking for %s by its name.", error, run.name)
        else:
            self.unstopped[run.name] = run.model_copy(update={"arn": arn})
            self.ledger_file.move(run.name, "confirm", arn=arn)
            log.info("Scheduled %s, with a limit of %d minutes", run.name, run.timeout_minutes)

    def adopt(self, run: PaidRun) -> PaidRun:
        """Take over a run whose owner has gone."""

        def change(ledger: Ledger) -> PaidRun:
            if ledger.runs[run.name].owner not in live_workers(ledger):
                amend(ledger, run.name, owner=self.worker)
            return ledger.runs[run.name]

        run = self.ledger_file.update(change)
        if run.owner == self.worker and run.may_be_running:
            self.unstopped[run.name] = run
        return run

    def abandon(self, run: PaidRun) -> None:
        """Give up a run that is still open, so that it holds no place."""
        self.abandoned.add(run.name)
        self.ledger_file.amend(run.name, owner=None)

    def look_up(self, run: PaidRun) -> PaidRun:
        """Look for a run that may or may not exist, and record what is found."""
        overdue = age_s(run) > self.farm.site.patience.listing_lag  # Before the listing, which takes time.
        if found := self.farm.run_named(run.project_arn, run.name):
            return self.ledger_file.move(run.name, "confirm", arn=found["arn"], problems=[])
        if overdue:
            return self.ledger_file.move(run.name, "void", problems=[NOT_CREATED])
        # The thread that sends it may have had its answer by now.
        return self.ledger_file.read().runs.get(run.name, run)

    def poll(self, run: PaidRun) -> tuple[PaidRun, str]:
        """Return a run with its status in Device Farm. One that has ended is settled to what was metered."""
        try:
            found = self.farm.call("get_run", arn=run.arn)["run"]
        except NotFoundError:
            if age_s(run) < self.farm.site.patience.listing_lag or self._is_listed(run):
                return run, "PENDING"
            gone = ["Device Farm no longer has this run. Its worst case stays counted."]
            return self.ledger_file.move(run.name, "lose", problems=gone), "COMPLETED"
        if found.get("status") == "COMPLETED":
            self.unstopped.pop(run.name, None)
            run = self.ledger_file.move(
                run.name, "settle", result=found.get("result"), used_minutes=_used_minutes(found)
            )
        return run, str(found.get("status"))

    def stop(self, run: PaidRun, because: str) -> PaidRun:
        try:
            self.farm.call("stop_run", arn=run.arn)
        except RefusedError:
            if (polled := self.poll(run))[1] not in ("COMPLETED", "STOPPING"):
                raise
            return polled[0]
        self.unstopped.pop(run.name, None)
        log.warning("Stopped %s: %s", run.name, because)
        return self.ledger_file.amend(run.name, stopped_because=because)

    def pull(self, run: PaidRun, last_attempt: bool) -> PaidRun:
        """Pull a run, and close it.

        A run stays open while pulling again could give more, so that its work is not paid for twice.
        """
        assert run.arn
        try:
            report = pull_run(self.farm, run.arn, self.ledger_file.store, run.claims, last_attempt)
        except NotFoundError as error:
            if self._is_listed(run):
                raise TransientError(str(error)) from None
            return self.ledger_file.move(run.name, "pull", problems=["Device Farm no longer has this run."])
        problems = list(dict.fromkeys(report.missing.values()))
        if report.final:
            return self.ledger_file.move(run.name, "pull", problems=problems)
        return self.ledger_file.amend(run.name, problems=problems, owner=None)

    def _is_listed(self, run: PaidRun) -> bool:
        """Say whether Device Farm lists a run.

        Under another account's credentials a run is not found either, but then neither is its project.
        """
        try:
            return self.farm.run_named(run.project_arn, run.name) is not None
        except NotFoundError:
            raise RefusedError(
                f"These AWS credentials see neither {run.name} nor its project. Use those that scheduled it, or if the "
                f"project was deleted, run `execubench devicefarm reconcile --give-up {run.name}`."
            ) from None


def _used_minutes(run: Json) -> float | None:
    """Return a run's metered minutes.

    `total` is higher than what is charged. Where nothing is stated, the worst case stays counted.
    """
    minutes = run.get("deviceMinutes", {})
    if "metered" in minutes or "unmetered" in minutes:
        return float(minutes.get("metered", 0) + minutes.get("unmetered", 0))
    return 0.0 if run.get("totalJobs") == 0 else None


@dataclass(frozen=True)
class LedgerSession:
    steps: RunSteps
    worker: Worker

    def watch(self, ledger: Ledger, names: Iterable[str] = ()) -> None:
        """Note in the ledger that this process is there, and waits for these runs too. Call it within an update."""
        earlier = ledger.workers.get(self.steps.worker, self.worker).runs
        runs = list(dict.fromkeys([*earlier, *names]))
        ledger.workers[self.steps.worker] = self.worker.model_copy(update={"seen": datetime.now(UTC), "runs": runs})

    def beat(self) -> None:
        ledger_file = self.steps.ledger_file
        ledger_file.beat(self.steps.worker)
        if self.steps.worker not in ledger_file.read().workers:  # It was silent for so long that it was taken for dead.
            ledger_file.update(self.watch)

    def let_go(self) -> None:
        """Disown every open run, so that whatever ends this process next does not stop one that was meant to go on."""

        def disown(ledger: Ledger) -> None:
            for run in list(ledger.runs.values()):
                if run.owner == self.steps.worker and run.is_open:
                    amend(ledger, run.name, owner=None)

        self.steps.unstopped.clear()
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
        with beating(session.beat):
            yield session
    finally:
        with _undisturbed():
            steps.halt()
            try:
                runs = steps.ledger_file.read().runs.values()
                ours = [run for run in runs if run.owner == steps.worker]
                ours += [run for run in runs if run.owner is None and run.name in steps.abandoned]
                stop_runs(steps, ours, "execubench was cancelled or failed")
                steps.ledger_file.update(sign_out)
            except BaseException:
                _stop_without_the_ledger(steps)
                raise
            for call in steps.afterwards:
                call()


def _stop_without_the_ledger(steps: RunSteps) -> None:
    """Stop the runs that this process remembers. The ledger learns of it at the next `reconcile` or run."""
    for run in list(steps.unstopped.values()):
        try:
            if arn := run.arn or (steps.farm.run_named(run.project_arn, run.name) or {}).get("arn"):
                steps.farm.call("stop_run", arn=arn)
                log.warning("Stopped %s: the ledger is out of reach", run.name)
        except ExecubenchError as error:
            log.warning(MAY_BE_RUNNING, run.name, error)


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
            log.warning(MAY_BE_RUNNING, run.name, error)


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
