"""Lets a grid through only within its ceiling."""

from execubench.plans.budget import require_within, worst_case_minutes
from execubench.plans.grid import PlannedJob
from execubench.tasks.stage import stage


@stage("budget_gate")
def budget_gate(jobs: list[PlannedJob], ceiling: float | None) -> float:
    minutes = worst_case_minutes(jobs)
    require_within(minutes, ceiling)
    return minutes
