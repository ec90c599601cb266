"""Runs a plan on this machine without Prefect, which saves seconds."""

from contextlib import suppress

from execubench.analysis.summarise import rebuild
from execubench.errors import ExecubenchError
from execubench.pipeline.measuring import measure
from execubench.pipeline.outcome import Outcome
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.load import checked_plan
from execubench.schemas.plan import Plan


def planned_jobs(store, model, workloads, data_dir=None, **settings):
    """Return the grid and its jobs."""
    model = model if isinstance(model, dict) else str(model)
    protocol = {"warmups": 1, "cooldown": "never"}
    plan = Plan.model_validate(
        {"models": [model], "workloads": workloads, "threads": 1, "protocol": protocol, **settings}
    )
    return assemble(checked_plan(plan), store, False, data_dir, PlanningSteps()).finish()


def outcome_of_run(store, model, workloads, data_dir=None, **settings):
    grid, jobs = planned_jobs(store, model, workloads, data_dir, **settings)
    for job in jobs:
        with suppress(ExecubenchError):
            measure(job, job.new_folder(), store)
    return Outcome(grid, store, 0, rebuild(grid, store, None))


def summary_of_run(store, model, workloads, data_dir=None, **settings):
    return outcome_of_run(store, model, workloads, data_dir, **settings).summary


def cells_of(store, model, workloads, data_dir=None, **settings):
    """Return the cells of a run. What failed is among them, with its reason."""
    return summary_of_run(store, model, workloads, data_dir, **settings).cells
