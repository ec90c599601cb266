"""The data for the scripts in `page/`: a run's overview, and each job's timeline, conversations and raw lines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from execubench.analysis.history import is_over_margin
from execubench.analysis.metrics import PER_REQUEST, definition
from execubench.analysis.parse import Floats, fastest_domain, floats
from execubench.analysis.pooling import CellPart, Observation, cell_id, collect
from execubench.analysis.ranking import Figure, peak_of, ranking_of
from execubench.analysis.tables import read_columns
from execubench.report import answer
from execubench.report.conversations import conversations
from execubench.report.figures import (
    cap_label,
    cell_label,
    explain,
    figure,
    inputs_label,
    marked,
)
from execubench.report.history import change_text, series_subject
from execubench.report.overview import cell_notes, further_scores, further_sections
from execubench.report.settings import settings_of
from execubench.schemas.sample import SENSORS
from execubench.schemas.summary import Cell, MetricHistory, Summary
from execubench.store.raw import REQUESTS, SAMPLES, SERVER_LOG, RawJob
from execubench.store.records import read_lines

Json = dict[str, Any]
Observed = dict[str, dict[str, list[Observation]]]
"""By cell id and metric."""

POINTS = 400
MAX_RANGES = 6
LOG_BYTES = 8000
CURVES = {name: SENSORS[name].per_unit for name in ("rss_kib", "soc_c", "skin_c", "battery_c")}


Place = tuple[str, str]
"""A cell's id and a metric."""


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
    lines = [line.decode() for line in read_lines(raw.folder / REQUESTS)]
    return {
        "facts": job.model_dump(
            mode="json",
            include={"state", "failure", "started", "load", "runtime", "conditions", "missing_sensors", "meter"},
        ),
        "is_sustained": bool(cell_parts[0].bucket.pace),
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
        "conversations": [each for cell_part in cell_parts for each in conversations(raw, cell_part, lines)],
        "formulas": {
            name: definition(each.key.workload, name, each.key.runtime.timing_source).formula
            for each in cell_parts
            for name in found.get(cell_id(each.key), ())
        },
        "log": _log_tail(raw),
        REQUESTS: lines,
        SAMPLES: _cited_samples(raw, cell_parts[0], found, samples),
    }


def _compact(each: Observation) -> tuple[Any, ...]:
    return _short(each.value), each.of, each.row, *each.lines[:1], *each.lines[-1:]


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
    lines = {peak.line} if (peak := cell_part.peaks.get("peak_rss_mib")) else set()
    for name, observations in (pair for metrics in found.values() for pair in metrics.items()):
        if (metric := PER_REQUEST.get(name)) and metric.sensor and metric.statistic == "max":
            span = max(observations, key=lambda each: each.value).lines
            lines.add(span[0] + int(np.nanargmax(floats(samples[metric.sensor].slice(span[0] - 1, len(span))))))
    data = raw.sample_bytes()
    ends = np.append(-1, np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return {line: data[ends[line - 1] + 1 : ends[line]].decode() for line in sorted(lines) if line < len(ends)}


@dataclass
class Sources:
    """Where each metric's values stand in the raw files, and how far they spread."""

    lines: dict[Place, dict[str, list[str]]] = field(default_factory=lambda: defaultdict(dict))
    """By job: the file and its lines."""
    ranges: dict[Place, tuple[float, float]] = field(default_factory=dict)

    def add(self, job_id: str, found: Observed) -> None:
        for cell, metrics in found.items():
            for name, observations in metrics.items():
                self.lines[cell, name][job_id] = [observations[0].file, line_ranges(observations)]
                values = [*(each.value for each in observations), *self.ranges.get((cell, name), ())]
                self.ranges[cell, name] = min(values), max(values)

    def merge(self, other: "Sources") -> None:
        for place, lines in other.lines.items():
            self.lines[place] |= lines
            values = [*other.ranges[place], *self.ranges.get(place, ())]
            self.ranges[place] = min(values), max(values)


def overview_data(summary: Summary, jobs: dict[str, Json], sources: Sources) -> Json:
    settings = settings_of(summary)
    texts = dict[str, int]()

    def text(said: str | None) -> int | None:
        """Return a text's index in the page's list of texts.

        A campaign says the same few things tens of thousands of times.
        """
        return None if said is None else texts.setdefault(said, len(texts))

    def metrics(cell: Cell) -> Json:
        source = cell.key.runtime.timing_source if cell.key else "native_monotonic"
        measured = cell.shared_from.cell if cell.shared_from else cell.id
        return {
            name: {
                "text": marked(cell, name, figure(metric, metric.unit)),
                "value": metric.best_value,
                "range": sources.ranges.get((measured, name))
                if metric.statistic == "median" and not metric.interval
                else None,
                **metric.model_dump(include={"n", "unit", "statistic", "provenance"}),
                "interval": metric.interval
                and [metric.interval.low, metric.interval.high, text(metric.interval.method)],
                "unflagged": figure(metric.unflagged, metric.unit)
                if metric.unflagged and metric.unflagged.value is not None
                else None,
                "reason": text(metric.reason),
                "formula": text(definition(cell.key.workload if cell.key else cell.workload, name, source).formula),
                "from": [
                    [at, metric.by_job.get(job_id), *map(text, sources.lines[measured, name][job_id])]
                    for at, job_id in enumerate(cell.jobs)
                    if job_id in sources.lines[measured, name]
                ],
            }
            for name, metric in cell.metrics.items()
        }

    cells: list[Json] = [
        cell.model_dump(mode="json", exclude={"metrics", "key", "ineligible", "outputs"})
        | {"setting": settings[cell.id].full, "notes": cell_notes(cell), "metrics": metrics(cell)}
        | {"label": cell_label(cell), "cap": cap_label(cell), "peak": (peak := peak_of([cell])) and peak.name}
        | {"short_setting": settings[cell.id].short, "further": further_scores(cell)}
        | {"inputs": inputs_label(cell.tensors)}
        | {"recorded_workload": cell.key.workload if cell.key else cell.workload}
        | {"device_id": cell.key and cell.key.device_id, "protocol": cell.key and cell.key.protocol_sha256}
        for cell in summary.cells
    ]
    return {
        "run": summary.run_id,
        "date": f"{summary.created:%Y-%m-%d}",
        "answer": _answer(summary),
        "cells": cells,
        "texts": list(texts),
        "jobs": jobs,
        "rejected": summary.rejected,
        "models": [each.model_dump(exclude={"memory"}) for each in summary.models],
        "devices": list(
            {
                each.id: each.model_dump(include={"id", "kind", "model", "os", "os_version", "facts"})
                for each in summary.devices
            }.values()
        ),
        "sections": list(map(asdict, further_sections(summary))),
        "profiled": [each.model_dump(include={"cell", "stage", "repetitions"}) for each in summary.profiles],
        "legend": explain(each["text"] for cell in cells for each in cell["metrics"].values()),
    }


def _as_ranked(found: Figure) -> Json:
    """Say what takes the place of a cell's own figure in the ranking's order and charts, if anything does."""
    if not found.on_common_rows:
        return {} if found.is_comparable else {"ranked": {"value": None}}
    interval = found.metric.interval
    return {"ranked": {"value": found.value, "interval": interval and [interval.low, interval.high]}}


def _answer(summary: Summary) -> Json:
    ranking = ranking_of(summary)
    places = {id(cell): at for at, cell in enumerate(summary.cells)}
    columns = [
        {
            "name": name,
            "label": answer.column_label(name, ranking),
            "is_score": each.name == each.cell.headline and each.cell.kind == "quality",
        }
        | each.metric.model_dump(include={"better", "unit"})
        for name, each in ranking.columns.items()
    ]
    rows = [
        {
            **entry.first.model_dump(include={"model", "device"}),
            "setting": setting,
            "state": answer.state_text(entry),
            "inputs": answer.inputs_text(entry) if answer.has_inputs(ranking) else None,
            "threads": answer.threads_text(entry),
            "limits": answer.limits_text(entry),
            "meets_limits": entry.meets_limits,
            "cells": [places[id(cell)] for cell in entry.cells],
            "figures": {
                name: {
                    "cell": places[id(each.cell)],
                    "metric": each.name,
                    "text": answer.figure_text(each),
                    "mark": answer.MARKS.get(entry.standings.get(name, "")),
                }
                | _as_ranked(each)
                for name, each in entry.figures.items()
            },
        }
        for entry, setting in zip(ranking.entries, answer.entry_settings(ranking), strict=True)
    ]
    problems = [
        {"what": each.what, "why": each.why, "cells": [places[id(cell)] for cell in each.cells]}
        for each in answer.unfinished(summary.cells)
    ]
    return {
        "title": answer.title(summary, ranking),
        "columns": columns,
        "rows": rows,
        "has_limits": not summary.plan_limits.is_empty,
        "limits": answer.limits_in_words(summary.plan_limits),
        "limit_lines": answer.limit_lines(summary.plan_limits, ranking),
        "warnings": answer.warnings(summary),
        "problems": problems,
        "remarks": list(answer.remarks(ranking)),
    }


def history_data(history: MetricHistory | None, file_names: Mapping[str, str]) -> list[Json]:
    return [
        series.model_dump(include={"model", "device", "workload", "bucket", "threads", "engine", "unit"})
        | {
            "subject": series_subject(series, file_names),
            "points": [
                point.model_dump(mode="json")
                | {"said": change_text(point, series), "is_over_margin": is_over_margin(point, series.unit)}
                for point in series.points
            ],
        }
        for series in (history.series if history else ())
    ]
