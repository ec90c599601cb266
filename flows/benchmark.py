"""The main flow: from a plan to a report.

Whatever goes wrong with one model, workload or job is written into the results, and the others go on.
"""

import logging
from pathlib import Path

from prefect import flow

from execubench.errors import ExecubenchError, in_words
from execubench.plans.budget import worst_case_minutes
from execubench.plans.grid import GridBuilder, PlannedJob
from execubench.plans.load import checked_plan
from execubench.plans.outcome import Outcome
from execubench.report.results import write_grid
from execubench.schemas.grid import Grid
from execubench.schemas.plan import ModelEntry, Plan
from execubench.store.local import Store
from execubench.tasks.analyse import grade, parse, summarise_run, validate
from execubench.tasks.budget import budget_gate
from execubench.tasks.inventory import inventory, prepare_device, select_rows
from execubench.tasks.report import report
from execubench.tasks.run import run_harness, seal_raw

log = logging.getLogger(__name__)


class IncompleteRunError(ExecubenchError):
    """Marks the flow run as failed. The results of the other jobs are written all the same."""

    def __init__(self, outcome: Outcome, cause: ExecubenchError) -> None:
        super().__init__(str(cause))
        self.outcome = outcome
        self.exit_code = cause.exit_code


@flow(name="benchmark", persist_result=False)
def benchmark(
    plan: Plan, store: Path, data_dir: Path | None = None, fresh: bool = False, dry_run: bool = False
) -> Outcome:
    """Measure a plan, and report on it.

    Args:
        plan: What to measure.
        store: The folder for raw files and results.
        data_dir: A folder with local dataset files.
        fresh: Measure one more replicate of what is already in the store.
        dry_run: Only work out the grid.
    """
    place = Store(Path(store).expanduser().absolute())
    grid, jobs = _grid(checked_plan(plan), place, fresh, data_dir)
    if dry_run:
        outcome = Outcome(grid, place, worst_case_minutes(jobs))
    else:
        minutes = budget_gate(jobs, plan.max_device_minutes)
        write_grid(grid, place)
        unstarted = {job.entry.job_id: _measure(job, place, f"[{n}/{len(jobs)}]") for n, job in enumerate(jobs, 1)}
        problems = {job.job_id: unstarted.get(job.job_id) or _analyse(job.job_id, place, data_dir) for job in grid.jobs}
        summary = summarise_run(grid, place, {job_id: problem for job_id, problem in problems.items() if problem})
        report(summary, place)
        outcome = Outcome(grid, place, minutes, summary)
    if error := outcome.error():
        raise IncompleteRunError(outcome, error)
    return outcome


def _grid(plan: Plan, store: Store, fresh: bool, data_dir: Path | None) -> tuple[Grid, list[PlannedJob]]:
    targets = [target for device in plan.devices for target in prepare_device(device, plan)]
    builder = GridBuilder(plan, store, fresh, targets)
    for entry in plan.models:
        _add_model(builder, entry, data_dir)
    return builder.finish()


def _add_model(builder: GridBuilder, entry: ModelEntry, data_dir: Path | None) -> None:
    plan = builder.plan
    try:
        model = builder.named(inventory(entry, builder.backends, builder.store.root))
    except Exception as error:  # noqa: BLE001
        for workload in plan.workloads:
            # Unlike a dataset, a model that can't be had is a failure.
            builder.add_gap(Path(entry.model).name or entry.model, workload.name, ExecubenchError(in_words(error)))
        return
    for workload in plan.workloads:
        try:
            builder.add_work(model, workload, select_rows(workload, model, plan.protocol.seed, data_dir))
        except Exception as error:  # noqa: BLE001
            builder.add_gap(model.identity.name, workload.name, error)


def _measure(job: PlannedJob, store: Store, position: str) -> str | None:
    """Why the job left no raw folder, if it left none."""
    entry = job.entry
    doing = (
        f"measuring {sum(len(each.rows) for each in job.spec.workloads)} rows" if entry.origin == "new" else "cached"
    )
    log.info("%s %s of %s, replicate %d: %s", position, entry.workload, entry.model, entry.replicate, doing)
    state = run_harness(job, store, return_state=True)
    failure = in_words(state.data) if isinstance(state.data, BaseException) else None
    if failure:
        log.warning("%s", failure)
    if not store.raw(entry.job_id).exists():
        return failure
    seal_raw(entry.job_id, store)
    return None


def _analyse(job_id: str, store: Store, data_dir: Path | None) -> str | None:
    """Why the job can't be used, if it can't."""
    try:
        parse(job_id, store)
        validate(job_id, store)
        grade(job_id, store, data_dir)
    except Exception as error:  # noqa: BLE001
        return in_words(error)
    return None
