"""A job as a run would plan it, for benchmarks that start its engine themselves."""

from pathlib import Path
from typing import Any

from execubench.errors import ExecubenchError
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.jobs import PlannedJob
from execubench.plans.load import checked_plan
from execubench.schemas.plan import Plan
from execubench.store.opening import open_store


def planned_job(scratch: Path, **plan: Any) -> PlannedJob:
    return planned_jobs(scratch, **plan)[0]


def planned_jobs(scratch: Path, **plan: Any) -> list[PlannedJob]:
    grid, jobs = assemble(
        checked_plan(Plan.model_validate(plan)), open_store(scratch), True, None, PlanningSteps()
    ).finish()
    if not jobs:
        raise ExecubenchError(grid.gaps[0].reason)
    return jobs
