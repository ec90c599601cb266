"""``samples.jsonl`` as columns. A campaign has tens of millions of these lines, so pyarrow reads them.

pyarrow's reading is used only where it is sure that pydantic would accept every line. Any other file goes to pydantic,
which then gives the verdict and the message.
"""

from functools import lru_cache, reduce
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import json as pa_json

from execubench.analysis.tables import CLOCK, FLOAT, INT, SCHEMAS, TEXT
from execubench.devices.android.readings import KEEP
from execubench.schemas.base import FORMAT_VERSION
from execubench.schemas.sample import Bounds, Clock, SampleRecord, Trigger, number_fields
from execubench.store.raw import RawJob

COLUMNS = SCHEMAS["samples"].remove(SCHEMAS["samples"].get_field_index("line"))
STORED = pa.schema([*COLUMNS, ("format_version", INT), ("raw", pa.struct(dict.fromkeys(KEEP, TEXT)))])
OPTIONS = pa_json.ParseOptions(explicit_schema=STORED, unexpected_field_behavior="error")
BLOCK_BYTES = 2**18
BOUNDS = {
    **number_fields(SampleRecord),
    **number_fields(Clock),
    "format_version": Bounds(True, FORMAT_VERSION, FORMAT_VERSION),
}


def sample_table(raw: RawJob) -> pa.Table:
    """Return a job's samples as a table. Raise ``EvidenceError`` as ``raw.samples`` does."""
    return _of(raw, id(raw))


@lru_cache(maxsize=1)  # Parsing and validating one job share its table.
def _of(raw: RawJob, _identity: int) -> pa.Table:
    table = quick_table(raw.sample_bytes())
    if table is None:
        return pa.Table.from_pylist([sample.model_dump(exclude={"raw"}) for sample in raw.samples], COLUMNS)
    return table


def quick_table(data: bytes) -> pa.Table | None:
    """Read samples with pyarrow. Return None unless every line is certainly a valid sample."""
    if not (lines := _plain_lines(data)):
        return None
    try:
        table = pa_json.read_json(pa.BufferReader(data), parse_options=OPTIONS)
        table.validate(full=not data.isascii())
        sound = table.num_rows == lines and _in_range(table) and _consistent(table)
    except pa.ArrowException:
        return None
    return table.select(COLUMNS.names).combine_chunks() if sound else None


def _plain_lines(data: bytes) -> int:
    """Count the lines, if each is one object. pyarrow also takes blank lines, and can't tell null from absent."""
    if not data.startswith(b"{") or not data.endswith(b"}\n") or b"\r" in data or len(_places(data, b"null")):
        return 0
    characters = np.frombuffer(data, np.uint8)
    ends = _places(data, b"\n")
    whole = (characters[ends - 1] == ord("}")).all() and (characters[ends[:-1] + 1] == ord("{")).all()
    return len(ends) if whole else 0


def _places(data: bytes, word: bytes) -> NDArray[np.intp]:
    """Block by block, so that the work stays in the processor's cache."""
    characters = np.frombuffer(data, np.uint8)
    found = [np.empty(0, np.intp)]
    last = len(data) - len(word) + 1
    for start in range(0, last, BLOCK_BYTES):
        stop = min(start + BLOCK_BYTES, last)
        matches = (characters[start + offset : stop + offset] == byte for offset, byte in enumerate(word))
        found.append(start + np.flatnonzero(reduce(np.logical_and, matches)))
    return np.concatenate(found)


def _in_range(table: pa.Table) -> bool:
    clocks = pc.list_flatten(table["clocks"])
    columns = {name: table[name] for name in table.column_names} | {
        each.name: pc.struct_field(clocks, each.name) for each in CLOCK
    }
    return (
        not any(columns[name].null_count for name in ("t_ns", "trigger", "format_version", "domain"))
        and set(pc.unique(table["trigger"]).to_pylist()) <= set(get_args(Trigger))
        and "" not in pc.unique(columns["domain"]).to_pylist()
        and all(_between(columns[name], each.low, each.high) for name, each in BOUNDS.items())
    )


def _between(column: pa.ChunkedArray, low: float, high: float) -> bool:
    if column.type == FLOAT and pc.any(pc.is_nan(column)).as_py():
        return False
    found = pc.min_max(column).as_py()
    return found["min"] is None or low <= found["min"] <= found["max"] <= high


def _consistent(table: pa.Table) -> bool:
    parts = pc.add_checked(*(table[name].fill_null(0) for name in ("anon_kib", "file_kib")))
    impossible = (pc.greater(parts, table["rss_kib"]), pc.less(table["hwm_kib"], table["rss_kib"]))
    return not any(pc.any(each).as_py() for each in impossible)
