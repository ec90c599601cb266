"""A run's results folder."""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

from execubench import __version__
from execubench.analysis.cells import CSV, PARQUET, write_csv, write_parquet
from execubench.analysis.history import history_up_to, stored_summaries
from execubench.analysis.stages import analysis_sha256
from execubench.common.files import write_text
from execubench.common.hashing import sha256_files, sha256_json
from execubench.common.locations import packaged, source_files
from execubench.report.web.html import HTML, write_report
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, SUMMARY, Store
from execubench.store.records import read_record, write_record

__all__ = ["FILE_NAMES", "HISTORY", "HTML", "write_grid", "write_results"]

# What the report calls the user's own files of questions. It is never published.
FILE_NAMES = "file-names.json"
# The earlier runs that the report shows. It is never published either.
HISTORY = "history.json"
PAGE_SOURCES = ("report/**/*.py", "report/page/*", "publish/*.py", "common/text.py")
PAGE_LIBRARIES = ("jinja2", "markdown-it-py", "matplotlib", "pydantic", "PyYAML")


def write_grid(grid: Grid, store: Store) -> None:
    folder = store.results(grid.run_id)
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / GRID, grid)


def write_results(summary: Summary, store: Store) -> Path:
    folder = store.results(summary.run_id)
    write_csv(folder / CSV, summary)
    write_parquet(folder / PARQUET, summary)
    buckets = {cell.bucket for cell in summary.cells}
    names = {bucket: name for bucket, name in store.file_names().items() if bucket in buckets}
    if names:
        write_text(folder / FILE_NAMES, json.dumps(names, indent=2) + "\n")
    history = history_up_to(summary, stored_summaries(store, for_a_report=True))
    if history:
        write_record(folder / HISTORY, history)
    write_report(folder, summary, read_record(folder / GRID, Grid), store, store.tables, names, history)
    write_record(folder / SUMMARY, summary.model_copy(update={"pages_sha256": pages_sha256()}))
    store.seal(folder)
    return folder


@cache
def pages_sha256() -> str:
    """Hash the code that draws pages. The same code draws the same bytes from the same results."""
    sources = sha256_files([*source_files(PAGE_SOURCES), *sorted(packaged("schemas").glob("*.py"))])
    return sha256_json([__version__, analysis_sha256(), sources, list(map(version, PAGE_LIBRARIES))])
