"""From sealed raw folders to a summary, or to a comparison's verdict."""

from pathlib import Path

from execubench.analysis.stages import grade_stage, parse_stage, validate_stage
from execubench.analysis.summarise import summarise
from execubench.pipeline.sweep import judge
from execubench.schemas.grid import Grid
from execubench.schemas.protocol import Thresholds
from execubench.schemas.summary import Summary
from execubench.store.base import Store
from execubench.tasks.stage import stage


@stage("parse", "parse {job_id}")
def parse(job_id: str, store: Store, thresholds: Thresholds | None = None) -> None:
    parse_stage(store.raw_job(job_id, thresholds), store.tables(job_id))


@stage("validate", "validate {job_id}")
def validate(job_id: str, store: Store, thresholds: Thresholds | None = None) -> None:
    validate_stage(store.raw_job(job_id, thresholds), store.tables(job_id))


@stage("grade", "grade {job_id}")
def grade(job_id: str, store: Store, data_dir: Path | None, thresholds: Thresholds | None = None) -> None:
    grade_stage(store.raw_job(job_id, thresholds), store.tables(job_id), data_dir)


@stage("summarise")
def summarise_run(grid: Grid, store: Store, rejected: dict[str, str]) -> Summary:
    return summarise(grid, store, rejected, store.tables)


judge_comparison = stage("judge", "judge {unit.model} on {unit.target.label}")(judge)
