"""A raw folder to tables of requests and samples. Speeds are computed afresh from the clock readings.

A flag says what was seen, not why.

A campaign has tens of millions of lines of ``samples.jsonl``, so pyarrow reads them.

pyarrow's reading is used only where it is sure that pydantic would accept every line. Any other file goes to pydantic,
which then gives the verdict and the message.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import json as pa_json

from execubench.analysis.tables import CLOCK, FLOAT, INT, SCHEMAS, TEXT, TableRow, read_columns, table_of, write_table
from execubench.common.files import MIB
from execubench.devices.android.readings import KEEP
from execubench.engines.timing import NS_PER_MS, token_times_ns
from execubench.harness.measurement import ProcessorTimes, disturbances, measurements, odd_lines
from execubench.schemas.base import FORMAT_VERSION
from execubench.schemas.job import JobRecord
from execubench.schemas.protocol import Thresholds
from execubench.schemas.request import Exchange
from execubench.schemas.sample import SENSORS, Bounds, Clock, SampleRecord, Trigger, number_fields
from execubench.store.raw import RawJob

THRESHOLDS = b"thresholds"
"""The key, in a table's metadata, of those that its requests were judged by."""

Floats = NDArray[np.float64]
HEAT_FLAGS = frozenset({"not_cooled", "thermal_event", "clock_drop", "clock_capped"})
MEMORY_COLUMNS = ["hwm_kib", "rss_kib", "swap_kib", "peak_footprint_kib"]
# A runtime's idle pages go to swap on any busy system.
SWAPPED_MIB = 1
LOOP_REPEATS = 3
LOOP_MIN_CHARACTERS = 120
LOOP_MAX_PERIOD = 1000
LOOP_TAIL = LOOP_MIN_CHARACTERS // LOOP_REPEATS

COLUMNS = SCHEMAS["samples"].remove(SCHEMAS["samples"].get_field_index("line"))
STORED = pa.schema([*COLUMNS, ("format_version", INT), ("raw", pa.struct(dict.fromkeys(KEEP, TEXT)))])
OPTIONS = pa_json.ParseOptions(explicit_schema=STORED, unexpected_field_behavior="error")
BLOCK_BYTES = 2**18
BOUNDS = {
    **number_fields(SampleRecord),
    **number_fields(Clock),
    "format_version": Bounds(True, FORMAT_VERSION, FORMAT_VERSION),
}


def parse_job(raw: RawJob, tables: Path) -> None:
    samples = sample_table(raw)
    numbered = samples.add_column(0, "line", pa.array(np.arange(1, samples.num_rows + 1)))
    with ThreadPoolExecutor(1) as pool:  # pyarrow writes without the interpreter's lock.
        written = pool.submit(write_table, tables, "samples", numbered)
        write_table(tables, "requests", _request_table(raw))
        written.result()


def judged_requests(tables: Path, raw: RawJob) -> pa.Table:
    """Return a job's table of requests. Runs share it, so another may have rewritten it by other thresholds."""
    table = read_columns(tables, "requests")
    made_by = (table.schema.metadata or {}).get(THRESHOLDS)
    if made_by and made_by != raw.thresholds.model_dump_json().encode():
        return _request_table(raw)
    return table


def _request_table(raw: RawJob) -> pa.Table:
    schema = SCHEMAS["requests"].with_metadata({THRESHOLDS: raw.thresholds.model_dump_json()})
    return table_of(request_rows(raw), schema)


def request_rows(raw: RawJob) -> Iterator[TableRow]:
    """Yield each measured request with its readings and flags."""
    samples = sample_table(raw)
    readings = list(read_requests(samples, raw.requests, raw.job, raw.thresholds))
    spans = [(request.started_ns, request.ended_ns) for request in raw.requests]
    disturbed = disturbances(processor_times(samples), spans, raw.job.spec, raw.thresholds)
    odd = odd_lines(raw)
    first_clock_mhz: dict[tuple[str, str], float] = {}
    for measured in measurements(raw):
        request = measured.request
        reading = readings[measured.line - 1]
        disturbance = disturbed[measured.line - 1]
        cell = (request.workload, request.bucket)
        if clock_mhz := reading.values["clock_mhz"]:
            first_clock_mhz.setdefault(cell, clock_mhz)
        waits = [each for each in raw.job.cooldowns if each.started_ns <= request.started_ns]
        seen = {
            "clock_disagreement": measured.derived.clock_disagreement,
            "not_cooled": waits and waits[-1].outcome == "timed_out",
            "thermal_event": reading.heated,
            "clock_drop": clock_mhz and clock_mhz < first_clock_mhz[cell] * (1 - raw.thresholds.clock_drop_share),
            "clock_capped": reading.capped,
            "degenerate": is_degenerate(request.reply) and not raw.job.spec.workloads[0].pace,
            "contended": disturbance and disturbance.is_contended,
            "compiled_shaders": request.gpu and request.gpu.compiled_shaders,
            "outputs_differ": measured.line in odd,
            "swapped": (reading.values["swap_mib"] or 0) > SWAPPED_MIB,
        }
        gaps = [later - earlier for earlier, later in pairwise(token_times_ns(request))]
        execution = request.execution
        yield {
            **vars(request),
            **vars(measured.derived),
            **reading.values,
            "other_load_cores": disturbance and disturbance.other_load_cores,
            "core_wait_share": disturbance and disturbance.core_wait_share,
            "line": measured.line,
            "first_sample_line": reading.lines.start + 1,
            "last_sample_line": reading.lines.stop,
            "longest_gap_ms": max(gaps) / NS_PER_MS if gaps else None,
            "launch_peak_mib": execution.peak_kib / 1024 if execution and execution.peak_kib else None,
            "gpu_memory_mib": request.gpu and request.gpu.peak_bytes / MIB,
            "outputs": [output.sha256 for output in execution.outputs] if execution else None,
            "flags": [flag for flag, raised in seen.items() if raised],
            "left_out": measured.left_out,
        }


def processor_times(samples: pa.Table) -> list[ProcessorTimes]:
    columns = samples.select(ProcessorTimes._fields).drop_null()
    return list(map(ProcessorTimes, *(column.to_pylist() for column in columns.columns)))


@dataclass(frozen=True)
class Reading:
    lines: range
    """From the sample taken as the request started to the one taken as it ended, counted from 0."""
    values: dict[str, float | None]
    capped: bool
    heated: bool
    """The thermal status was above the device's idle one."""


def read_requests(
    samples: pa.Table, requests: Sequence[Exchange], job: JobRecord, thresholds: Thresholds
) -> Iterator[Reading]:
    times = samples["t_ns"].to_numpy()
    firsts, stops = _spans(samples, times, requests)
    highest = {
        sensor.metric: _highest(floats(samples[field]) / sensor.per_unit, firsts, stops)
        for field, sensor in SENSORS.items()
        if sensor.metric
    }
    rss = floats(samples["rss_kib"])
    current, ceiling, top = fastest_domain(samples, job)
    # Heat and ceilings are judged against the device's best idle state. Without one, against the hardware's.
    idle = np.isin(times, [wait.idle_sample_ns for wait in job.cooldowns if wait.idle_sample_ns is not None])
    idle_ceilings = ceiling[idle & (ceiling > 0)]
    usual_ceiling = idle_ceilings.max() if len(idle_ceilings) else top
    capped = ceiling < usual_ceiling * (1 - thresholds.clock_capped_share)
    idle_status = min(np.nan_to_num(floats(samples["thermal_status"])[idle]), default=0)
    for index, (request, first, stop) in enumerate(zip(requests, firsts.tolist(), stops.tolist(), strict=True)):
        # An idle core's clock says nothing, so only the samples during decode count for it.
        start_ns = request.started_ns if request.execution else request.first_text_ns or request.ended_ns
        low, high = (first + int(at) for at in np.searchsorted(times[first:stop], [start_ns, request.ended_ns]))
        frequencies = [each for each in current[low:high].tolist() if each > 0]
        values = {name: None if math.isnan(column[index]) else column[index] for name, column in highest.items()}
        values["rss_mean_mib"] = _mean_rss(times[first:stop], rss[first:stop])
        values["clock_mhz"] = median(frequencies) / 1000 if frequencies else None
        heated = bool((values["thermal_status"] or 0) > idle_status)
        yield Reading(range(first, stop), values, bool(capped[low:high].any()), heated)


def floats(column: pa.ChunkedArray | pa.Array) -> Floats:
    """Return a column as floats, with NaN for null."""
    return np.asarray(column.to_numpy(zero_copy_only=False), dtype=np.float64)


def fastest_domain(samples: pa.Table, job: JobRecord) -> tuple[Floats, Floats, Floats]:
    """Return the current, allowed and highest kHz of the fastest clock domain that the engine may use, in each sample.

    Where several domains share the top clock (one for each core, on many PCs), the busiest stands for them.
    """
    clocks = samples["clocks"].combine_chunks()
    found = np.full((3, samples.num_rows), np.nan)
    flat = pc.list_flatten(clocks)
    parents = pc.list_parent_indices(clocks).to_numpy()
    if job.conditions and job.conditions.clock_domains:
        allowed = pc.is_in(flat.field("domain"), pa.array(job.conditions.clock_domains))
        flat = flat.filter(allowed)
        parents = parents[allowed.to_numpy(zero_copy_only=False)]
    if len(parents):
        columns = np.array([floats(flat.field(name)) for name in ("current_khz", "ceiling_khz", "hardware_max_khz")])
        starts = np.flatnonzero(np.diff(parents, prepend=-1))
        sizes = np.diff(starts, append=len(parents))
        best = np.ones(len(parents), bool)
        for key in (columns[2], columns[0]):
            among = np.where(best, np.nan_to_num(key), -1)
            best = among == np.repeat(np.maximum.reduceat(among, starts), sizes)
        chosen = np.flatnonzero(best)[::-1]  # Backwards, so that the first of equals is the one that stays.
        found[:, parents[chosen]] = columns[:, chosen]
    return found[0], found[1], found[2]


def _spans(
    samples: pa.Table, times: NDArray[np.int64], requests: Sequence[Exchange]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    def at(trigger: str) -> NDArray[np.intp]:
        return np.flatnonzero(pc.equal(samples["trigger"], trigger).to_numpy())

    starts = np.append(0, at("request_start"))
    ends = np.append(at("request_end"), len(times))
    before = np.searchsorted(times, [each.started_ns for each in requests], side="right") - 1
    after = np.searchsorted(times, [each.ended_ns for each in requests])
    firsts = starts[np.maximum(np.searchsorted(starts, before, side="right") - 1, 0)]
    return firsts, np.minimum(ends[np.searchsorted(ends, after)] + 1, len(times))


def _highest(column: Floats, firsts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[float]:
    if not len(firsts):
        return []
    found = np.fmax.reduceat(np.append(column, np.nan), np.column_stack([firsts, stops]).ravel())[::2]
    return list(np.where(stops > firsts, found, np.nan).tolist())


def _mean_rss(times: NDArray[np.int64], rss: Floats) -> float | None:
    times = times[known := rss > 0]
    rss = rss[known]
    if not len(times) or times[0] == times[-1]:
        return None
    return float(((times[1:] - times[:-1]) * (rss[1:] + rss[:-1])).sum() / 2 / (times[-1] - times[0]) / 1024)


def is_degenerate(text: str) -> bool:
    """Say whether the text ends in a passage that it has said three times in a row, over 120 characters or more."""
    if len(text) < LOOP_MIN_CHARACTERS:
        return False
    # Whatever the period, the text's last characters stand again one period earlier.
    tail = text[-LOOP_TAIL:]
    end = len(text) - 1
    while (at := text.rfind(tail, max(len(text) - LOOP_TAIL - LOOP_MAX_PERIOD, 0), end)) >= 0:
        period = len(text) - LOOP_TAIL - at
        end = at + LOOP_TAIL - 1
        length = max(LOOP_REPEATS * period, LOOP_MIN_CHARACTERS)
        if length <= len(text) and text[-length:-period] == text[period - length :]:
            return True
    return False


class Peak(NamedTuple):
    line: int
    mib: float
    is_mark: bool
    """Whether the device keeps a high-water mark. Without one, it is the highest size that a sample saw."""


def memory_peaks(samples: pa.Table) -> dict[str, Peak]:
    """Return the highest memory among the samples, by metric. Only a Mac's samples have a footprint."""
    marks, resident, swapped, footprints = (floats(samples[name]) for name in MEMORY_COLUMNS)
    sizes = resident + np.nan_to_num(swapped)  # The mark misses what was swapped out.
    found = {}
    for name, kib in (("peak_rss_mib", np.maximum(np.nan_to_num(marks), sizes)), ("peak_footprint_mib", footprints)):
        if not np.isnan(kib).all():
            at = int(np.nanargmax(kib))
            found[name] = Peak(at + 1, float(kib[at]) / 1024, kib is footprints or bool(marks[at] > 0))
    return found


def sample_table(raw: RawJob) -> pa.Table:
    """Return a job's samples as a table. Raise ``EvidenceError`` as ``raw.samples`` does."""
    if "sample_table" not in raw.derived:  # Parsing and validating one job share it.
        table = quick_table(raw.sample_bytes())
        if table is None:
            table = pa.Table.from_pylist([sample.model_dump(exclude={"raw"}) for sample in raw.samples], COLUMNS)
        raw.derived["sample_table"] = table
    return raw.derived["sample_table"]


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
