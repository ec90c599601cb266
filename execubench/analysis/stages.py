"""The stages that follow a job's seal: parse, validate and grade.

A stamp marks each as done, so one more job in a campaign costs only itself.
"""

import hmac
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from execubench.analysis.parse import parse_job
from execubench.analysis.tables import TableRow, write_table
from execubench.analysis.validate import record_problems, require_none
from execubench.common.files import write_text
from execubench.common.hashing import sha256_file, sha256_files, sha256_json
from execubench.common.locations import machine_secret, source_files
from execubench.environments import lock_file
from execubench.schemas.request import Exchange
from execubench.store.raw import OUTPUTS, RawJob
from execubench.store.seal import seal_problems
from execubench.workloads.registry import find_workload
from execubench.workloads.verdicts import Conversation, Tally, Unscored, Verdict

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
    "harness/pairs.py",
)


def parse_stage(raw: RawJob, tables: Path) -> None:
    once("parse", raw, tables, lambda: parse_job(raw, tables))


def validate_stage(raw: RawJob, tables: Path) -> None:
    """Validate a job. The hashes are checked every time."""
    require_none(seal_problems(raw.folder), NEXT_STEP)
    once("validate", raw, tables, lambda: require_none(record_problems(raw, reread_sensors=False), NEXT_STEP))


def grade_stage(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    once("grade", raw, tables, lambda: write_table(tables, "scores", list(score_rows(raw, data_dir))))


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


def score_rows(raw: RawJob, data_dir: Path | None) -> Iterator[TableRow]:
    lines: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for line, request in enumerate(raw.requests, 1):
        lines[request.workload, request.bucket, request.row].append(line)
    for workload in raw.job.spec.workloads:
        rows = [row for name, row in raw.finished_rows if name == workload.name]
        row_lines = [lines[workload.name, row.bucket, row.id] for row in rows]
        talks = [
            Conversation(row, [raw.requests[n - 1] for n in at], raw.folder / OUTPUTS)
            for row, at in zip(rows, row_lines, strict=True)
        ]
        verdicts = find_workload(workload.name).grade(talks, data_dir) if talks else []
        quality = {bucket.name for bucket in workload.buckets if bucket.kind == "quality"}
        for talk, verdict, at in zip(talks, verdicts, row_lines, strict=True):
            common = _common_scores(talk) if talk.row.bucket in quality else {}
            for metric, score in {**verdict.scores, **common}.items():
                yield {"workload": workload.name, "lines": at, "metric": metric, **_score_columns(talk, verdict, score)}


def _common_scores(conversation: Conversation) -> dict[str, Tally]:
    return {
        "truncated": Tally(any(exchange.finish_reason == "length" for exchange in conversation.exchanges)),
        "errors": Tally(any(exchange.status != "ok" for exchange in conversation.exchanges)),
    }


def _answer(exchange: Exchange) -> str | list[str]:
    """Return what tells whether two devices answered alike."""
    return [output.sha256 for output in exchange.execution.outputs] if exchange.execution else exchange.reply


def _score_columns(conversation: Conversation, verdict: Verdict, score: Tally | Unscored) -> TableRow:
    row = conversation.row
    value = (
        {"hits": float(score.hits), "of": float(score.of)} if isinstance(score, Tally) else {"unscored": score.reason}
    )
    text_sha256 = sha256_json(list(map(_answer, conversation.exchanges)))
    about = {"bucket": row.bucket, "row": row.id, "cluster": row.cluster or row.id, "detail": verdict.detail}
    return {"hits": None, "of": None, **about, **value, "text_sha256": text_sha256}
