"""The main flow: from a plan to a report.

plan -> inventory -> grid -+-> local: run -> seal ------------------------------------------+-> parse -> validate
                           +-> paid:  gate -> reserve -> upload -> schedule -> wait -> pull +   -> grade -> summarise
                                                                                                -> report

Whatever goes wrong with one model, workload or job is written into the results, and the others go on.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path

from execubench.errors import IncompleteRunError
from execubench.flows.parameters import StoreAddress, data_folder, plan_run_name, setting
from execubench.flows.resilient import resilient_flow
from execubench.flows.units import HOOKS, analyse, measure_all
from execubench.pipeline.benchmark import PlannedRun, Round, Run, planned_run
from execubench.pipeline.outcome import Outcome
from execubench.plans.jobs import PlannedJob
from execubench.plans.load import load_plan
from execubench.report.results import write_grid
from execubench.schemas.plan import Plan
from execubench.store.opening import open_store
from execubench.tasks.inventory import PLANNING_TASKS
from execubench.tasks.report import report, show_dry_run
from execubench.tasks.run import Progress, show_as_cached

_planned_by_caller = ContextVar[PlannedRun | None]("planned_by_caller", default=None)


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
        plan: What to measure. As text, its YAML, a shipped plan's name or the worker's path of a plan file.
        store: The folder or s3:// address for raw files and results.
        data_dir: A folder with local dataset files.
        fresh: Measure one more replicate of what is already in the store.
        dry_run: Only work out the grid.
        rehearse_on: host or adb. That device plays the plan's Device Farm phones, and nothing is paid.
    """
    if planned := _planned_by_caller.get():
        outcome = _measure(planned)
    else:
        plan = load_plan(plan) if isinstance(plan, str) else plan
        given = (open_store(store), data_folder(data_dir), fresh, dry_run, rehearse_on)
        is_metered = plan.farm.billing == "metered"
        with planned_run(plan, *given, PLANNING_TASKS) as planned:
            outcome = show_dry_run(planned.preview(), is_metered) if dry_run else _measure(planned)
    if error := outcome.error():
        raise IncompleteRunError(outcome, error)
    return outcome


def measure_planned(planned: PlannedRun) -> Outcome:
    """Run the flow on a run that was planned before Prefect started."""
    with setting(_planned_by_caller, planned):
        return benchmark(
            planned.plan, planned.store.address, planned.data_dir, planned.fresh, False, planned.rehearse_on
        )


def _measure(planned: PlannedRun) -> Outcome:
    run = Run(planned)
    with Progress() as progress:
        for each in run.rounds():
            if each.campaign:
                _measure_with_paid_work(run, each, progress)
            else:
                _measure_locally(run, run.begin(each), progress)
        write_grid(run.grid, planned.store)  # With the work that no round could do.
        summary = analyse(run.grid, planned.store, run.problems, planned.data_dir)
        while further := run.further_jobs(summary):
            _measure_locally(run, further, progress)
            summary = analyse(run.grid, planned.store, run.problems, planned.data_dir)
        report(summary, planned.store)
    return run.outcome(summary)


def _measure_locally(run: Run, jobs: Sequence[PlannedJob], progress: Progress) -> None:
    progress.add(len(jobs))
    write_grid(run.grid, run.planned.store)
    for job, result in measure_all(jobs, run.planned.store, progress):
        run.add_result(job, result)


def _measure_with_paid_work(run: Run, round: Round, progress: Progress) -> None:
    from execubench.flows.paid import carry_out, reserved

    assert round.campaign
    with reserved(round.campaign) as booked:
        paid = round.builder.paid_entries(booked.reservation.runs)
        progress.add(sum(job.origin != "earlier" for job in paid))
        # Local jobs come first, so that no upload competes with them.
        _measure_locally(run, run.begin(round, booked.reservation.runs), progress)
        for job in (job for job in paid if job.origin == "cached"):
            show_as_cached(job.label)
            progress.advance()
        pulled = carry_out(booked.runs, run.planned.store, progress.advance)
    run.add_pulled(pulled, booked.reservation.unsent_minutes)
