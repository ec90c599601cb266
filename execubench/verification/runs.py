"""The results of a run, against its sealed jobs."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from execubench.analysis.cells import CSV, PARQUET, read_csv, read_parquet, write_csv, write_parquet
from execubench.analysis.differences import differences, is_of_first_release
from execubench.analysis.history import history_up_to, sealed_summary
from execubench.analysis.pooling import without_rows
from execubench.analysis.rebuild import make_tables
from execubench.analysis.summarise import summarise
from execubench.analysis.validate import source_problems
from execubench.errors import EvidenceError
from execubench.models.files import is_name_of
from execubench.report.results import FILE_NAMES, HISTORY, pages_sha256, write_report
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.job import JobRecord
from execubench.schemas.summary import MetricHistory, Summary
from execubench.store.base import GRID, SUMMARY, Store
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import file_names_in, is_sealed, seal_problems
from execubench.verification.verdict import Verification

RECORDS = (GRID, SUMMARY, CSV, PARQUET)
ASKED = (
    f"of {GRID}: which jobs were asked for, their `origin`, the label, and the gaps, limits, references and precision"
)


def verify_run(results: Path, store: Store, data_dir: Path | None, found: Verification) -> None:
    grid = read_record(results / GRID, Grid)
    summary = read_record(results / SUMMARY, Summary)
    found.problems += [problem for source in summary.sources for problem in source_problems(store, source)]
    if found.problems or not check_grid(results, grid, summary, store, found):
        return
    with TemporaryDirectory(prefix="execubench-verify-") as name:
        tables = Path(name).joinpath
        for source in summary.sources:
            make_tables(store, source.job_id, tables, data_dir, summary.thresholds_of(source.job_id))
        check_summary(results, grid, summary, store, tables, found)
        history = _checked_history(results, summary, store, found)
        if found.problems:
            return

        def draw(folder: Path) -> None:
            write_report(folder, summary, grid, store, tables, _file_names(results), history)

        pages = set(file_names_in(results)) - {*RECORDS, FILE_NAMES, HISTORY}
        found.check_pages(results, pages, summary.pages_sha256, draw)
    found.only_hashed.append(f"the raw records of {len(summary.sources)} jobs, which also agree with each other")


def check_grid(results: Path, grid: Grid, summary: Summary, store: Store, found: Verification) -> bool:
    """Hold the grid's labels against the jobs' own records. Say whether a summary can be made of it."""
    accounted = [*(source.job_id for source in summary.sources), *summary.rejected]
    if sorted(accounted) != sorted({job.job_id for job in grid.jobs}) or len(accounted) != len(grid.jobs):
        found.add(results / SUMMARY, [f"its jobs are not those of {GRID}"])
        return False
    for job_id, why in summary.rejected.items():
        found.add(store.raw(job_id), [f"is left out of the results. {why}"])
    jobs = {source.job_id: without_rows(RawJob(store.raw(source.job_id)).job) for source in summary.sources}
    found.check_version(results / SUMMARY, summary.execubench, summary.grading, jobs.values())
    found.check_run_id(results / GRID, grid.run_id, grid.created)
    is_old = is_of_first_release(summary.execubench)
    if not is_old:
        found.compare(results / GRID, grid.model_dump(mode="json"), summary.execubench)
    for entry in (each for each in grid.jobs if each.job_id in jobs):
        job = jobs[entry.job_id]
        found.add(results / GRID, _wrong_labels(entry, job))
        if is_old and not is_name_of(entry.model, job.spec.model):
            # Only a job from the cache can have had another name. Newer results say so themselves.
            other = f"{entry.job_id} is listed as {entry.model}, and was measured as {job.spec.model.name}"
            if job.started < grid.created:
                found.only_hashed.append(f"a model's name: {other}")
            else:
                found.add(results / GRID, [other])
    found.derived.append(f"each job's labels in {GRID}")
    found.only_hashed.append(ASKED)
    return True


def check_summary(
    results: Path, grid: Grid, summary: Summary, store: Store, tables: Callable[[str], Path], found: Verification
) -> None:
    """Make the summary and its two tables again. ``tables`` gives each job's, freshly made."""
    version = summary.execubench
    derived = summarise(grid, store, summary.rejected, tables)
    as_stated = {"analysis_sha256": summary.analysis_sha256, "pages_sha256": summary.pages_sha256}
    if not is_of_first_release(version):
        as_stated |= {"pages_sha256": summary.pages_sha256 or "a hash"}
    found.compare(results / SUMMARY, derived.model_dump(mode="json") | as_stated, version)
    with TemporaryDirectory(prefix="execubench-verify-") as name:
        for file, write, read in ((CSV, write_csv, read_csv), (PARQUET, write_parquet, read_parquet)):
            write(Path(name, file), summary)
            try:
                wrong = list(differences(read(results / file), read(Path(name, file)), version))
            except EvidenceError as error:
                found.problems.append(str(error))
            else:
                found.add(results / file, (f"differs from {SUMMARY}: {each}" for each in wrong))
    found.derived.append(f"{SUMMARY}, {CSV}, {PARQUET}")


def _checked_history(results: Path, summary: Summary, store: Store, found: Verification) -> MetricHistory | None:
    """Return the history that the report shows. It is held against the earlier runs, if the store still has them."""
    if not (results / HISTORY).exists():
        return None
    stated = read_record(results / HISTORY, MetricHistory)
    earlier = [store.results(run_id) for run_id in stated.runs if run_id != summary.run_id]
    is_at_hand = all(is_sealed(folder) and not seal_problems(folder) for folder in earlier)
    if summary.pages_sha256 != pages_sha256() or not is_at_hand:
        found.only_hashed.append(f"{HISTORY}: some of its runs are gone or damaged, or another version made it")
        return stated
    derived = history_up_to(summary, list(map(sealed_summary, earlier)))
    found.compare(results / HISTORY, derived and derived.model_dump(mode="json"), summary.execubench)
    found.derived.append(f"{HISTORY}, from the summaries of {len(earlier)} earlier runs")
    return stated


def _wrong_labels(entry: GridJob, job: JobRecord) -> Iterator[str]:
    own = {
        # A job that failed before its probe does not say whether it was on this machine.
        "device": "host" if entry.device == "host" and not (job.device or job.farm) else job.device_label,
        "executorch": job.spec.runtime.executorch,
        "workload": job.spec.workload_label,
        "replicate": job.spec.replicate,
    }
    for name, value in own.items():
        if getattr(entry, name) != value:
            yield f"{entry.job_id} is listed with the {name} {getattr(entry, name)!r}, and its record has {value!r}"


def _file_names(results: Path) -> dict[str, str]:
    try:
        return {str(bucket): str(name) for bucket, name in json.loads((results / FILE_NAMES).read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return {}
