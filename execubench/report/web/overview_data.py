"""What the report's first page knows of a run."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from execubench.analysis.metrics import definition
from execubench.analysis.ranking import peak_of, ranking_of
from execubench.report import answer
from execubench.report.figures import explain, figure, marked
from execubench.report.history import change_text, series_subject
from execubench.report.labels import cap_label, cell_label
from execubench.report.overview import cell_notes, further_scores, further_sections, settings_of
from execubench.report.web.job_view import Json, Observed, line_ranges
from execubench.schemas.summary import Cell, MetricHistory, Summary

Place = tuple[str, str]
"""A cell's id and a metric."""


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
        | {"setting": settings[cell.id], "notes": cell_notes(cell), "metrics": metrics(cell)}
        | {"label": cell_label(cell), "cap": cap_label(cell), "peak": (peak := peak_of([cell])) and peak.name}
        | {"short_setting": _short_setting(settings[cell.id]), "further": further_scores(cell)}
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
        "legend": explain(each["text"] for cell in cells for each in cell["metrics"].values()),
    }


def _short_setting(setting: str) -> str:
    """Leave out the engine's build and its clock, which a cell's dialog gives."""
    return re.sub(r" runner [0-9a-f]{12}|, timed by \w+", "", setting)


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
        "warnings": answer.warnings(summary),
        "problems": problems,
        "remarks": list(answer.remarks(ranking)),
    }


def history_data(history: MetricHistory | None, file_names: Mapping[str, str]) -> list[Json]:
    return [
        series.model_dump(include={"model", "device", "workload", "bucket", "threads", "engine", "unit"})
        | {
            "subject": series_subject(series, file_names),
            "points": [point.model_dump(mode="json") | {"said": change_text(point, series)} for point in series.points],
        }
        for series in (history.series if history else ())
    ]
