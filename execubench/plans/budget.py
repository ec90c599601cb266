"""The gate between a grid and a device that costs money."""

from collections.abc import Iterable

from execubench.errors import GateError
from execubench.plans.grid import PlannedJob


def worst_case_minutes(jobs: Iterable[PlannedJob]) -> float:
    return sum(job.target.billed_minutes(job.spec) for job in jobs if job.entry.origin == "new")


def require_within(minutes: float, ceiling: float | None) -> None:
    if minutes and not (ceiling is not None and minutes <= ceiling):
        limit = "no ceiling is set" if ceiling is None else f"the ceiling is {ceiling:g}"
        raise GateError(
            f"This plan can use {minutes:g} paid device minutes, and {limit}. "
            "Allow them with --max-device-minutes, or make the plan smaller."
        )
