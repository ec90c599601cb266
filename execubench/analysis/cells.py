"""The summary as one flat table: a row for each metric of each cell."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from execubench.common.files import replacing, write_text
from execubench.common.text import for_csv
from execubench.schemas.summary import Cell, Metric, Summary

CSV = "cells.csv"
PARQUET = "cells.parquet"
TEXT = pa.string()
INT = pa.int64()
FLOAT = pa.float64()
COLUMNS = {
    **dict.fromkeys(["cell", "model", "device", "executorch", "workload", "bucket", "state", "metric"], TEXT),
    **dict.fromkeys(["value", "low", "high"], FLOAT),
    **dict.fromkeys(["unit", "statistic", "interval_method", "better", "provenance", "reason"], TEXT),
    **dict.fromkeys(["n", "jobs", "units", "days", "threads", "unflagged_n"], INT),
    **dict.fromkeys(["unflagged_value", "p25", "p50", "p75", "p95", "p99"], FLOAT),
    **dict.fromkeys(["device_id", "timing_source", "model_sha256", "dataset_sha256", "protocol_sha256"], TEXT),
    **dict.fromkeys(["measured_on", "fingerprint", "date", "run", "label", "kind"], TEXT),
    "median_of_jobs": FLOAT,
}


def write_csv(path: Path, summary: Summary) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in _rows(summary):
        writer.writerow({name: for_csv(value) if isinstance(value, str) else value for name, value in row.items()})
    write_text(path, text.getvalue())


def write_parquet(path: Path, summary: Summary) -> None:
    with replacing(path) as draft:
        pq.write_table(pa.Table.from_pylist(list(_rows(summary)), pa.schema(COLUMNS)), draft)


def run_columns(summary: Summary) -> dict[str, str | None]:
    return {"date": f"{summary.created:%Y-%m-%d}", "run": summary.run_id, "label": summary.label}


def _rows(summary: Summary) -> Iterator[dict[str, Any]]:
    for cell in summary.cells:
        about = _cell_columns(cell) | run_columns(summary)
        yield from [about | _metric_columns(name, metric, cell) for name, metric in cell.metrics.items()] or [about]


def _cell_columns(cell: Cell) -> dict[str, Any]:
    identity = {**dict(cell.key), **dict(cell.key.runtime)} if cell.key else {}
    shared = cell.shared_from
    sharing = {"measured_on": shared.device, "fingerprint": shared.fingerprint} if shared else {}
    return {**identity, **dict(cell), **sharing, "cell": cell.id, "jobs": len(cell.jobs)}


def _metric_columns(name: str, metric: Metric, cell: Cell) -> dict[str, Any]:
    interval = metric.interval
    clean = metric.unflagged or metric
    return {
        **dict(metric),
        **metric.percentiles,
        **({"low": interval.low, "high": interval.high, "interval_method": interval.method} if interval else {}),
        "metric": name,
        "median_of_jobs": metric.median_of_jobs,
        "reason": metric.reason or cell.reason,
        "unflagged_value": clean.value,
        "unflagged_n": clean.n,
    }
