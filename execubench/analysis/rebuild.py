"""Results from raw folders alone, with no model loaded."""

import logging
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from execubench.analysis.grade import grade_job
from execubench.analysis.parse import parse_job
from execubench.analysis.summarise import summarise
from execubench.analysis.validate import raw_problems
from execubench.errors import EvidenceError, ExecubenchError
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.summary import Summary
from execubench.store.local import GRID, Store, new_run_id
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import is_sealed

log = logging.getLogger(__name__)


def make_tables(store: Store, job_id: str, tables: Callable[[str], Path], data_dir: Path | None) -> None:
    raw = RawJob(store.raw(job_id))
    parse_job(raw, tables(job_id))
    grade_job(raw, tables(job_id), data_dir)


def rebuild(grid: Grid, store: Store, data_dir: Path | None) -> Summary:
    rejected = {}
    for job in grid.jobs:
        if problems := raw_problems(RawJob(store.raw(job.job_id))):
            rejected[job.job_id] = problems[0]
        else:
            make_tables(store, job.job_id, store.tables, data_dir)
    return summarise(grid, store, rejected, store.tables)


def merged_grid(store: Store, runs: Sequence[Path]) -> Grid:
    """A new grid over the jobs of some runs, or with none, over every sealed job of the store."""
    grids = [read_record(run / GRID, Grid) for run in runs]
    jobs = {job.job_id: job for grid in grids for job in grid.jobs} if runs else _stored_jobs(store)
    covered = {(job.model, job.device, job.executorch, job.workload) for job in jobs.values()}
    gaps = {gap.model_dump_json(): gap for grid in grids for gap in grid.gaps}.values()
    if not jobs:
        raise ExecubenchError(f"There is no finished job to report on in {store.root}. Start with `execubench run`.")
    created = datetime.now(UTC)
    return Grid(
        run_id=new_run_id(created),
        created=created,
        jobs=[job.model_copy(update={"origin": "earlier"}) for job in jobs.values()],
        gaps=[gap for gap in gaps if (gap.model, gap.device, gap.executorch, gap.workload) not in covered],
    )


def _stored_jobs(store: Store) -> dict[str, GridJob]:
    records = []
    for job_id in store.job_ids():
        if not is_sealed(store.raw(job_id)):
            log.warning("Leaving out %s: it is not sealed, so it is running or was killed", job_id)
            continue
        try:
            records.append((job_id, RawJob(store.raw(job_id)).job))
        except EvidenceError as error:
            raise EvidenceError(f"{error}\nRestore that folder or move it away, or name the runs to report.") from None
    hash_of_name: dict[str, str] = {}
    jobs = {}
    for job_id, job in sorted(records, key=lambda record: record[1].started):
        model = job.spec.model
        apart = "" if hash_of_name.setdefault(model.name, model.sha256) == model.sha256 else f"@{model.sha256[:8]}"
        jobs[job_id] = GridJob(
            model=model.name + apart,
            device=job.spec.device_id,
            executorch=job.spec.runtime.executorch,
            workload=job.spec.workloads[0].name,
            job_id=job_id,
            replicate=job.spec.replicate,
            origin="earlier",
        )
    return jobs
