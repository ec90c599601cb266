"""The report: one offline file, and for a campaign, a page for each job beside it. Its script only ever sets text."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template
from pydantic_core import to_json

from execubench.analysis.metrics import definition
from execubench.analysis.pooling import as_stated_in, cell_parts_of
from execubench.common.files import MIB, write_text
from execubench.common.hashing import sha256_file
from execubench.common.locations import packaged
from execubench.report.figures import LEGEND, figure
from execubench.report.job_view import Json, job_view, line_ranges, observed
from execubench.report.overview import cell_notes, further_sections, marked, sections, settings_of, with_file_names
from execubench.schemas.grid import Grid
from execubench.schemas.manifest import Manifest
from execubench.schemas.summary import Cell, Summary
from execubench.store.base import Store
from execubench.store.raw import JOB, REQUESTS, SAMPLES, RawJob
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST

HTML = "report.html"
JOB_PAGES = "jobs"
# Beyond either of these, a run is a campaign.
MAX_JOBS = 60
MAX_REQUEST_BYTES = 20 * MIB
SCRIPTS = ("dom.js", "charts.js", "evidence.js", "job.js", "tables.js", "main.js")

Lines = dict[str, dict[str, dict[str, list[str]]]]
"""By cell, metric and job: the file and its lines."""


def write_report(
    folder: Path,
    summary: Summary,
    grid: Grid,
    store: Store,
    tables: Callable[[str], Path],
    names: Mapping[str, str],
    raw_path: str = "../../raw",
) -> None:
    """Write the HTML report.

    ``names`` are those of the user's files, by bucket. ``raw_path`` leads from the report to the raw folders.
    """
    entries = {job.job_id: job for job in grid.jobs}
    size = sum((store.raw(each.job_id) / REQUESTS).stat().st_size for each in summary.sources)
    campaign = len(summary.sources) > MAX_JOBS or size > MAX_REQUEST_BYTES
    jobs = dict[str, Json]()
    lines = defaultdict[str, Any](lambda: defaultdict(dict))
    for source in summary.sources:
        raw = RawJob(store.raw(source.job_id))
        entry = entries[source.job_id]
        cell_parts = as_stated_in(summary, cell_parts_of(entry, raw, tables(entry.job_id)))
        found = {} if raw.job.spec.audit else observed(cell_parts)
        for cell, metrics in found.items():
            for name, observations in metrics.items():
                lines[cell][name][entry.job_id] = [observations[0].file, line_ranges(observations)]
        hashes = {each.path: each.sha256 for each in read_record(raw.folder / MANIFEST, Manifest).files}
        hashes |= {name: sha256_file(raw.folder / name) for name in (JOB, REQUESTS)}  # Publishing can rewrite these.
        about = entry.model_dump(exclude={"origin"}) | {"state": raw.job.state, "failure": raw.job.failure}
        jobs[entry.job_id] = about | {"sha256": {name: hashes.get(name) for name in (JOB, REQUESTS, SAMPLES)}}
        viewed = jobs[entry.job_id] | {"view": job_view(raw, cell_parts, found, tables(entry.job_id))}
        if campaign:
            (folder / JOB_PAGES).mkdir(exist_ok=True)
            data = {
                "run": summary.run_id,
                "raw": f"../{raw_path}",
                "home": f"../{HTML}",
                "jobs": {entry.job_id: viewed},
            }
            (folder / JOB_PAGES / f"{entry.job_id}.html").write_text(_page(entry.job_id, data), encoding="utf-8")
        else:
            jobs[entry.job_id] = viewed
    summary = with_file_names(summary, names)
    data = _overview(summary, jobs, lines) | {"raw": raw_path}
    write_text(folder / HTML, _page(summary.run_id, data, [] if campaign else sections(summary)))


def _overview(summary: Summary, jobs: dict[str, Json], lines: Lines) -> Json:
    settings = settings_of(summary)
    texts = dict[str, int]()

    def text(said: str | None) -> int | None:
        """Return a text's index in the page's list of texts.

        A campaign says the same few things tens of thousands of times.
        """
        return None if said is None else texts.setdefault(said, len(texts))

    def metrics(cell: Cell) -> Json:
        source = cell.key.runtime.timing_source if cell.key else "native_monotonic"
        own_lines = lines[cell.shared_from.cell if cell.shared_from else cell.id]
        return {
            name: {
                "text": marked(cell, name, figure(metric, metric.unit)),
                **metric.model_dump(include={"value", "n", "unit", "statistic", "provenance"}),
                "interval": metric.interval
                and [metric.interval.low, metric.interval.high, text(metric.interval.method)],
                "unflagged": metric.unflagged and figure(metric.unflagged, metric.unit),
                "reason": text(metric.reason),
                "formula": text(definition(cell.key.workload if cell.key else cell.workload, name, source).formula),
                "from": [
                    [at, metric.by_job.get(job_id), *map(text, own_lines[name][job_id])]
                    for at, job_id in enumerate(cell.jobs)
                    if job_id in own_lines[name]
                ],
            }
            for name, metric in cell.metrics.items()
        }

    cells = [
        cell.model_dump(mode="json", exclude={"metrics", "key", "ineligible", "outputs"})
        | {"setting": settings[cell.id], "notes": cell_notes(cell), "metrics": metrics(cell)}
        | {"device_id": cell.key and cell.key.device_id, "protocol": cell.key and cell.key.protocol_sha256}
        for cell in summary.cells
    ]
    return {
        "run": summary.run_id,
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
        "legend": " ".join(LEGEND.values()),
    }


def _page(title: str, data: Json, plain: Any = ()) -> str:
    template, script, style, digest = _parts()
    # Nothing in the data can then end its element, or open a comment.
    payload = to_json(data).decode().replace("<", "\\u003c")
    return template.render(title=title, data=payload, script=script, style=style, digest=digest, sections=plain)


@cache
def _parts() -> tuple[Template, str, str, str]:
    def read(name: str) -> str:
        return packaged("report", "page", name).read_text(encoding="utf-8")

    script = "\n".join(map(read, SCRIPTS))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.from_string(read("page.html.jinja")), script, read("style.css"), digest
