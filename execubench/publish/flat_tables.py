"""All jobs' tables as one, for the Hub's viewer."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from execubench.analysis.cells import PARQUET
from execubench.analysis.tables import SCHEMAS, read_columns
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Summary
from execubench.store.base import GRID
from execubench.store.records import read_record

DATA = "data"
FLAT_TABLES = ("cells", "requests", "scores")
ABOUT = ("job_id", "model", "device")


def write_flat_tables(folder: Path, summary: Summary, results: Path, tables: Path) -> None:
    """Write the dataset's Parquet tables. ``tables`` has a folder for each job."""
    folder.mkdir()
    shutil.copyfile(results / PARQUET, folder / PARQUET)
    jobs = {job.job_id: job for job in read_record(results / GRID, Grid).jobs}
    for name in ("requests", "scores"):
        schema = pa.schema([*((column, pa.string()) for column in ABOUT), *SCHEMAS[name]])
        with pq.ParquetWriter(folder / f"{name}.parquet", schema) as writer:
            for job in (jobs[source.job_id] for source in summary.sources):
                table = read_columns(tables / job.job_id, name)
                labels = [pa.array([getattr(job, column)] * table.num_rows, pa.string()) for column in ABOUT]
                writer.write_table(pa.table([*labels, *table.columns], schema=schema))
