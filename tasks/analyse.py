"""From sealed raw folders to a summary."""

from pathlib import Path

from execubench.analysis.grade import grade_job
from execubench.analysis.parse import parse_job
from execubench.analysis.summarise import summarise
from execubench.analysis.validate import raw_problems, require_none
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Summary
from execubench.store.local import Store
from execubench.store.raw import RawJob
from execubench.tasks.stage import stage


@stage("parse", "parse {job_id}")
def parse(job_id: str, store: Store) -> None:
    parse_job(RawJob(store.raw(job_id)), store.tables(job_id))


@stage("validate", "validate {job_id}")
def validate(job_id: str, store: Store) -> None:
    require_none(raw_problems(RawJob(store.raw(job_id))), "The job is left out. Move its folder away and run again.")


@stage("grade", "grade {job_id}")
def grade(job_id: str, store: Store, data_dir: Path | None) -> None:
    grade_job(RawJob(store.raw(job_id)), store.tables(job_id), data_dir)


@stage("summarise")
def summarise_run(grid: Grid, store: Store, rejected: dict[str, str]) -> Summary:
    return summarise(grid, store, rejected, store.tables)
