"""The main flow: from a plan to a report.

Whatever goes wrong with one model, workload or job is written into the results, and the others go on.
"""

from collections.abc import Sequence
from pathlib import Path

from execubench.devicefarm.budget.work import PaidJob, paid_jobs
from execubench.devicefarm.runs.campaign import Campaign, grid_jobs
from execubench.errors import in_words
from execubench.execution.outcome import Outcome
from execubench.flows.analysis import analyse
from execubench.flows.paid import HOOKS, campaign_of, carry_out, reserved, site_for
from execubench.flows.parameters import StoreAddress, data_folder, plan_run_name
from execubench.flows.resilient import IncompleteRunError, resilient_flow
from execubench.flows.units import measure_all
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.grid import GridBuilder, PlannedJob
from execubench.plans.load import checked_plan, load_plan
from execubench.plans.precision import further_jobs
from execubench.plans.tracks import all_devices
from execubench.report.results import write_grid
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.plan import Plan
from execubench.store.base import Store
from execubench.store.opening import open_store
from execubench.tasks.budget import budget_gate
from execubench.tasks.inventory import inventory, prepare_device, select_rows
from execubench.tasks.progress import Progress
from execubench.tasks.report import report
from execubench.tasks.run import show_as_cached

Problems = dict[str, str]
"""By job id, why a job can't be used."""


@resilient_flow(name="benchmark", flow_run_name=plan_run_name, **HOOKS)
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
    plan = checked_plan(load_plan(plan) if isinstance(plan, str) else plan)
    opened = open_store(store)
    with site_for(rehearse_on, all_devices(plan), opened) as site:
        steps = PlanningSteps(lambda name, track: prepare_device(name, track, site), inventory, select_rows)
        builder = assemble(plan, opened, fresh, data_dir, steps)
        works = paid_jobs(builder.job_plans, opened, fresh)
        campaign = campaign_of(works, site, opened, plan.farm, plan.max_device_minutes, bool(rehearse_on))
        if dry_run:
            reservation = campaign.preview()
            grid, _ = builder.finish(grid_jobs(works, reservation))
            outcome = Outcome(grid, opened, reservation.unsent_minutes)
        else:
            outcome = _run(builder, works, campaign, data_dir)
    if error := outcome.error():
        raise IncompleteRunError(outcome, error)
    return outcome


def _run(builder: GridBuilder, works: Sequence[PaidJob], campaign: Campaign, data_dir: Path | None) -> Outcome:
    store = builder.store
    worst_minutes = budget_gate(campaign)
    with reserved(campaign) as reserved_runs:
        paid = grid_jobs(works, reserved_runs.reservation)
        grid, local = builder.finish(paid)
        write_grid(grid, store)
        progress = Progress(len(local) + sum(job.origin != "earlier" for job in paid))
        # Local jobs come first, so that no upload competes with them.
        grid, problems = _measure_jobs(grid, local, store, progress)
        for job in (job for job in paid if job.origin == "cached"):
            show_as_cached(job.label)
            progress.advance()
        pulled = carry_out(reserved_runs.runs, store, progress.advance)
    for folder, error in pulled.errors().items():
        problems[folder.removeprefix("raw/")] = str(error)
    summary = analyse(grid, store, problems, data_dir)
    while further := further_jobs(grid, summary, local):
        local += further
        grid = grid.model_copy(update={"jobs": [*grid.jobs, *(job.entry for job in further)]})
        write_grid(grid, store)
        progress.add(len(further))
        grid, further_problems = _measure_jobs(grid, further, store, progress)
        problems |= further_problems
        summary = analyse(grid, store, problems, data_dir)
    report(summary, store)
    return Outcome(grid, store, worst_minutes, summary, pulled.used_minutes, pulled.shortfall)


def _measure_jobs(grid: Grid, jobs: Sequence[PlannedJob], store: Store, progress: Progress) -> tuple[Grid, Problems]:
    """Measure the local jobs. Return the grid as it turned out, and the jobs that can't be used."""
    problems = Problems()
    for job, result in measure_all(jobs, store, progress):
        job_id = Path(result.folder).name
        if job_id != job.entry.job_id:
            grid = _answered_by(job_id, job.entry, grid)
            write_grid(grid, store)
        if result.error:
            problems[job_id] = in_words(result.error)
    return grid, problems


def _answered_by(job_id: str, entry: GridJob, grid: Grid) -> Grid:
    """Return the grid with another worker's job in place of one of its own."""
    theirs = entry.model_copy(update={"job_id": job_id, "origin": "cached"})
    return grid.model_copy(update={"jobs": [theirs if job.job_id == entry.job_id else job for job in grid.jobs]})
