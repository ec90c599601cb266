"""Results from raw folders alone, with no model loaded."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from execubench.analysis.pooling import without_rows
from execubench.analysis.stages import run_stages
from execubench.analysis.summarise import summarise
from execubench.analysis.validate import raw_problems, require_none
from execubench.errors import EvidenceError, ExecubenchError, in_words
from execubench.models.files import ModelNames
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.grid import Gap, Grid, GridJob
from execubench.schemas.job import JobRecord, JobSpec
from execubench.schemas.plan import PlanLimits
from execubench.schemas.protocol import Thresholds
from execubench.schemas.summary import Summary
from execubench.store.base import COMPARISON, GRID, Store, new_run_id, newest_results
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import is_copy, is_sealed, seal_problems

log = logging.getLogger(__name__)


def rebuild(grid: Grid, store: Store, data_dir: Path | None) -> Summary:
    rejected = {}
    for job in grid.jobs:
        try:
            run_stages(RawJob(store.raw(job.job_id), job.thresholds), store.tables(job.job_id), data_dir)
        except Exception as error:
            log.debug("%s can't be analysed", job.job_id, exc_info=True)
            rejected[job.job_id] = in_words(error)
    return summarise(grid, store, rejected, store.tables)


def rejection(summary: Summary, store: Store) -> ExecubenchError | None:
    """Return the error for jobs that were left out. One that could not be graded still has its evidence."""
    if not summary.rejected:
        return None
    folders = filter(Path.exists, map(store.raw, summary.rejected))
    kind = EvidenceError if any(raw_problems(RawJob(folder)) for folder in folders) else ExecubenchError
    return kind("\n".join(f"{job_id} is left out of the results. {why}" for job_id, why in summary.rejected.items()))


def comparison_among(runs: Sequence[Path], store: Store) -> ComparisonResults | None:
    """Return the comparison that is to be reported: the one that is named, or the newest of a store with no job."""
    named = runs or ([] if store.job_ids() else newest_results(store.folders("results")))
    folders = [folder for folder in named if (folder / COMPARISON).exists()]
    if not folders:
        return None
    if len(named) > 1:
        raise ExecubenchError("A comparison can't be pooled with other results. Name it alone.")
    stated = read_record(folders[0] / COMPARISON, ComparisonResults)
    if not stated.paired:
        raise ExecubenchError(f"Make these results again with `execubench compare results {stated.a} {stated.b}`.")
    require_none(seal_problems(folders[0]), "Restore those files, or compare again.")
    return stated


def merged_grid(store: Store, runs: Sequence[Path]) -> Grid:
    """Return a new grid over the jobs of some runs, or with none, over every sealed job of the store."""
    grids = [read_record(run / GRID, Grid) for run in runs]
    job_ids = dict.fromkeys(job.job_id for grid in grids for job in grid.jobs) if runs else store.job_ids()
    names = ModelNames()
    asked = grids or _grids_of(store)
    records = _best_attempts(_sealed_jobs(store, job_ids, expected=bool(runs)))
    thresholds = _newest_thresholds(records, asked)
    jobs = [_grid_job(job, names, thresholds[_judged_alike(job.spec)]) for job in records]
    if not jobs:
        raise ExecubenchError(f"There is no finished job to report on in {store.root}. Start with `execubench run`.")
    covered = {(job.model, job.device, job.executorch, job.workload) for job in jobs}
    met = [gap for grid in grids for gap in grid.gaps] if runs else _gaps_of_earlier_runs(asked, jobs)
    gaps = {(gap.model, gap.device, gap.executorch, gap.workload, gap.bucket): gap for gap in met}.values()
    open_gaps = [gap for gap in gaps if (gap.model, gap.device, gap.executorch, gap.workload) not in covered]
    created = datetime.now(UTC)
    references = list(dict.fromkeys(link for grid in grids for link in grid.references))
    # Jobs that were added until an interval was narrow keep needing the wider intervals that allow for that.
    precision = max(filter(None, (grid.precision for grid in grids)), key=lambda each: len(each.looks), default=None)
    return Grid(
        run_id=new_run_id(created),
        created=created,
        jobs=jobs,
        gaps=open_gaps,
        references=references,
        precision=precision,
        label=grids[0].label if len(grids) == 1 else None,
        plan_limits=grids[0].plan_limits if len(grids) == 1 else PlanLimits(),
    )


def _grids_of(store: Store) -> list[Grid]:
    grids = []
    for folder in sorted(store.folders("results")):
        with suppress(EvidenceError):  # A comparison has no grid.
            grids.append(read_record(folder / GRID, Grid))
    return grids


def _newest_thresholds(jobs: Sequence[JobRecord], grids: Sequence[Grid]) -> dict[object, Thresholds]:
    """Return, for jobs that may pool, the thresholds of the newest run that asked for any. Else, the newest job's."""
    work = {job.job_id: _judged_alike(job.spec) for job in jobs}
    found = {work[job.job_id]: job.spec.protocol.thresholds for job in jobs}
    for grid in sorted(grids, key=lambda grid: grid.created):
        found |= {work[each.job_id]: each.thresholds for each in grid.jobs if each.thresholds and each.job_id in work}
    return found


def _judged_alike(spec: JobSpec) -> object:
    return spec.model.hashes, spec.device_id, spec.workloads[0].name, spec.protocol_sha256, spec.measurement_version


def _gaps_of_earlier_runs(grids: Sequence[Grid], jobs: Sequence[GridJob]) -> list[Gap]:
    """Return what the store's runs asked of these jobs' models and devices, and could not run."""
    measured = {(job.model, job.device) for job in jobs}
    gaps = (gap for grid in grids for gap in grid.gaps)
    return [gap for gap in gaps if (gap.model, gap.device) in measured and gap.state != "failed"]


def _sealed_jobs(store: Store, job_ids: Iterable[str], expected: bool) -> Iterator[JobRecord]:
    """Yield the records of the jobs that are sealed.

    ``expected`` says that some run lists these jobs, so that a missing folder is lost evidence.
    """
    for job_id in job_ids:
        folder = store.raw(job_id)
        if not is_sealed(folder) and (folder.exists() or not expected):
            log.warning("Leaving out %s: it is not sealed, so it is running or was killed", job_id)
            continue
        if is_copy(folder) and not expected:
            log.warning("Leaving out %s: it is a copy of a job, or was renamed", job_id)
            continue
        try:
            yield without_rows(RawJob(folder).job).model_copy(update={"job_id": job_id})
        except EvidenceError as error:
            raise EvidenceError(f"{error}\nRestore that folder, or report without it.") from None


def _best_attempts(jobs: Iterable[JobRecord]) -> list[JobRecord]:
    """Keep the best attempts at each job.

    An attempt that was cut short or contended must not spoil the cell that a later attempt at the same job completed.
    """
    attempts = defaultdict(list)
    kept = []
    for job in jobs:
        attempts[job.cache_key].append(job)
    for tries in attempts.values():
        complete = [job for job in tries if job.state == "complete"]
        quiet = [job for job in complete if not (job.contended and job.needs_quiet)]
        best = quiet or complete or [max(tries, key=lambda job: job.rows_finished)]
        for job_id in sorted({job.job_id for job in tries} - {job.job_id for job in best}):
            log.info("Leaving out %s: it was cut short or contended, and %s did better", job_id, best[0].job_id)
        kept += best
    return sorted(kept, key=lambda job: job.started)


def _grid_job(job: JobRecord, names: ModelNames, thresholds: Thresholds) -> GridJob:
    return GridJob(
        model=names.of(job.spec.model),
        device=job.device_label,
        executorch=job.spec.runtime.executorch,
        workload=job.spec.workload_label,
        job_id=job.job_id,
        replicate=job.spec.replicate,
        origin="earlier",
        thresholds=thresholds,
    )
