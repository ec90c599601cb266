"""A raw folder to tables of requests and samples. Speeds are computed afresh from the clock readings."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from execubench.analysis.parsing.readings import clock_dropped, is_degenerate, not_cooled, read_requests
from execubench.analysis.parsing.sample_table import sample_table
from execubench.analysis.tables import SCHEMAS, TableRow, read_columns, write_table
from execubench.engines.timing import NS_PER_MS, token_times_ns
from execubench.harness.measurement import ProcessorTimes, disturbances, measurements
from execubench.store.raw import RawJob

THRESHOLDS = b"thresholds"
"""The key, in a table's metadata, of those that its requests were judged by."""


def parse_job(raw: RawJob, tables: Path) -> None:
    samples = sample_table(raw)
    numbered = samples.add_column(0, "line", pa.array(np.arange(1, samples.num_rows + 1)))
    with ThreadPoolExecutor(1) as pool:  # pyarrow writes without the interpreter's lock.
        written = pool.submit(write_table, tables, "samples", numbered)
        write_table(tables, "requests", _request_table(raw, samples))
        written.result()


def judged_requests(tables: Path, raw: RawJob) -> pa.Table:
    """Return a job's table of requests. Runs share it, so another may have rewritten it by other thresholds."""
    table = read_columns(tables, "requests")
    made_by = (table.schema.metadata or {}).get(THRESHOLDS)
    if made_by and made_by != raw.thresholds.model_dump_json().encode():
        return _request_table(raw, sample_table(raw))
    return table


def _request_table(raw: RawJob, samples: pa.Table) -> pa.Table:
    schema = SCHEMAS["requests"].with_metadata({THRESHOLDS: raw.thresholds.model_dump_json()})
    return pa.Table.from_pylist(list(request_rows(raw, samples)), schema)


def request_rows(raw: RawJob, samples: pa.Table) -> Iterator[TableRow]:
    """Yield each measured request with its readings and flags."""
    readings = list(read_requests(samples, raw.requests, raw.job, raw.thresholds))
    spans = [(request.started_ns, request.ended_ns) for request in raw.requests]
    disturbed = disturbances(_processor_times(samples), spans, raw.job.spec, raw.thresholds)
    first_clock_mhz: dict[tuple[str, str], float] = {}
    for measured in measurements(raw):
        request = measured.request
        reading = readings[measured.line - 1]
        disturbance = disturbed[measured.line - 1]
        cell = (request.workload, request.bucket)
        if clock_mhz := reading.values["clock_mhz"]:
            first_clock_mhz.setdefault(cell, clock_mhz)
        seen = {
            "clock_disagreement": measured.derived.clock_disagreement,
            "not_cooled": not_cooled(raw.job.cooldowns, request),
            "thermal_event": reading.heated,
            "clock_drop": clock_dropped(clock_mhz, first_clock_mhz.get(cell), raw.thresholds),
            "clock_capped": reading.capped,
            "degenerate": is_degenerate(request.reply),
            "contended": disturbance and disturbance.is_contended,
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
            "outputs": [output.sha256 for output in execution.outputs] if execution else None,
            "flags": [flag for flag, raised in seen.items() if raised],
            "left_out": measured.left_out,
        }


def _processor_times(samples: pa.Table) -> list[ProcessorTimes]:
    columns = samples.select(ProcessorTimes._fields).drop_null()
    return list(map(ProcessorTimes, *(column.to_pylist() for column in columns.columns)))
