"""What the report knows of one job: its timeline, its conversations, and the raw lines behind its numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from execubench.analysis.metrics import PER_REQUEST, definition
from execubench.analysis.observations import Observation, collect
from execubench.analysis.parsing.readings import Floats, fastest_domain, floats
from execubench.analysis.pooling import CellPart, cell_id
from execubench.analysis.tables import read_columns
from execubench.report.web.conversations import conversations
from execubench.schemas.sample import SENSORS
from execubench.store.raw import REQUESTS, SAMPLES, SERVER_LOG, RawJob

Json = dict[str, Any]
Observed = dict[str, dict[str, list[Observation]]]
"""By cell id and metric."""

POINTS = 400
MAX_RANGES = 6
LOG_BYTES = 8000
CURVES = {name: SENSORS[name].per_unit for name in ("rss_kib", "soc_c", "skin_c", "battery_c")}


def observed(cell_parts: Sequence[CellPart]) -> Observed:
    return {
        cell_id(cell_part.key): {
            name: found.observations for name, found in collect([cell_part]).items() if found.observations
        }
        for cell_part in cell_parts
        if cell_part.requests
    }


def line_ranges(observations: Sequence[Observation]) -> str:
    """Format lines as in `4-9, 12`. Many are given as the stretch that they lie in."""
    spans: list[list[int]] = []
    for first, last in sorted((each.lines[0], each.lines[-1]) for each in observations if each.lines):
        if spans and first <= spans[-1][1] + 1:
            spans[-1][1] = max(spans[-1][1], last)
        else:
            spans.append([first, last])
    if len(spans) > MAX_RANGES:
        return f"within {spans[0][0]}-{spans[-1][1]}"
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def job_view(raw: RawJob, cell_parts: Sequence[CellPart], found: Observed, tables: Path) -> Json:
    job = cell_parts[0].job
    samples = read_columns(tables, "samples")
    requests = sorted((each for cell_part in cell_parts for each in cell_part.requests), key=lambda each: each["line"])
    seconds = samples["t_ns"].to_numpy() / 1e9
    curves = {name: floats(samples[name]) / scale for name, scale in CURVES.items()}
    current, ceiling, _ = fastest_domain(samples, job)
    curves |= {"clock_mhz": current / 1000, "ceiling_mhz": ceiling / 1000}
    return {
        "facts": job.model_dump(
            mode="json", include={"state", "failure", "started", "load", "runtime", "conditions", "missing_sensors"}
        ),
        "memory": job.spec.model.memory and job.spec.model.memory.model_dump(),
        "curves": {
            name: _thinned(seconds, values, np.fmin if "mhz" in name else np.fmax) for name, values in curves.items()
        },
        "speeds": {
            name: [
                [round(each["started_ns"] / 1e9, 2), _short(each[name]), each["line"]]
                for each in requests
                if each[name]
            ]
            for name in ("decode_tps", "prefill_tps", "latency_ms")
        },
        "observations": {
            cell: {name: list(map(_compact, each)) for name, each in metrics.items()} for cell, metrics in found.items()
        },
        "conversations": [each for cell_part in cell_parts for each in conversations(raw, cell_part)],
        "formulas": {
            name: definition(each.key.workload, name, each.key.runtime.timing_source).formula
            for each in cell_parts
            for name in found.get(cell_id(each.key), ())
        },
        "log": _log_tail(raw),
        REQUESTS: (raw.folder / REQUESTS).read_text(encoding="utf-8").split("\n")[:-1],
        SAMPLES: _cited_samples(raw, cell_parts[0], found, samples),
    }


def _compact(each: Observation) -> list[Any]:
    return [_short(each.value), each.of, each.row, *each.lines[:1], *each.lines[-1:]]


def _short(value: float) -> float:
    return float(f"{value:.6g}")


def _thinned(seconds: Floats, values: Floats, extreme: np.ufunc) -> list[list[float]]:
    """Thin a curve to the extreme of each stretch, so that a peak or a dip survives."""
    seconds = seconds[known := ~np.isnan(values)]
    values = values[known]
    starts = np.arange(0, len(values), -(-len(values) // POINTS) or 1)
    return (
        list(np.column_stack([seconds[starts], extreme.reduceat(values, starts)]).round(2).tolist())
        if len(values)
        else []
    )


def _log_tail(raw: RawJob) -> str | None:
    """Return the end of a failed job's log."""
    log = raw.folder / SERVER_LOG
    if not (raw.job.failure and log.exists()):
        return None
    return log.read_bytes()[-LOG_BYTES:].decode(errors="replace")


def _cited_samples(raw: RawJob, cell_part: CellPart, found: Observed, samples: Any) -> dict[int, str]:
    """Return the samples that a highest value comes from. A job has too many to embed them all."""
    lines = {cell_part.peak_sample["line"]} if cell_part.peak_sample else set()
    for name, observations in (pair for metrics in found.values() for pair in metrics.items()):
        if (metric := PER_REQUEST.get(name)) and metric.sensor and metric.statistic == "max":
            span = max(observations, key=lambda each: each.value).lines
            lines.add(span[0] + int(np.nanargmax(floats(samples[metric.sensor].slice(span[0] - 1, len(span))))))
    data = raw.sample_bytes()
    ends = np.append(-1, np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return {line: data[ends[line - 1] + 1 : ends[line]].decode() for line in sorted(lines) if line < len(ends)}
