"""The chain of tasks from sealed jobs to a report."""

from collections.abc import Mapping
from pathlib import Path

from execubench.errors import in_words
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.summary import Summary
from execubench.store.base import Store
from execubench.tasks.analyse import grade, parse, summarise_run, validate
from execubench.tasks.report import report


def analyse(grid: Grid, store: Store, problems: Mapping[str, str], data_dir: Path | None) -> Summary:
    """Summarise a grid's jobs. ``problems`` says, by job id, which are already known to be unusable, and why."""
    rejected = {}
    for job in grid.jobs:
        if problem := problems.get(job.job_id) or _analyse(job, store, data_dir):
            rejected[job.job_id] = problem
    return summarise_run(grid, store, rejected)


def analyse_and_report(grid: Grid, store: Store, problems: Mapping[str, str], data_dir: Path | None) -> Summary:
    summary = analyse(grid, store, problems, data_dir)
    report(summary, store)
    return summary


def _analyse(job: GridJob, store: Store, data_dir: Path | None) -> str | None:
    """Return why a job can't be used, if it can't."""
    try:
        parse(job.job_id, store, job.thresholds)
        validate(job.job_id, store, job.thresholds)
        grade(job.job_id, store, data_dir, job.thresholds)
    except Exception as error:  # noqa: BLE001
        return in_words(error)
    return None
