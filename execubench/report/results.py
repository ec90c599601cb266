"""A run's results folder, with its report: one offline file, and for a campaign, a page for each job beside it.

The report's script only ever sets text.
"""

import base64
import hashlib
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import version
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic_core import to_json

from execubench import __version__
from execubench.analysis.history import history_up_to, stored_summaries
from execubench.analysis.pooling import cell_parts_of
from execubench.analysis.stages import analysis_sha256
from execubench.analysis.tables import CSV, PARQUET, write_csv, write_parquet
from execubench.common.files import MIB, replacing, write_text
from execubench.common.hashing import sha256_file, sha256_files, sha256_json
from execubench.common.locations import packaged, source_files
from execubench.common.startup import collect_garbage_less_often
from execubench.common.text import CONTROL, printable
from execubench.report.answer import WIDE_TABLE, write_wide_table
from execubench.report.figures import METRICS, TERMS
from execubench.report.names import as_shown, device_labels
from execubench.report.overview import sections
from execubench.report.page_data import Json, Sources, history_data, job_view, observed, overview_data
from execubench.report.tables import Section
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.manifest import Manifest
from execubench.schemas.profile import ProfileRecord
from execubench.schemas.summary import MetricHistory, Summary
from execubench.store.base import GRID, SUMMARY, Store
from execubench.store.raw import ENERGY, JOB, PROFILE, REQUESTS, SAMPLES, SERVER_LOG, RawJob
from execubench.store.records import MANIFEST, read_record, write_record

# What the report calls the user's own files of questions. It is never published.
FILE_NAMES = "file-names.json"
# The earlier runs that the report shows. It is never published either.
HISTORY = "history.json"
PAGE = packaged("report", "page")
TEMPLATES = Environment(
    loader=FileSystemLoader(PAGE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
PAGE_SOURCES = (
    "report/**/*.py",
    "report/page/*",
    "compare/*.py",
    "harness/pairs.py",
    "harness/ratios.py",
    "publish/*.py",
    "common/text.py",
)
PAGE_LIBRARIES = ("jinja2", "markdown-it-py", "pydantic", "PyYAML")

HTML = "report.html"
JOB_PAGES = "jobs"
# Beyond either of these, a run is a campaign.
MAX_JOBS = 60
MAX_REQUEST_BYTES = 20 * MIB
JOBS_FOR_A_POOL = 100
JOBS_IN_A_CHUNK = 4
# Each takes about 300 MiB.
MAX_PROCESSES = 4
T = TypeVar("T")
SCRIPTS = ("dom", "navigation", "charts", "evidence", "job", "tables", "answer", "history", "main")
# Publishing can rewrite these, so that their hashes are not the manifest's.
REWRITTEN = (JOB, REQUESTS, SERVER_LOG)


def write_grid(grid: Grid, store: Store) -> None:
    folder = store.results(grid.run_id)
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / GRID, grid)


def write_results(summary: Summary, store: Store) -> Path:
    folder = store.results(summary.run_id)
    write_csv(folder / CSV, summary)
    write_parquet(folder / PARQUET, summary)
    buckets = {cell.bucket for cell in summary.cells}
    names = {bucket: name for bucket, name in store.file_names().items() if bucket in buckets}
    if names:
        write_text(folder / FILE_NAMES, json.dumps(names, indent=2) + "\n")
    history = history_up_to(summary, stored_summaries(store, for_a_report=True))
    if history:
        write_record(folder / HISTORY, history)
    write_report(folder, summary, read_record(folder / GRID, Grid), store, store.tables, names, history)
    write_record(folder / SUMMARY, summary.model_copy(update={"pages_sha256": pages_sha256()}))
    store.seal_results(folder)
    return folder


@cache
def pages_sha256() -> str:
    """Hash the code that draws pages. The same code draws the same bytes from the same results."""
    sources = sha256_files([*source_files(PAGE_SOURCES), *sorted(packaged("schemas").glob("*.py"))])
    return sha256_json([__version__, analysis_sha256(), sources, list(map(version, PAGE_LIBRARIES))])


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
    if campaign:
        (folder / JOB_PAGES).mkdir(exist_ok=True)
    home = {"run": summary.run_id, "raw": f"../{raw_path}", "home": f"../{HTML}"}
    labels = device_labels(summary)
    draw = partial(
        _job_data, device_names=summary.device_names, pages=folder / JOB_PAGES if campaign else None, home=home
    )
    work = [(entries[each.job_id], store.raw(each.job_id), tables(each.job_id)) for each in summary.sources]
    jobs = dict[str, Json]()
    sources = Sources()
    for job, own in _drawn(draw, work):
        jobs[job["job_id"]] = job
        sources.merge(own)
    summary = as_shown(summary, names)
    series = [each | {"device": labels.get(each["device"], each["device"])} for each in history_data(history, names)]
    overview = overview_data(summary, jobs, sources) | {"raw": raw_path, "history": series}
    _write_page(
        folder / HTML,
        summary.title or f"execubench {summary.run_id}",
        overview,
        sections(summary, details=not campaign),
    )
    write_wide_table(folder / WIDE_TABLE, summary)


def _drawn(draw: Callable[..., T], work: Sequence[tuple[Any, ...]]) -> Iterator[T]:
    """Draw each job, those of a large campaign side by side. loky's processes don't run a caller's script again."""
    if len(work) < JOBS_FOR_A_POOL:
        yield from starmap(draw, work)
        return
    from loky import ProcessPoolExecutor, cpu_count

    with ProcessPoolExecutor(min(cpu_count(), MAX_PROCESSES), initializer=collect_garbage_less_often) as pool:
        yield from pool.map(draw, *zip(*work, strict=True), chunksize=JOBS_IN_A_CHUNK)


def _job_data(
    entry: GridJob, folder: Path, tables: Path, device_names: Mapping[str, str], pages: Path | None, home: Json
) -> tuple[Json, Sources]:
    """Return what the overview holds of a job. Its view goes into a page of its own, if there is a folder for that."""
    raw = RawJob(folder)
    cell_parts = list(cell_parts_of(entry, raw, tables))
    found = {} if raw.job.spec.audit else observed(cell_parts)
    sources = Sources()
    sources.add(entry.job_id, found)
    hashes = {each.path: each.sha256 for each in read_record(folder / MANIFEST, Manifest).files}
    hashes |= {name: sha256_file(folder / name) for name in REWRITTEN if name in hashes}
    job = entry.model_dump(exclude={"origin"}) | {"state": raw.job.state, "failure": raw.job.failure}
    job["device"] = device_names.get(raw.job.spec.device_id, entry.device)
    stages = read_record(folder / PROFILE, ProfileRecord).stages if PROFILE in hashes else []
    job["traces"] = {stage.name: stage.file for stage in stages}
    cited = (JOB, REQUESTS, SAMPLES, ENERGY, SERVER_LOG, *(stage.file for stage in stages))
    job["sha256"] = {name: hashes.get(name) for name in cited}
    viewed = job | {"view": job_view(raw, cell_parts, found, tables)}
    del raw, cell_parts, found  # A large job's rows and its page would not fit in memory together.
    if pages is None:
        return viewed, sources
    _write_page(pages / f"{entry.job_id}.html", f"execubench {entry.job_id}", home | {"jobs": {entry.job_id: viewed}})
    return job, sources


def _write_page(file: Path, title: str, data: Json, plain: Sequence[Section] = ()) -> None:
    """Write a page. Its data can be hundreds of megabytes, so they are escaped a block at a time."""
    script, digest = _script()
    mark = "<data>"  # Users' text is escaped, so it can't hold this.
    around = render("page.html.jinja", title=title, data=mark, script=script, digest=digest, sections=plain)
    before, _, after = around.partition(mark)
    payload = io.TextIOWrapper(io.BytesIO(to_json(data | {"labels": METRICS, "terms": TERMS})), encoding="utf-8")
    with replacing(file) as draft, draft.open("w", encoding="utf-8") as page:
        page.write(before)
        while block := payload.read(MIB):
            # Nothing in the data can then end its element, or open a comment.
            page.write(CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", block.replace("<", "\\u003c")))
        page.write(after)


@cache
def _script() -> tuple[str, str]:
    """Return the page's script, and its hash for the content security policy."""
    script = "\n".join((PAGE / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS)
    return script, base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def render(template: str, **values: Any) -> str:
    return printable(TEMPLATES.get_template(template).render(values))
