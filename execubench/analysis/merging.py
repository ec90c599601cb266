"""One grid over the jobs of several runs, in which each model has one name."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from execubench.analysis.pooling import without_rows
from execubench.errors import EvidenceError, ExecubenchError, choices_hint
from execubench.models.files import VERSION_MARK, without_version
from execubench.schemas.grid import Gap, Grid, GridJob, ReferenceLink
from execubench.schemas.job import JobRecord, JobSpec
from execubench.schemas.plan import PlanLimits
from execubench.schemas.protocol import Thresholds
from execubench.store.base import GRID, Store, grids_in, new_run_id
from execubench.store.raw import RawJob
from execubench.store.records import is_copy, is_sealed, read_record

log = logging.getLogger(__name__)

# The first that tells all the versions apart is taken.
VERSION_FORMS = ("{label}", "{job.started:%Y-%m-%d}", "{job.started:%Y-%m-%d %H:%M:%S}", "{job.job_id}")


def merged_grid(store: Store, runs: Sequence[Path], without_devices: Collection[str] = ()) -> Grid:
    """Return a new grid over the jobs of some runs, or with none, over every sealed job of the store."""
    grids = [read_record(run / GRID, Grid) for run in runs]
    job_ids = dict.fromkeys(job.job_id for grid in grids for job in grid.jobs) if runs else store.job_ids()
    # The last word on names is that of a run's plan, and not that of a later report.
    asked = sorted(
        grids or grids_in(sorted(store.folders("results"))), key=lambda grid: (_is_of_a_plan(grid), grid.created)
    )
    device_names = {device: name for grid in asked for device, name in grid.device_names.items()}
    records = _best_attempts(_sealed_jobs(store, job_ids, expected=bool(runs)))
    left_out = _chosen_devices(without_devices, records, device_names)
    gone = {job.device_label for job in records if job.spec.device_id in left_out}
    records = [job for job in records if job.spec.device_id not in left_out]
    thresholds = _newest_thresholds(records, asked)
    names = _model_names(records, asked)
    jobs = [_grid_job(job, names[job.spec.model.hashes], thresholds[_judged_alike(job.spec)]) for job in records]
    gone -= {job.device for job in jobs}
    now = {job.job_id: job.model for job in jobs}
    renamed = {job.model: now[job.job_id] for grid in asked for job in grid.jobs if job.job_id in now}
    if not jobs:
        raise ExecubenchError(f"There is no finished job to report on in {store.root}. Start with `execubench run`.")
    covered = {(job.model, job.device, job.executorch, job.workload) for job in jobs}
    met = [gap for grid in grids for gap in grid.gaps] if runs else _gaps_of_earlier_runs(asked, jobs)
    met = [gap.model_copy(update={"model": renamed.get(gap.model, gap.model)}) for gap in met if gap.device not in gone]
    gaps = {(gap.model, gap.device, gap.executorch, gap.workload, gap.bucket): gap for gap in met}.values()
    open_gaps = [gap for gap in gaps if (gap.model, gap.device, gap.executorch, gap.workload) not in covered]
    created = datetime.now(UTC)
    links = ({side: renamed.get(name, name) for side, name in link} for grid in grids for link in grid.references)
    references = list(dict.fromkeys(ReferenceLink(**each) for each in links))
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
        title=next((grid.title for grid in reversed(asked) if grid.title), None),
        device_names={job.spec.device_id: name for job in records if (name := device_names.get(job.spec.device_id))},
        plan_limits=grids[0].plan_limits if len(grids) == 1 else PlanLimits(),
    )


def _is_of_a_plan(grid: Grid) -> bool:
    return any(job.origin != "earlier" for job in grid.jobs)


def _chosen_devices(wanted: Collection[str], jobs: Sequence[JobRecord], names: Mapping[str, str]) -> set[str]:
    """Return the ids of the devices that are meant by their ids, or by what a report calls them."""
    ids = defaultdict(set)
    for job in jobs:
        for name in filter(None, (job.spec.device_id, job.device_label, names.get(job.spec.device_id))):
            ids[name].add(job.spec.device_id)
    for name in set(wanted) - ids.keys():
        raise ExecubenchError(f"These runs have no device {name!r}. {choices_hint(name, ids)}")
    return {each for name in wanted for each in ids[name]}


def _model_names(jobs: Sequence[JobRecord], grids: Sequence[Grid]) -> dict[object, str]:
    """Name each file as the newest run did. Files of one name get the label or the date of their first run."""
    models = {job.job_id: job.spec.model for job in jobs}
    names: dict[object, str] = {job.spec.model.hashes: job.spec.model.name for job in jobs}
    labels: dict[object, str] = {}
    for grid in grids:
        for entry in (each for each in grid.jobs if each.job_id in models):
            names[models[entry.job_id].hashes] = without_version(entry.model)
            if label := entry.model.partition(VERSION_MARK)[2] or grid.label:
                labels.setdefault(models[entry.job_id].hashes, label)
    firsts: dict[object, JobRecord] = {job.spec.model.hashes: job for job in reversed(jobs)}
    by_name = defaultdict(list)
    for hashes, name in names.items():
        by_name[name].append(hashes)
    for name, alike in ((name, alike) for name, alike in by_name.items() if len(alike) > 1):
        for form in VERSION_FORMS:
            versions = [form.format(label=labels.get(each), job=firsts[each]) for each in alike]
            if len(set(versions)) == len(alike) and ("label" not in form or all(map(labels.get, alike))):
                break
        names |= {hashes: f"{name}{VERSION_MARK}{version}" for hashes, version in zip(alike, versions, strict=True)}
    return names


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


def _grid_job(job: JobRecord, name: str, thresholds: Thresholds) -> GridJob:
    return GridJob(
        model=name,
        device=job.device_label,
        executorch=job.spec.runtime.executorch,
        workload=job.spec.workload_label,
        job_id=job.job_id,
        replicate=job.spec.replicate,
        origin="earlier",
        thresholds=thresholds,
    )
