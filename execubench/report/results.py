"""A run's results folder."""

from pathlib import Path

from execubench.analysis.cells import CSV, PARQUET, write_csv, write_parquet
from execubench.report.html import HTML, write_report
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, SUMMARY, Store
from execubench.store.records import read_record, write_record

__all__ = ["HTML", "write_grid", "write_results"]


def write_grid(grid: Grid, store: Store) -> None:
    folder = store.results(grid.run_id)
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / GRID, grid)


def write_results(summary: Summary, store: Store) -> Path:
    folder = store.results(summary.run_id)
    write_csv(folder / CSV, summary)
    write_parquet(folder / PARQUET, summary)
    write_report(folder, summary, read_record(folder / GRID, Grid), store, store.tables)
    write_record(folder / SUMMARY, summary)
    store.seal(folder)
    return folder
