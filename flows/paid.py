"""The chain of tasks that every flow with paid work shares: reserve, then upload, schedule, wait and pull each run."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from prefect.client.schemas.objects import FlowRun
from prefect.runtime import flow_run

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.reservation import Reservation
from execubench.devicefarm.budget.work import PaidWork
from execubench.devicefarm.rehearsal.server import rehearsal
from execubench.devicefarm.runs.campaign import Campaign, ReservedRuns
from execubench.devicefarm.runs.farm_run import FarmRun
from execubench.devicefarm.runs.pulled import PulledRuns
from execubench.devicefarm.runs.reconcile import stop_runs_of
from execubench.devicefarm.runs.session import LedgerSession, farm_session
from execubench.errors import in_words
from execubench.flows.parallel import in_parallel
from execubench.schemas.farm import PaidRun
from execubench.schemas.plan import FarmSettings
from execubench.store.base import Store
from execubench.store.opening import open_store
from execubench.tasks.budget import NO_CEILING, reserve_minutes
from execubench.tasks.farm import adopt_runs, pull_artifacts, schedule_run, upload_package, wait_for_run
from execubench.tasks.paid_runs import PaidRunsTable
from execubench.tasks.stage import retried_after

log = logging.getLogger(__name__)

# A rehearsal's runs queue for its one device.
LONGEST_QUEUE = 1440


@contextmanager
def site_for(rehearse_on: str | None, devices: Sequence[str], store: Store) -> Iterator[Site]:
    if rehearse_on:
        with rehearsal(rehearse_on, devices, store.root) as (site, _):
            yield site
    else:
        yield Site.from_environment()


def campaign_of(
    works: Sequence[PaidWork], site: Site, store: Store, settings: FarmSettings, ceiling: float | None, rehearsing: bool
) -> Campaign:
    if rehearsing:
        settings = settings.model_copy(update={"max_queue_minutes": LONGEST_QUEUE})
    return Campaign(site, store, works, settings, NO_CEILING if rehearsing and ceiling is None else ceiling)


@contextmanager
def reserved(campaign: Campaign) -> Iterator[ReservedRuns]:
    """Collect what earlier attempts left, and reserve the rest. Leaving the block stops every run that still goes."""
    if not campaign.works:
        yield ReservedRuns(Reservation([], [], 0), [])
        return
    # A worker knows only the root flow run, and calls the hooks for that.
    with farm_session(campaign.site, campaign.store, flow_run.get_root_flow_run_id()) as session:
        if earlier := campaign.earlier_runs():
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


def stop_paid_runs(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """Stop a flow run's paid runs. A worker calls this after it has killed the flow, so it reads the ledger."""
    store = open_store(flow_run.parameters.get("store") or Path("execubench-store"))
    stop_runs_of(str(flow_run.id), Site.from_environment(), store)


HOOKS: dict[str, Any] = {"on_cancellation": [stop_paid_runs], "on_crashed": [stop_paid_runs]}
