"""The chains of tasks that flows share: from a unit of work to its sealed folder, and from those to a summary."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from prefect.client.schemas.objects import FlowRun

from execubench.errors import in_words
from execubench.plans.units import UnitResult, WorkUnit
from execubench.schemas.farm import LEDGER, REHEARSAL_LEDGER
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.summary import Summary
from execubench.store.base import Store
from execubench.store.opening import open_store
from execubench.tasks.analyse import grade, parse, summarise_run, validate
from execubench.tasks.run import Progress, run_harness, seal, show_as_cached

log = logging.getLogger(__name__)

U = TypeVar("U", bound=WorkUnit)


def measure_all(units: Sequence[U], store: Store, progress: Progress) -> Iterator[tuple[U, UnitResult]]:
    """Do units on local devices. One that another worker holds is passed over, and waited for at the end."""
    for wait in (False, True):
        passed_over = []
        for unit in units:
            result = _measure(unit, store, wait, progress.position)
            if result is None:
                passed_over.append(unit)
            else:
                progress.advance()
                yield unit, result
        units = passed_over


def _measure(unit: WorkUnit, store: Store, wait: bool, position: str) -> UnitResult | None:
    """Run and seal a unit, unless the store has it. Return None if it is passed over."""
    if stored := unit.stored_folder(store):
        log.info("%s %s: cached", position, unit.label)
        show_as_cached(unit.label)
        return _sealed(stored, store)
    log.info("%s %s: %s", position, unit.label, "waiting for another worker" if wait else unit.activity)
    folder = unit.new_folder()
    state = run_harness(unit, folder, store, wait, return_state=True)
    if state.is_completed():
        answering = state.result()
        if answering is None:
            return None
        folder = answering
    error = _logged_error(state.data)
    if (store.root / folder).exists():  # Work that failed is a result, once it is sealed.
        return _sealed(folder, store, error)
    return UnitResult(folder, error)


def _sealed(folder: str, store: Store, failure: BaseException | None = None) -> UnitResult:
    state = seal(folder, store, return_state=True)
    return UnitResult(folder, _logged_error(state.data), failure)


def _logged_error(result: object) -> BaseException | None:
    if isinstance(result, BaseException):
        log.warning("%s", in_words(result))
        return result
    return None


def analyse(grid: Grid, store: Store, problems: Mapping[str, str], data_dir: Path | None) -> Summary:
    """Summarise a grid's jobs. ``problems`` says, by job id, which are already known to be unusable, and why."""
    rejected = {}
    for job in grid.jobs:
        if problem := problems.get(job.job_id) or _analyse(job, store, data_dir):
            rejected[job.job_id] = problem
    return summarise_run(grid, store, rejected)


def _analyse(job: GridJob, store: Store, data_dir: Path | None) -> str | None:
    """Return why a job can't be used, if it can't."""
    try:
        parse(job.job_id, store, job.thresholds)
        validate(job.job_id, store, job.thresholds)
        grade(job.job_id, store, data_dir, job.thresholds)
    except Exception as error:  # noqa: BLE001
        return in_words(error)
    return None


def store_of_run(flow_run: FlowRun) -> Store:
    return open_store(flow_run.parameters.get("store", "execubench-store"))


def has_a_ledger(store: Store) -> bool:
    return bool(store.read_document(LEDGER) or store.read_document(REHEARSAL_LEDGER))


def stop_paid_runs(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """Stop a flow run's paid runs. A worker calls this after it has killed the flow, so it reads the ledger."""
    if has_a_ledger(store := store_of_run(flow_run)):
        from execubench.devicefarm.runs.reconcile import stop_runs_of

        stop_runs_of(str(flow_run.id), store)


HOOKS: dict[str, Any] = {"on_cancellation": [stop_paid_runs], "on_crashed": [stop_paid_runs]}
