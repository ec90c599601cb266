"""The chain of tasks of all paid work: gate and reserve, then upload, schedule, wait and pull each run."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from prefect.runtime import flow_run

from execubench.devicefarm.runs.campaign import Campaign, ReservedRuns
from execubench.devicefarm.runs.farm_run import FarmRun, PulledRuns
from execubench.devicefarm.runs.session import LedgerSession, farm_session
from execubench.errors import EvidenceError, in_words
from execubench.flows.parallel import in_parallel
from execubench.plans.units import UnitResult, WorkUnit
from execubench.schemas.farm import PaidRun
from execubench.store.base import Store
from execubench.tasks.budget import budget_gate, reserve_minutes
from execubench.tasks.farm import PaidRunsTable, adopt_runs, pull_artifacts, schedule_run, upload_package, wait_for_run
from execubench.tasks.run import show_as_cached
from execubench.tasks.stage import retried_after

log = logging.getLogger(__name__)


@contextmanager
def reserved(campaign: Campaign) -> Iterator[ReservedRuns]:
    """Pass the gate, collect what earlier attempts left, and reserve the rest.

    Leaving the block stops every run that still goes.
    """
    budget_gate(campaign)
    # A worker knows only the root flow run, and calls the hooks for that.
    with farm_session(campaign.site, campaign.store, flow_run.get_root_flow_run_id()) as session:
        if earlier := [run.name for run in campaign.earlier_runs()]:
            collect_orphans(session, earlier, stop=False)
        yield reserve_minutes(campaign, session)


def collect_orphans(session: LedgerSession, names: list[str], stop: bool) -> list[PaidRun]:
    """Pull the runs that a killed process left and that have ended. The others go on, unless ``stop``."""
    try:
        adopted = adopt_runs(session, names, stop)
        carry_out([FarmRun(name, session.steps) for name in adopted.ending], session.steps.ledger_file.store)
    finally:
        session.let_go()
    runs = session.steps.ledger_file.read().runs
    return [runs[name] for name in adopted.names]


def carry_out(runs: Sequence[FarmRun], store: Store, on_jobs_ended: Callable[[int], None] | None = None) -> PulledRuns:
    """Take each run through its tasks, as many at a time as the plan's concurrency allows."""
    if not runs:
        return PulledRuns(store)
    faults = {}
    table = PaidRunsTable(runs)

    def on_run_ended(run: FarmRun, fault: Exception | None) -> None:
        if fault:
            log.warning("%s: %s", run.name, in_words(fault))
            faults[run.name] = in_words(fault)
        table.show()
        if on_jobs_ended:
            on_jobs_ended(len(run.read().claims))

    steps = runs[0].steps
    in_parallel(partial(_run_tasks, table=table), runs, runs[0].settings.concurrency, on_run_ended, halt=steps.halt)
    ledger = steps.ledger_file.read()
    return PulledRuns(store, [ledger.runs[run.name] for run in runs], faults)


def _run_tasks(run: FarmRun, table: PaidRunsTable) -> Exception | None:
    """Chain one run's tasks, and return the fault that ended them, if any did."""
    delays_s = run.site.patience.retry_delays
    fault = None
    try:
        if run.needs_sending():
            request = retried_after(upload_package, delays_s)(run)
            schedule_run(run, request)
        table.show()
        wait_for_run(run)
        retried_after(pull_artifacts, delays_s)(run)
    except Exception as error:
        log.debug("A task of %s failed", run.name, exc_info=True)
        fault = error
    run.finish(fault)
    return fault


def paid_result(unit: WorkUnit, pulled: PulledRuns) -> UnitResult:
    """Return what a paid run gave for a unit. One that no run was reserved for was in the store already."""
    if result := pulled.result_of(unit):
        return result
    folder = unit.stored_folder(pulled.store)
    if folder is None:
        return UnitResult("", EvidenceError(f"The {unit.label} has left the store. Run again."))
    show_as_cached(unit.label)
    return UnitResult(folder)
