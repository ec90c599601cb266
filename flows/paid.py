"""The chains of tasks of paid work: gate and reserve, then upload, schedule, wait and pull each run.

Probing a pool, pulling by hand and reconciling are made of the same, for the deployments and the command line.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from execubench.devicefarm.aws.site import Site, checked_arn
from execubench.devicefarm.budget.cost import History
from execubench.devicefarm.budget.ledger import LedgerFile, release_unwatched
from execubench.devicefarm.budget.reservation import priced
from execubench.devicefarm.pull import RunByArn
from execubench.devicefarm.runs.campaign import Campaign, ReservedRuns
from execubench.devicefarm.runs.dispatch import CARRIER
from execubench.devicefarm.runs.farm_run import FarmRun, PulledRuns
from execubench.devicefarm.runs.probe import Probed, require_ceiling_for_a_probe
from execubench.devicefarm.runs.reconcile import give_up_runs, stop_runs_of
from execubench.devicefarm.runs.steps import LedgerSession, farm_session
from execubench.devices.registry import between_measurements
from execubench.errors import EvidenceError, ExecubenchError, in_words
from execubench.plans.units import PlannedProbe, UnitResult, WorkUnit
from execubench.schemas.farm import PaidRun, PullReport
from execubench.schemas.plan import FarmSettings
from execubench.store.base import Store
from execubench.tasks.budget import budget_gate, reserve_minutes
from execubench.tasks.farm import (
    PaidRunsTable,
    adopt_runs,
    list_pool,
    pull_artifacts,
    schedule_run,
    upload_package,
    wait_for_run,
)
from execubench.tasks.inventory import record_device
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.run import show_as_cached
from execubench.tasks.stage import retried_after

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

LOOK_EVERY_S = 5
WIND_DOWN_S = 2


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
    steps = runs[0].steps
    table = PaidRunsTable([run.name for run in runs], steps.ledger_file)
    steps.afterwards.append(table.show)

    def on_run_ended(run: FarmRun, fault: Exception | None) -> None:
        if fault:
            log.warning("%s: %s", run.name, in_words(fault))
            faults[run.name] = in_words(fault)
        table.show()
        if on_jobs_ended:
            on_jobs_ended(len(run.read().claims))

    in_parallel(partial(_run_tasks, table=table), runs, runs[0].settings.concurrency, on_run_ended, halt=steps.halt)
    ledger = steps.ledger_file.read()
    return PulledRuns(store, [ledger.runs[run.name] for run in runs], faults)


def _run_tasks(run: FarmRun, table: PaidRunsTable) -> Exception | None:
    """Chain one run's tasks, and return the fault that ended them, if any did."""
    delays_s = run.site.patience.retry_delays
    fault = None
    try:
        if run.needs_sending():
            dispatch = retried_after(upload_package, delays_s)(run)
            schedule_run(run, dispatch)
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


def in_parallel(
    work: Callable[[T], R], items: Sequence[T], limit: int, on_done: Callable[[T, R], None], halt: Callable[[], None]
) -> None:
    """Work on at most ``limit`` items at a time, in order, and call ``on_done`` for each in this thread.

    If anything ends the wait, ``halt`` tells the work to end. The threads are daemons, unlike those of a
    ThreadPoolExecutor or of Prefect's task runners, since Ctrl-C must not wait for an upload of gigabytes.
    """
    waiting = queue.SimpleQueue[T]()
    ended = queue.SimpleQueue[tuple[T, R] | BaseException]()
    for item in items:
        waiting.put(item)

    def take_turns() -> None:
        with suppress(queue.Empty):
            while True:
                item = waiting.get_nowait()
                try:
                    ended.put((item, work(item)))
                except BaseException as error:  # noqa: BLE001
                    ended.put(error)
                    return

    threads = [threading.Thread(target=copy_context().run, args=[take_turns], daemon=True) for _ in items[:limit]]
    try:
        for thread in threads:
            thread.start()
        for _ in items:
            outcome = _next_unless_cancelled(ended)
            if isinstance(outcome, BaseException):
                raise outcome
            on_done(*outcome)
    except BaseException:
        halt()
        deadline = time.monotonic() + WIND_DOWN_S
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - time.monotonic(), 0))
        raise


def _next_unless_cancelled(ended: queue.SimpleQueue[T]) -> T:
    """Wait for the next result.

    Prefect ends a cancelled flow only if a worker started it. Any other flow has to ask.
    """
    while True:
        if if_reachable(_is_cancelled):
            raise KeyboardInterrupt
        with suppress(queue.Empty):
            return ended.get(timeout=LOOK_EVERY_S)


def _is_cancelled() -> bool:
    context = FlowRunContext.get()
    if context is None or context.flow_run is None:
        return False
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(context.flow_run.id).state
    return state is not None and (state.is_cancelling() or state.is_cancelled())


def probe_pool(site: Site, pool_arn: str, store: Store, ceiling: float | None, carrier: Path | None = None) -> Probed:
    """Probe every phone of a pool. Each gets a run of its own, so a pool that grows can't pass the ceiling."""
    pool_arn = checked_arn(pool_arn, "devicepool")
    site.require_project()
    require_ceiling_for_a_probe(ceiling)
    pool = list_pool(site, pool_arn, store)
    probes = {phone: PlannedProbe.of_farm_phone(phone, site.rehearsal) for phone in pool.arns}
    works = [priced(probe, phone, History(store)) for phone, probe in probes.items()]
    device_arns = {phone.spelling: arn for phone, arn in pool.arns.items()}
    campaign = Campaign(site, store, works, FarmSettings(), ceiling, carrier or CARRIER, device_arns)
    with reserved(campaign) as reservation:
        pulled = carry_out(reservation.runs, store)
    records = []
    missing = {}
    for phone, probe in probes.items():
        try:
            records.append(record_device(paid_result(probe, pulled).require_folder(), store))
        except ExecubenchError as error:
            missing[phone.name] = str(error)
    return Probed(pool.catalogue, records, missing, pulled.used_minutes)


def pull_by_hand(site: Site, run_arn: str, store: Store) -> PullReport:
    """Pull any finished run, whether the store's ledger knows it or not."""
    run = RunByArn(site, checked_arn(run_arn, "run"), store)
    with between_measurements():
        return cast(PullReport, retried_after(pull_artifacts, site.patience.retry_delays)(run))


def reconcile_ledger(
    site: Site, store: Store, leave_running: bool = False, give_up: Sequence[str] = ()
) -> list[PaidRun]:
    """Stop, settle and pull every run that no live process looks after. Return the runs that it touched."""
    with farm_session(site, store) as session:
        ledger_file = session.steps.ledger_file
        give_up_runs(session.steps, give_up)
        ledger_file.update(release_unwatched)
        collected = collect_orphans(session, list(ledger_file.read().runs), stop=not leave_running)
        return collected + [ledger_file.read().runs[name] for name in give_up]


def reconcile_flow_run(site: Site, store: Store, flow_run_id: str) -> list[PaidRun]:
    """Stop, settle and pull what one flow run has left, and bring its table of paid runs up to date."""
    names = stop_runs_of(flow_run_id, store, only_dead=True)
    runs = reconcile_ledger(site, store, leave_running=True)
    if names:
        PaidRunsTable.of_flow_run(flow_run_id, names, LedgerFile(store, site.rehearsal)).show()
    return runs
