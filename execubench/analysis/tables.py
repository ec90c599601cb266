"""A job's Parquet tables, whose rows keep their raw lines, and a summary as one table with a row for each metric."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from execubench.analysis.metrics import PER_REQUEST
from execubench.common.files import replacing, write_text
from execubench.common.text import for_csv
from execubench.errors import EvidenceError
from execubench.schemas.base import Model
from execubench.schemas.sample import Clock, SampleRecord, number_fields
from execubench.schemas.summary import Cell, Metric, Summary
from execubench.schemas.workload import Tensors

TEXT = pa.string()
INT = pa.int64()
FLOAT = pa.float64()

CSV = "cells.csv"
PARQUET = "cells.parquet"
CELL_COLUMNS = {
    **dict.fromkeys(["cell", "model", "device", "executorch", "workload", "bucket", "state", "metric"], TEXT),
    **dict.fromkeys(["value", "low", "high"], FLOAT),
    **dict.fromkeys(["unit", "statistic", "interval_method", "better", "provenance", "reason"], TEXT),
    **dict.fromkeys(["n", "jobs", "units", "days", "threads", "unflagged_n"], INT),
    **dict.fromkeys(["unflagged_value", "p25", "p50", "p75", "p95", "p99"], FLOAT),
    **dict.fromkeys(["device_id", "timing_source", "model_sha256", "dataset_sha256", "protocol_sha256"], TEXT),
    **dict.fromkeys(["measured_on", "fingerprint", "date", "run", "label", "kind"], TEXT),
    "median_of_jobs": FLOAT,
    "inputs": TEXT,
    "seeded": pa.bool_(),
    **dict.fromkeys(["scope", "source"], TEXT),
}


def _columns(model: type[Model]) -> dict[str, pa.DataType]:
    return {name: INT if bounds.is_integer else FLOAT for name, bounds in number_fields(model).items()}


CLOCK = pa.struct({"domain": TEXT, **_columns(Clock)})
SCHEMAS = {
    "requests": pa.schema(
        {
            "line": INT,
            "step": INT,
            "started_ns": INT,
            "first_sample_line": INT,
            "last_sample_line": INT,
            "flags": pa.list_(TEXT),
            "outputs": pa.list_(TEXT),
        }
        | dict.fromkeys(["workload", "bucket", "row", "status", "finish_reason", "left_out"], TEXT)
        | dict.fromkeys(PER_REQUEST, FLOAT)
    ),
    "samples": pa.schema({"line": INT, "trigger": TEXT, **_columns(SampleRecord), "clocks": pa.list_(CLOCK)}),
    "scores": pa.schema(
        {"lines": pa.list_(INT), "hits": FLOAT, "of": FLOAT}
        | dict.fromkeys(["workload", "bucket", "row", "cluster", "metric", "unscored", "detail", "text_sha256"], TEXT)
    ),
}

BATCH_ROWS = 2000

TableRow = dict[str, Any]


def table_of(rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """Make a table a batch at a time, since rows take ten times its memory."""
    each = iter(rows)
    batches = iter(lambda: list(islice(each, BATCH_ROWS)), [])
    return pa.Table.from_batches((pa.RecordBatch.from_pylist(batch, schema) for batch in batches), schema)


def write_table(folder: Path, name: str, rows: Iterable[Mapping[str, Any]] | pa.Table) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / f"{name}.parquet") as draft:
        table = rows if isinstance(rows, pa.Table) else table_of(rows, SCHEMAS[name])
        # Only text repeats enough to pay for a dictionary.
        pq.write_table(table, draft, use_dictionary=["trigger", "clocks.list.element.domain"], write_statistics=False)


def read_columns(folder: Path, name: str, columns: list[str] | None = None) -> pa.Table:
    path = folder / f"{name}.parquet"
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise EvidenceError(f"{path}: can't be read ({error})") from error


def read_table(folder: Path, name: str) -> list[TableRow]:
    return list(read_columns(folder, name).to_pylist())


def write_csv(path: Path, summary: Summary) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, CELL_COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in _cell_rows(summary):
        writer.writerow({name: for_csv(value) if isinstance(value, str) else value for name, value in row.items()})
    write_text(path, text.getvalue())


def cells_table(summary: Summary | None) -> pa.Table:
    return pa.Table.from_pylist(list(_cell_rows(summary)) if summary else [], pa.schema(CELL_COLUMNS))


def write_parquet(path: Path, summary: Summary) -> None:
    with replacing(path) as draft:
        pq.write_table(cells_table(summary), draft)


def run_columns(summary: Summary) -> dict[str, str | None]:
    return {"date": f"{summary.created:%Y-%m-%d}", "run": summary.run_id, "label": summary.label}


def inputs_columns(tensors: Tensors | None, prefix: str = "") -> dict[str, str | bool | None]:
    """Give the types and shapes of the inputs, as in `int64[1,9..66] int64[1,9..66]`, and whether they were seeded."""
    spelled = []
    for each in tensors.inputs if tensors else ():
        axes = zip(each.smallest or each.shape, each.shape, strict=True)
        spelled.append(f"{each.dtype}[{','.join(str(b) if a == b else f'{a}..{b}' for a, b in axes)}]")
    return {f"{prefix}inputs": " ".join(spelled) or None, f"{prefix}seeded": tensors.seeded if tensors else None}


def _cell_rows(summary: Summary) -> Iterator[dict[str, Any]]:
    for cell in summary.cells:
        about = _cell_columns(cell) | run_columns(summary)
        yield from [about | _metric_columns(name, metric, cell) for name, metric in cell.metrics.items()] or [about]


def _cell_columns(cell: Cell) -> dict[str, Any]:
    identity = {**dict(cell.key), **dict(cell.key.runtime)} if cell.key else {}
    shared = cell.shared_from
    sharing = {"measured_on": shared.device, "fingerprint": shared.fingerprint} if shared else {}
    return {
        **identity,
        **dict(cell),
        **sharing,
        **inputs_columns(cell.tensors),
        "cell": cell.id,
        "jobs": len(cell.jobs),
    }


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
