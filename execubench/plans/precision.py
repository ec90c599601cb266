"""The further jobs of a run that measures until its intervals are narrow enough."""

from collections.abc import Sequence
from dataclasses import replace

from execubench.analysis.statistics.precision import is_precise, is_timed
from execubench.plans.jobs import PlannedJob
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Summary
from execubench.store.base import new_job_id


def further_jobs(grid: Grid, summary: Summary, planned: Sequence[PlannedJob]) -> list[PlannedJob]:
    """Return the jobs that take each cell that is not yet precise to its next look."""
    if grid.precision is None:
        return []
    entries = {entry.job_id: entry for entry in grid.jobs}
    further = {}
    for cell in summary.cells:
        if not is_timed(cell) or cell.state != "measured" or is_precise(cell, grid.precision):
            continue
        model = next((job for job in planned if job.entry.job_id in cell.jobs), None)
        if model is None:
            continue
        # Jobs that failed count too, so that the limit holds whatever becomes of them.
        attempts = {*cell.jobs, *(job.entry.job_id for job in planned if job.key == model.key)} & entries.keys()
        goal = next((look for look in grid.precision.looks if look > len(attempts)), 0)
        newest = max(entries[job_id].replicate for job_id in attempts)
        for number in range(newest + 1, newest + 1 + goal - len(attempts)):
            further[model.key, number] = _replicate(model, number)
    return sorted(further.values(), key=lambda job: job.replicate)


def _replicate(job: PlannedJob, number: int) -> PlannedJob:
    spec = job.spec.model_copy(update={"replicate": number})
    entry = job.entry.model_copy(update={"job_id": new_job_id(spec), "replicate": number, "origin": "new"})
    return replace(job, entry=entry, spec=spec)
