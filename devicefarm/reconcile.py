"""Settles what a process that was killed has left in the ledger."""

import time
from collections.abc import Collection, Iterable, Sequence

from execubench.devicefarm.api import Farm, Json
from execubench.devicefarm.driver import Driver
from execubench.devicefarm.ledger import LedgerBook, alter, live_workers, release_unwatched
from execubench.devicefarm.session import Session, farm_session, stop_runs
from execubench.devicefarm.site import Site
from execubench.devicefarm.steps import Steps, age_s
from execubench.errors import ExecubenchError, choices_hint
from execubench.schemas.farm import Ledger, PaidRun
from execubench.store.local import Store

# A run can queue for a day, so one that was taken not to exist is looked for that long.
DOUBT_S = 26 * 3600


def reconcile(site: Site, store: Store, leave_running: bool = False, give_up: Sequence[str] = ()) -> list[PaidRun]:
    """Stop, settle and pull every run that no live process looks after. Gives the runs that it touched."""
    with farm_session(site, store) as session:
        book = session.steps.book
        _give_up(session.steps, give_up)
        book.update(release_unwatched)
        runs = catch_up(session, list(book.read().runs), stop=not leave_running)
        return runs + [book.read().runs[name] for name in give_up]


def statement(runs: Sequence[PaidRun], site: Site, store: Store) -> Json:
    """Without ARNs, which hold the account's number."""
    every = LedgerBook(store, site.rehearsal).read().runs.values()
    return {
        "runs": [
            run.model_dump(include={"name", "state", "result", "problems"}) | {"minutes": run.minutes} for run in runs
        ],
        "used_minutes": sum(run.minutes for run in every if run.state in ("settled", "pulled")),
        "reserved_minutes": sum(run.minutes for run in every if run.state not in ("settled", "pulled")),
    }


def catch_up(session: Session, names: Collection[str], stop: bool) -> list[PaidRun]:
    """Of these runs, collect the orphans that have ended or were stopped. Others go on, unless ``stop``."""
    steps = session.steps

    def let_go(ledger: Ledger) -> None:
        """Whatever ends this process next, it must not stop a run that was meant to go on."""
        for name in [run.name for run in ledger.runs.values() if run.owner == steps.worker and run.is_open]:
            alter(ledger, name, owner=None)

    try:
        return _collect(session, names, stop)
    finally:
        steps.book.update(let_go)


def _collect(session: Session, names: Collection[str], stop: bool) -> list[PaidRun]:
    steps = session.steps
    found = [*_late_arrivals(steps, names), *(steps.adopt(run) for run in _orphans(steps.book.read(), names))]
    ours = {run.name: run for run in found if run.owner == steps.worker}
    steps.book.update(lambda ledger: session.watch(ledger, ours))
    if stop:
        stop_runs(steps, ours.values(), "the process that scheduled it has gone")
    ending = [name for name in ours if _is_ending(steps, name, stop)]
    driver = Driver(steps, ending)
    for name in ending:
        driver.wait_for(name)
    return [steps.book.read().runs[name] for name in ours]


def stop_runs_of(flow_run: str, site: Site, store: Store) -> None:
    """For Prefect's hooks, which may run in another process than the flow did."""
    steps = Steps(Farm(site), LedgerBook(store, site.rehearsal), "-")
    ledger = steps.book.read()
    owners = {name for name, worker in ledger.workers.items() if worker.flow_run == flow_run}
    stop_runs(steps, (run for run in ledger.runs.values() if run.owner in owners), "its flow run has ended")


def _orphans(ledger: Ledger, names: Collection[str]) -> list[PaidRun]:
    live, runs = live_workers(ledger), (ledger.runs[name] for name in names if name in ledger.runs)
    return [run for run in runs if run.is_open and run.state != "reserved" and run.owner not in live]


def _late_arrivals(steps: Steps, names: Collection[str]) -> Iterable[PaidRun]:
    """Their work may have been booked again since, so they are stopped."""
    for run in steps.book.read().runs.values():
        doubtful = run.name in names and run.state == "void" and run.sent and age_s(run) < DOUBT_S
        if doubtful and (run := steps.look_up(run)).state == "scheduled":
            steps.stop(run, "it appeared after it had been given up")
            yield steps.adopt(run)


def _is_ending(steps: Steps, name: str, stop: bool) -> bool:
    run = steps.book.read().runs[name]
    if run.state == "sending":
        while (run := steps.look_up(run)).state == "sending":  # It is given up once it is overdue.
            time.sleep(steps.farm.site.patience.poll)
        if stop:
            stop_runs(steps, [run], "the process that scheduled it has gone")
    if run.state == "scheduled":
        run = steps.poll(run)[0]
    return run.state == "settled" or (run.state == "scheduled" and (stop or bool(run.stopped_because)))


def _give_up(steps: Steps, names: Sequence[str]) -> None:
    ledger = steps.book.read()
    stuck = [run.name for run in _orphans(ledger, ledger.runs) if run.arn]
    for name in names:
        if name not in stuck:
            hint = choices_hint(name, stuck) if stuck else "There is none."
            raise ExecubenchError(f"{name} is no open run that was left behind. {hint}")
        stop_runs(steps, [ledger.runs[name]], "it was given up")
        steps.book.amend(name, state="pulled", problems=["It was given up."])
