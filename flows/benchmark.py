"""The main flow: from a plan to a report.

Whatever goes wrong with one model, workload or job is written into the results, and the others go on.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from execubench.devicefarm.budget.work import PaidJob, paid_jobs
from execubench.devicefarm.runs.campaign import Campaign, grid_jobs
from execubench.execution.outcome import Outcome
from execubench.flows.analysis import analyse
from execubench.flows.paid import HOOKS, campaign_of, site_for
from execubench.flows.parameters import StoreAddress, data_folder, plan_run_name
from execubench.flows.resilient import IncompleteRunError, resilient_flow
from execubench.flows.rounds import Rounds, round_of
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.grid import GridBuilder
from execubench.plans.load import checked_plan, load_plan
from execubench.plans.precision import further_jobs
from execubench.plans.sharing import QualitySharing
from execubench.plans.tracks import all_devices
from execubench.schemas.plan import Plan
from execubench.store.opening import open_store
from execubench.tasks.inventory import inventory_or_pin, prepare_device, select_rows
from execubench.tasks.progress import Progress
from execubench.tasks.report import report, show_dry_run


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
        steps = PlanningSteps(lambda name, track: prepare_device(name, track, site), inventory_or_pin, select_rows)
        builder = assemble(plan, opened, fresh, data_dir, steps, dry_run)
        works = paid_jobs(builder.job_plans, opened, fresh)
        sharing = QualitySharing(builder.shareable, builder.fingerprints, opened, data_dir)
        campaign = campaign_of(works, site, opened, plan.farm, plan.max_device_minutes, bool(rehearse_on))
        campaign = replace(campaign, related=sharing.keys())
        if dry_run:
            outcome = _preview(builder, works, sharing, campaign)
            show_dry_run(outcome)
        else:
            with Progress() as progress:
                outcome = _run(Rounds(opened, progress), builder, works, sharing, campaign, data_dir)
    if error := outcome.error():
        raise IncompleteRunError(outcome, error)
    return outcome


def _preview(builder: GridBuilder, works: Sequence[PaidJob], sharing: QualitySharing, campaign: Campaign) -> Outcome:
    reservation = campaign.preview()
    grid, _ = builder.finish(grid_jobs(works, reservation))
    outcome = Outcome(grid, builder.store, reservation.unsent_minutes, blockers=list(dict.fromkeys(builder.blockers)))
    if not sharing.plans:
        return outcome
    later, later_works = round_of(sharing.decide(hopefully=True).plans, builder)
    shared = replace(campaign, works=later_works).preview()
    unshared = replace(campaign, works=round_of(sharing.plans, builder)[1]).preview()
    later_grid, _ = later.finish(grid_jobs(later_works, shared))
    return replace(
        outcome,
        grid=grid.model_copy(update={"jobs": [*grid.jobs, *later_grid.jobs]}),
        device_minutes=reservation.unsent_minutes + shared.unsent_minutes,
        unshared_minutes=reservation.unsent_minutes + unshared.unsent_minutes,
    )


def _run(
    rounds: Rounds,
    builder: GridBuilder,
    works: Sequence[PaidJob],
    sharing: QualitySharing,
    campaign: Campaign,
    data_dir: Path | None,
) -> Outcome:
    store = builder.store
    rounds.run(builder, works, campaign)
    if sharing.plans:
        rounds.run_shared(sharing, builder, campaign)
    summary = analyse(rounds.grid, store, rounds.problems, data_dir)
    while further := further_jobs(rounds.grid, summary, rounds.local):
        rounds.run_further(further)
        summary = analyse(rounds.grid, store, rounds.problems, data_dir)
    report(summary, store)
    return Outcome(rounds.grid, store, rounds.worst_minutes, summary, rounds.used_minutes, rounds.shortfall)
