"""A job's Parquet tables. Each row keeps the lines of the raw file that it came from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from execubench.analysis.metrics import PER_REQUEST
from execubench.common.files import replacing
from execubench.errors import EvidenceError
from execubench.schemas.base import Model
from execubench.schemas.sample import Clock, SampleRecord, number_fields

TEXT = pa.string()
INT = pa.int64()
FLOAT = pa.float64()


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

TableRow = dict[str, Any]


def write_table(folder: Path, name: str, rows: Sequence[Mapping[str, Any]] | pa.Table) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / f"{name}.parquet") as draft:
        table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows, SCHEMAS[name])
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
