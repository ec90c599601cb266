"""The chain of tasks of all paid work: gate and reserve, then upload, schedule, wait and pull each run."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from execubench.devicefarm.runs.campaign import Campaign, ReservedRuns
from execubench.devicefarm.runs.farm_run import FarmRun, PulledRuns
from execubench.devicefarm.runs.steps import LedgerSession, farm_session
from execubench.errors import EvidenceError, in_words
from execubench.plans.units import UnitResult, WorkUnit
from execubench.schemas.farm import PaidRun
from execubench.store.base import Store
from execubench.tasks.budget import budget_gate, reserve_minutes
from execubench.tasks.farm import PaidRunsTable, adopt_runs, pull_artifacts, schedule_run, upload_package, wait_for_run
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
