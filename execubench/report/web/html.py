"""The report: one offline file, and for a campaign, a page for each job beside it. Its script only ever sets text."""

import base64
import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template
from pydantic_core import to_json

from execubench.analysis.pooling import as_stated_in, cell_parts_of
from execubench.common.files import MIB, write_text
from execubench.common.hashing import sha256_file
from execubench.common.locations import packaged
from execubench.report.labels import METRICS, TERMS
from execubench.report.overview import sections, with_file_names
from execubench.report.web.job_view import Json, job_view, observed
from execubench.report.web.overview_data import Sources, history_data, overview_data
from execubench.report.wide_table import WIDE_TABLE, write_wide_table
from execubench.schemas.grid import Grid
from execubench.schemas.manifest import Manifest
from execubench.schemas.summary import MetricHistory, Summary
from execubench.store.base import Store
from execubench.store.raw import JOB, REQUESTS, SAMPLES, SERVER_LOG, RawJob
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST

HTML = "report.html"
JOB_PAGES = "jobs"
# Beyond either of these, a run is a campaign.
MAX_JOBS = 60
MAX_REQUEST_BYTES = 20 * MIB
SCRIPTS = ("dom", "navigation", "charts", "evidence", "job", "tables", "answer", "history", "main")
# Publishing can rewrite these, so that their hashes are not the manifest's.
REWRITTEN = (JOB, REQUESTS, SERVER_LOG)


def write_report(
    folder: Path,
    summary: Summary,
    grid: Grid,
    store: Store,
    tables: Callable[[str], Path],
    names: Mapping[str, str],
    history: MetricHistory | None = None,
    raw_path: str = "../../raw",
) -> None:
    """Write the HTML report and the wide table.

    ``names`` are those of the user's files, by bucket. ``raw_path`` leads from the report to the raw folders.
    """
    entries = {job.job_id: job for job in grid.jobs}
    size = sum((store.raw(each.job_id) / REQUESTS).stat().st_size for each in summary.sources)
    campaign = len(summary.sources) > MAX_JOBS or size > MAX_REQUEST_BYTES
    jobs = dict[str, Json]()
    sources = Sources()
    for source in summary.sources:
        raw = RawJob(store.raw(source.job_id))
        entry = entries[source.job_id]
        cell_parts = as_stated_in(summary, cell_parts_of(entry, raw, tables(entry.job_id)))
        found = {} if raw.job.spec.audit else observed(cell_parts)
        sources.add(entry.job_id, found)
        hashes = {each.path: each.sha256 for each in read_record(raw.folder / MANIFEST, Manifest).files}
        hashes |= {name: sha256_file(raw.folder / name) for name in REWRITTEN if name in hashes}
        about = entry.model_dump(exclude={"origin"}) | {"state": raw.job.state, "failure": raw.job.failure}
        jobs[entry.job_id] = about | {
            "sha256": {name: hashes.get(name) for name in (JOB, REQUESTS, SAMPLES, SERVER_LOG)}
        }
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
    overview = overview_data(summary, jobs, sources) | {"raw": raw_path, "history": history_data(history, names)}
    write_text(folder / HTML, _page(summary.run_id, overview, sections(summary, details=not campaign)))
    write_wide_table(folder / WIDE_TABLE, summary)


def _page(title: str, data: Json, plain: Any = ()) -> str:
    template, script, style, digest = _parts()
    # Nothing in the data can then end its element, or open a comment.
    payload = to_json(data | {"labels": METRICS, "terms": TERMS}).decode().replace("<", "\\u003c")
    return template.render(title=title, data=payload, script=script, style=style, digest=digest, sections=plain)


@cache
def _parts() -> tuple[Template, str, str, str]:
    def read(name: str) -> str:
        return packaged("report", "page", name).read_text(encoding="utf-8")

    script = "\n".join(read(f"{name}.js") for name in SCRIPTS)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.from_string(read("page.html.jinja")), script, read("style.css"), digest
