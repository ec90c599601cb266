"""A run's results folder."""

from pathlib import Path

from jinja2 import Environment, StrictUndefined

from execubench.analysis.metrics import definition
from execubench.files import write_text
from execubench.locations import packaged
from execubench.report.cells import CSV, PARQUET, write_csv, write_parquet
from execubench.report.figures import figure
from execubench.report.overview import legend, sections
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Summary
from execubench.store.local import GRID, SUMMARY, Store
from execubench.store.records import write_record
from execubench.store.seal import seal

HTML = "report.html"


def write_grid(grid: Grid, store: Store) -> None:
    folder = store.results(grid.run_id)
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / GRID, grid)


def write_results(summary: Summary, store: Store) -> Path:
    folder = store.results(summary.run_id)
    write_csv(folder / CSV, summary)
    write_parquet(folder / PARQUET, summary)
    write_text(folder / HTML, html(summary))
    write_record(folder / SUMMARY, summary)
    seal(folder)
    return folder


def html(summary: Summary) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(packaged("report", "report.html.jinja").read_text(encoding="utf-8"))
    found = sections(summary)
    return page.render(summary=summary, sections=found, legend=legend(found), figure=figure, definition=definition)
