"""The stages that follow a job's seal. A stamp marks each as done, so one more job in a campaign costs only itself."""

import hmac
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from execubench.analysis.grade import grade_job
from execubench.analysis.parsing.parse import parse_job
from execubench.analysis.validate import record_problems, require_none
from execubench.common.files import write_text
from execubench.common.hashing import sha256_file, sha256_files
from execubench.common.locations import machine_secret, source_files
from execubench.environments import lock_file
from execubench.store.raw import RawJob
from execubench.store.seal import seal_problems

NEXT_STEP = "The job is left out. Move its folder away and run again."
TABLES = {"parse": ("requests", "samples"), "validate": (), "grade": ("scores",)}
# Engines own their clocks and formulas.
ANALYSIS_SOURCES = (
    "analysis/**/*.py",
    "isolated/graders/*.py",
    "workloads/**/*.py",
    "engines/**/*.py",
    "harness/measurement.py",
    "models/arrays.py",
    "pte/etdump.py",
    "harness/pairs/*.py",
)


def parse_stage(raw: RawJob, tables: Path) -> None:
    once("parse", raw, tables, lambda: parse_job(raw, tables))


def validate_stage(raw: RawJob, tables: Path) -> None:
    """Validate a job. The hashes are checked every time."""
    require_none(seal_problems(raw.folder), NEXT_STEP)
    once("validate", raw, tables, lambda: require_none(record_problems(raw, reread_sensors=False), NEXT_STEP))


def grade_stage(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    once("grade", raw, tables, lambda: grade_job(raw, tables, data_dir))


def make_tables(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    """Parse and grade a job that the caller has validated."""
    parse_stage(raw, tables)
    grade_stage(raw, tables, data_dir)


def run_stages(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    """Run the stages in the order in which the flows chain their tasks."""
    parse_stage(raw, tables)
    validate_stage(raw, tables)
    grade_stage(raw, tables, data_dir)


def once(stage: str, raw: RawJob, tables: Path, work: Callable[[], None]) -> bool:
    """Do a stage's work unless it is stamped, and say whether it was done.

    A stamp is valid for one sealed folder, one analysis with its thresholds, and the tables as written. It is keyed
    with a secret that is not in the store, so whoever alters a table there can't make a stamp for it.
    """
    stamp = tables / f"{stage}.stamp"
    with suppress(OSError, ValueError):
        if stamp.read_text() == _state(stage, raw, tables):
            return False
    work()
    tables.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # A folder that is not sealed gets none.
        write_text(stamp, _state(stage, raw, tables))
    return True


def _state(stage: str, raw: RawJob, tables: Path) -> str:
    written = (sha256_file(tables / f"{name}.parquet") for name in TABLES[stage])
    thresholds = raw.thresholds.model_dump_json() if stage == "parse" else ""  # No other stage reads them.
    state = " ".join([raw.manifest_sha256, analysis_sha256(), thresholds, *written])
    return hmac.new(machine_secret("stamp-key").encode(), state.encode(), "sha256").hexdigest()


@cache
def analysis_sha256() -> str:
    """Hash the code that turns raw files into numbers, and the pins of the official graders.

    Results name it, since a fixed grader gives other numbers from the same raw files, which is no forgery.
    """
    return sha256_files([*source_files(ANALYSIS_SOURCES), lock_file("graders")])
