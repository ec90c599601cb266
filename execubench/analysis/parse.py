"""A raw folder to tables of requests and samples. Speeds are computed afresh from the clock readings."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from execubench.analysis.flags import clock_dropped, is_degenerate, not_cooled
from execubench.analysis.readings import read_requests
from execubench.analysis.sample_table import sample_table
from execubench.analysis.tables import TableRow, write_table
from execubench.engines.timing import NS_PER_MS, derive, token_times_ns
from execubench.schemas.request import Derived, RequestRecord
from execubench.schemas.workload import Row
from execubench.store.raw import RawJob


def parse_job(raw: RawJob, tables: Path) -> None:
    samples = sample_table(raw)
    numbered = samples.add_column(0, "line", pa.array(np.arange(1, samples.num_rows + 1)))
    with ThreadPoolExecutor(1) as pool:  # pyarrow writes without the interpreter's lock.
        written = pool.submit(write_table, tables, "samples", numbered)
        write_table(tables, "requests", list(_request_rows(raw, samples)))
        written.result()


def _request_rows(raw: RawJob, samples: pa.Table) -> Iterator[TableRow]:
    spec = raw.job.spec
    speed_buckets = {
        (each.name, bucket.name) for each in spec.workloads for bucket in each.buckets if bucket.kind == "speed"
    }
    rows = {(each.name, row.bucket, row.id): row for each in spec.workloads for row in each.rows}
    first_clock_mhz: dict[tuple[str, str], float] = {}
    read = read_requests(samples, raw.requests, spec.protocol)
    for line, (request, reading) in enumerate(zip(raw.requests, read, strict=True), 1):
        if request.phase == "warmup":
            continue
        cell, lines, readings = (request.workload, request.bucket), reading.lines, reading.values
        derived = derive(request, (raw.job.runtime or spec.runtime).timing_source, spec.protocol)
        if clock_mhz := readings["clock_mhz"]:
            first_clock_mhz.setdefault(cell, clock_mhz)
        seen = {
            "clock_disagreement": derived.clock_disagreement,
            "not_cooled": not_cooled(raw.job.cooldowns, request),
            "thermal_event": bool(readings["thermal_status"]),
            "clock_drop": clock_dropped(clock_mhz, first_clock_mhz.get(cell), spec.protocol),
            "clock_capped": reading.capped,
            "degenerate": is_degenerate(request.reply),
        }
        gaps = [later - earlier for earlier, later in pairwise(token_times_ns(request))]
        yield {
            **vars(request),
            **vars(derived),
            **readings,
            "line": line,
            "first_sample_line": lines.start + 1,
            "last_sample_line": lines.stop,
            "longest_gap_ms": max(gaps) / NS_PER_MS if gaps else None,
            "launch_peak_mib": run.peak_kib / 1024 if (run := request.execution) and run.peak_kib else None,
            "outputs": [output.sha256 for output in run.outputs] if run else None,
            "flags": [flag for flag, raised in seen.items() if raised],
            "left_out": _left_out(request, derived, rows.get((*cell, request.row)) if cell in speed_buckets else None),
        }


def _left_out(request: RequestRecord, derived: Derived, speed_row: Row | None) -> str | None:
    """Why a request is no part of its cell's timings. A speed request must have run exactly as planned."""
    if request.status != "ok":
        return request.status
    if speed_row is None:
        return "clock_disagreement" if request.execution and derived.clock_disagreement else None
    if request.sampled_tokens != request.max_tokens:
        return "early_stop"
    if request.prompt_tokens != speed_row.data.get("prompt_tokens") or request.cached_tokens:
        return "prompt_length"
    if request.uncertain:
        return "uncertain_count"
    return "clock_disagreement" if derived.clock_disagreement else None
