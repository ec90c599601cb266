"""The stages that follow a job's seal. Each is skipped if its tables are current."""

from pathlib import Path

from execubench.analysis.grade import grade_job
from execubench.analysis.parsing.parse import parse_job
from execubench.analysis.stamps import once
from execubench.analysis.validate import record_problems, require_none
from execubench.store.raw import RawJob
from execubench.store.seal import seal_problems

NEXT_STEP = "The job is left out. Move its folder away and run again."


def parse_stage(raw: RawJob, tables: Path) -> None:
    once("parse", raw, tables, lambda: parse_job(raw, tables))


def validate_stage(raw: RawJob, tables: Path) -> None:
    """Validate a job. The hashes are checked every time."""
    require_none(seal_problems(raw.folder), NEXT_STEP)
    once("validate", raw, tables, lambda: require_none(record_problems(raw, reread_sensors=False), NEXT_STEP))


def grade_stage(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    once("grade", raw, tables, lambda: grade_job(raw, tables, data_dir))


def run_stages(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    """Run the stages in the order in which the flows chain their tasks."""
    parse_stage(raw, tables)
    validate_stage(raw, tables)
    grade_stage(raw, tables, data_dir)
