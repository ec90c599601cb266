"""The main flow: from a plan to a report.

Whatever goes wrong with one model, workload or job is written into the results, and the others go on.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from prefect import flow

from execubench.devicefarm.campaign import Campaign, Underway, grid_jobs
from execubench.devicefarm.work import JobWork, job_works
from execubench.errors import ExecubenchError, in_words
from execubench.flows.paid import HOOKS, booked, campaign_of, site_for
from execubench.flows.parameters import StoreAddress, data_folder, plan_run_name
from execubench.plans.assembly import Steps, assemble
from execubench.plans.grid import GridBuilder, PlannedJob
from execubench.plans.load import checked_plan, load_plan
from execubench.plans.outcome import Outcome
from execubench.plans.tracks import all_devices
from execubench.report.results import write_grid
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.plan import Plan
from execubench.store.local import Store
from execubench.store.opening import open_store
from execubench.tasks.analyse import grade, parse, summarise_run, validate
from execubench.tasks.budget import budget_gate
from execubench.tasks.farm import remote_job
from execubench.tasks.inventory import inventory, prepare_device, select_rows
from execubench.tasks.progress import Progress
from execubench.tasks.report import report
from execubench.tasks.run import run_harness, seal_raw

log = logging.getLogger(__name__)

Problems = dict[str, str | None]
"""By job id, why a job can't be used."""


class IncompleteRunError(ExecubenchError):
    """Marks the flow run as failed. The results of the other jobs are written all the same."""

    def __init__(self, outcome: Outcome, cause: ExecubenchError) -> None:
        super().__init__(str(cause))
        self.outcome = outcome
        self.exit_code = cause.exit_code


@flow(name="benchmark", flow_run_name=plan_run_name, persist_result=False, **HOOKS)
def benchmark(
    plan: Plan | str,
    store: StoreAddress,
    data_dir: Path | None = None,
    fresh: bool = False,
    dry_run: bool = False,
    rehearse_on: str | None = None,
) -> Outcome:
    """Measure a plan, and report on it.

    Args:
        plan: What to measure. As text, a shipped plan's name or the worker's path of a plan file.
        store: The folder or s3:// address for raw files and results.
        data_dir: A folder with local dataset files.
        fresh: Measure one more replicate of what is already in the store.
        dry_run: Only work out the grid.
        rehearse_on: host or adb. That device plays the plan's Device Farm phones, and nothing is paid.
    """
    data_dir = data_folder(data_dir)
    plan, place = checked_plan(load_plan(plan) if isinstance(plan, str) else plan), open_store(store)
    with site_for(rehearse_on, all_devices(plan), place) as site:
        steps = Steps(lambda name, track: prepare_device(name, track, site), inventory, select_rows)
        builder = assemble(plan, place, fresh, data_dir, steps)
        works = job_works(builder.wanted, place, fresh)
        campaign = campaign_of(works, site, place, plan.farm, plan.max_device_minutes, bool(rehearse_on))
        if dry_run:
            booking = campaign.preview()
            outcome = Outcome(builder.finish(grid_jobs(works, booking))[0], place, booking.unsent_minutes)
        else:
            outcome = _carry_out(builder, works, campaign, data_dir)
    if error := outcome.error():
        raise IncompleteRunError(outcome, error)
    return outcome


def _carry_out(builder: GridBuilder, works: Sequence[JobWork], campaign: Campaign, data_dir: Path | None) -> Outcome:
    store, minutes = builder.store, budget_gate(campaign)
    with ExitStack() as stack:
        underway = stack.enter_context(booked(campaign)) if works else None
        paid = grid_jobs(works, underway.booking) if underway else []
        grid, local = builder.finish(paid)
        write_grid(grid, store)
        progress = Progress(len(local) + sum(job.origin == "new" for job in paid))
        # Jobs at hand come first, so that no upload competes with them.
        grid, problems = _measure_all(grid, local, store, progress)
        problems |= _await_paid(paid, underway, progress) if underway else {}
        spent, shortfall = (underway.used_minutes(), bool(underway.shortfalls())) if underway else (0, False)
    summary = summarise_run(grid, store, _analyse_all(grid, store, problems, data_dir))
    report(summary, store)
    return Outcome(grid, store, minutes, summary, spent, shortfall)


def _measure_all(grid: Grid, jobs: Sequence[PlannedJob], store: Store, progress: Progress) -> tuple[Grid, Problems]:
    """A job that another worker is measuring is passed over and waited for at the end. The grid then names it."""
    problems, entries, queue = Problems(), {job.job_id: job for job in grid.jobs}, [(job, False) for job in jobs]
    for job, wait in queue:
        entry, rows = job.entry, sum(len(each.rows) for each in job.spec.workloads)
        doing = (
            "cached" if entry.origin != "new" else "waiting for another worker" if wait else f"measuring {rows} rows"
        )
        log.info(
            "%s %s of %s, replicate %d: %s", progress.position, entry.workload, entry.model, entry.replicate, doing
        )
        state = run_harness(job, store, wait, return_state=True)
        failure, job_id = _failure(state.data), state.result() if state.is_completed() else entry.job_id
        if job_id is None:
            assert not wait, "a job that is waited for has an answer"
            queue.append((job, True))
            continue
        if job_id != entry.job_id:
            entries[entry.job_id] = entry.model_copy(update={"job_id": job_id, "origin": "cached"})
            write_grid(grid := grid.model_copy(update={"jobs": list(entries.values())}), store)
        if store.raw(job_id).exists():
            failure = _failure(seal_raw(job_id, store, return_state=True).data)
        problems[job_id] = failure
        progress.advance()
    return grid, problems


def _await_paid(jobs: Sequence[GridJob], underway: Underway, progress: Progress) -> Problems:
    problems = Problems()
    for job in (job for job in jobs if job.origin == "new"):
        label = f"{job.workload} of {job.model} on {job.device}, replicate {job.replicate}"
        problems[job.job_id] = _failure(remote_job(underway, f"raw/{job.job_id}", label, return_state=True).data)
        underway.require_contact()
        progress.advance()
    return problems


def _failure(result: object) -> str | None:
    if isinstance(result, BaseException):
        log.warning("%s", in_words(result))
        return in_words(result)
    return None


def _analyse_all(grid: Grid, store: Store, known: Problems, data_dir: Path | None) -> dict[str, str]:
    problems = {job.job_id: known.get(job.job_id) or _analyse(job.job_id, store, data_dir) for job in grid.jobs}
    return {job_id: problem for job_id, problem in problems.items() if problem}


def _analyse(job_id: str, store: Store, data_dir: Path | None) -> str | None:
    try:
        parse(job_id, store)
        validate(job_id, store)
        grade(job_id, store, data_dir)
    except Exception as error:  # noqa: BLE001
        return in_words(error)
    return None
