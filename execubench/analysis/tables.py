"""A job's Parquet tables. Each row keeps the lines of the raw file that it came from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from execubench.analysis.metrics import PER_REQUEST
from execubench.files import replacing

TEXT, INT, FLOAT = pa.string(), pa.int64(), pa.float64()
CLOCK = pa.struct({"domain": TEXT, "current_khz": INT, "ceiling_khz": INT, "hardware_max_khz": INT})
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
    "samples": pa.schema(
        {"line": INT, "t_ns": INT, "trigger": TEXT, "thermal_status": INT, "clocks": pa.list_(CLOCK)}
        | dict.fromkeys(["rss_kib", "anon_kib", "file_kib", "swap_kib", "hwm_kib", "pss_kib"], INT)
        | dict.fromkeys(["battery_c", "skin_c", "soc_c"], FLOAT)
    ),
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
    with pq.ParquetFile(folder / f"{name}.parquet") as file:
        return file.read(columns, use_threads=False)


def read_table(folder: Path, name: str) -> list[TableRow]:
    return list(read_columns(folder, name).to_pylist())
