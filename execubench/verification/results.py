"""A results folder of a run or a comparison, against the sealed raw folders that it was made from."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from execubench.analysis.history import history_up_to, sealed_summary
from execubench.analysis.stages import make_tables, raw_problems
from execubench.analysis.summarise import summarise
from execubench.analysis.tables import CSV, PARQUET, write_csv, write_parquet
from execubench.common.hashing import sha256_file
from execubench.compare.gates import with_gates
from execubench.compare.pages import MARKDOWN, PLOT, write_comparison_pages
from execubench.compare.rows import comparison_problems, row_again, sealed_labels
from execubench.compare.unpaired import compare_results
from execubench.errors import EvidenceError
from execubench.harness.pairs import RECORD
from execubench.report.results import FILE_NAMES, HISTORY, HTML, write_report
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.job import JobRecord
from execubench.schemas.manifest import Manifest
from execubench.schemas.pairs import ComparisonRecord
from execubench.schemas.summary import MetricHistory, Summary
from execubench.store.base import COMPARISON, GRID, SUMMARY, Store, new_run_id, run_id_of
from execubench.store.opening import store_of
from execubench.store.raw import RawJob
from execubench.store.records import MANIFEST, file_names_in, is_sealed, read_bytes, read_record, seal_problems
from execubench.verification.checker import Checker, Verification

RECORDS = (GRID, SUMMARY, CSV, PARQUET)
ASKED_OF_A_RUN = (
    f"of {GRID}: which jobs were asked for, their `origin` and thresholds, the label, and the gaps, limits, "
    "references and precision"
)
ASKED_OF_A_COMPARISON = (
    f"of {COMPARISON}: which models were asked for, why one has no figures, the work that could not be planned, the "
    "margins, the thresholds, the skipped gates and `require_identical`"
)


def verify_results(
    results: Path, data_dir: Path | None = None, store: Store | None = None, tables: Path | None = None
) -> Verification:
    """Check a run's or a comparison's seals, and derive all that it states again.

    ``store`` has the runs of a comparison that `compare results` wrote, which lies in none. ``tables`` is an empty
    folder, in which a run's tables are left for the caller.
    """
    found = Verification(results)
    is_loose = is_comparison(results) and not is_sealed(results)
    try:
        if is_comparison(results):
            check_comparison(results, store if store and is_loose else store_of(results), data_dir, found)
        else:
            with TemporaryDirectory(prefix="execubench-verify-") as scratch:
                _check_run(results, (tables or Path(scratch)).joinpath, data_dir, found)
        if not is_loose and read_record(results / MANIFEST, Manifest).id != run_id_of(results):
            found.add(results / MANIFEST, ["is the manifest of another run"])
    except EvidenceError as error:
        found.problems.append(str(error))
    if not is_loose:
        found.problems += seal_problems(results)
    return found


def is_comparison(results: Path) -> bool:
    return (results / COMPARISON).exists() and not (results / GRID).exists()


def read_results(results: Path) -> Summary | ComparisonResults:
    if is_comparison(results):
        return read_record(results / COMPARISON, ComparisonResults)
    return read_record(results / SUMMARY, Summary)


def _check_run(results: Path, tables: Callable[[str], Path], data_dir: Path | None, found: Verification) -> None:
    store = store_of(results)
    summary = read_record(results / SUMMARY, Summary)
    checker = Checker(summary, found)

    def check_job(raw: RawJob) -> None:
        found.problems += raw_problems(raw)
        if not found.problems:
            make_tables(raw, tables(raw.folder.name), data_dir)

    grid = check_run_records(results, summary, check_job, tables, checker)
    if found.problems:
        return
    history = _checked_history(results, summary, store, checker)
    if names := _file_names(results):
        found.only_hashed.append(f"{FILE_NAMES}: what the report calls your files of questions")
    pages = set(file_names_in(results)) - {*RECORDS, FILE_NAMES, HISTORY}
    checker.check_pages(results, pages, lambda drawn: write_report(drawn, summary, grid, store, tables, names, history))


def check_run_records(
    results: Path,
    summary: Summary,
    check_job: Callable[[RawJob], None],
    tables: Callable[[str], Path],
    checker: Checker,
) -> Grid:
    """Check all of a run but its pages. ``check_job`` checks a job's raw folder, and makes its ``tables``."""
    found = checker.found
    store = store_of(results)
    grid = read_record(results / GRID, Grid)
    manifests = {source.job_id: source.manifest_sha256 for source in summary.sources}
    if sorted([*manifests, *summary.rejected]) != sorted(job.job_id for job in grid.jobs):
        raise EvidenceError(f"{results / SUMMARY}: its jobs are not those of {GRID}")
    used = [job for job in grid.jobs if job.job_id in manifests]

    def check(job: GridJob) -> None:
        raw = RawJob(store.raw(job.job_id), job.thresholds)
        check_job(raw)
        if not found.problems:
            _require_source(raw.folder, manifests[job.job_id])
            found.add(results / GRID, _wrong_labels(job, raw.job))
            checker.check_newest(results / SUMMARY, [raw.job.execubench])

    for job in used:
        check(job)
    for job_id, why in summary.rejected.items():
        found.add(store.raw(job_id), [f"is left out of the results. {why}"])
    if found.problems:
        return grid
    _check_run_id(results / GRID, grid, found)
    checker.compare_record(results / GRID, grid)
    checker.compare_record(results / SUMMARY, summarise(grid, store, summary.rejected, tables))
    with TemporaryDirectory(prefix="execubench-verify-") as scratch:
        for name, write in ((CSV, write_csv), (PARQUET, write_parquet)):
            write(Path(scratch, name), summary)
            checker.compare_table(results / name, Path(scratch, name))
    found.derived += [f"each job's labels in {GRID}", SUMMARY, CSV, PARQUET]
    found.only_hashed += [ASKED_OF_A_RUN, f"the raw records of {len(used)} jobs, which also agree with each other"]
    return grid


def _require_source(folder: Path, manifest_sha256: str | None) -> None:
    if sha256_file(folder / MANIFEST) != manifest_sha256:
        raise EvidenceError(f"{folder / MANIFEST}: is not the manifest that these results were made from")


def _check_run_id(file: Path, record: Grid | ComparisonResults, found: Verification) -> None:
    if record.run_id.partition("-")[0] != new_run_id(record.created).partition("-")[0]:
        found.add(file, ["its run_id is not of the time at which it was created"])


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


def _checked_history(results: Path, summary: Summary, store: Store, checker: Checker) -> MetricHistory | None:
    """Return the history that the report shows, after deriving it from the earlier runs' summaries."""
    file = results / HISTORY
    if not file.exists():
        return None
    stated = read_record(file, MetricHistory)
    earlier = [store.results(run_id) for run_id in stated.runs if run_id != summary.run_id]
    if lost := [folder.name for folder in earlier if seal_problems(folder)]:
        checker.found.not_checked[str(file)] = f"these earlier runs are gone or damaged: {', '.join(lost)}"
        return stated
    derived = history_up_to(summary, list(map(sealed_summary, earlier)))
    checker.compare(file, json.loads(read_bytes(file)), derived and derived.model_dump(mode="json"))
    checker.found.derived.append(f"{HISTORY}, from the summaries of {len(earlier)} earlier runs")
    return stated


def _file_names(results: Path) -> dict[str, str]:
    try:
        return {str(bucket): str(name) for bucket, name in json.loads((results / FILE_NAMES).read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError) as error:
        raise EvidenceError(f"{results / FILE_NAMES}: can't be read ({error})") from error


def check_comparison(results: Path, store: Store, data_dir: Path | None, found: Verification) -> None:
    file = results / COMPARISON
    stated = read_record(file, ComparisonResults)
    checker = Checker(stated, found)
    _check_run_id(file, stated, found)
    if is_sealed(results):
        folders = [store.folder(row.folder) for row in stated.models if row.folder]
        found.problems += [problem for folder in folders for problem in comparison_problems(folder)]
        if found.problems:
            return
        rows = [_row(file, row, stated, store, data_dir, checker) for row in stated.models]
        if not (labels := sealed_labels(store, stated.models)):
            found.only_hashed.append("the names of files in `a` and `b`")
        a, b = labels or (stated.a, stated.b)
        derived = with_gates(stated.model_copy(update={"a": a, "b": b, "paired": True, "models": rows}))
        found.only_hashed.append(f"the raw records of {len(folders)} comparisons, which also agree with each other")
        pages = set(file_names_in(results)) - {COMPARISON}
    elif stated.paired:
        raise EvidenceError(f"{results / MANIFEST}: is missing")
    else:  # What `compare results` wrote lies outside the store, among any other files.
        runs = [store.find_results(name) for name in (stated.a, stated.b)]
        found.remake = ["compare", "results", *map(str, runs), "--out", "NEW_FOLDER"]
        derived = compare_results(runs[0], runs[1], stated.margin, stated.margins, stated.skip_gates, data_dir)
        derived = derived.model_copy(update={"run_id": stated.run_id, "created": stated.created})
        found.only_hashed.append(f"the runs {stated.a} and {stated.b}, which `verify` takes too")
        pages = {name for name in (MARKDOWN, PLOT, HTML) if (results / name).exists()}
    checker.compare_record(file, derived)
    found.derived.append(COMPARISON)
    found.only_hashed.append(ASKED_OF_A_COMPARISON)
    checker.check_pages(results, pages, partial(write_comparison_pages, stated, store=store))


def _row(
    file: Path, row: ComparisonRow, stated: ComparisonResults, store: Store, data_dir: Path | None, checker: Checker
) -> ComparisonRow:
    if row.folder is None:  # With no evidence, all that it can say is that it failed.
        said = {"reason": row.reason or "a reason", "evidence_lost": row.evidence_lost}
        return ComparisonRow.model_validate({"model": row.model, "device": row.device, "verdict": "failed", **said})
    folder = store.folder(row.folder)
    _require_source(folder, row.manifest_sha256)
    record = read_record(folder / RECORD, ComparisonRecord)
    checker.found.add(file, _unlike_its_record(stated, record))
    jobs = [RawJob(launch).job for launch in folder.glob("*/")]
    checker.check_newest(file, {job.execubench for job in jobs})
    # With no probe, nothing says whether the device was this machine.
    is_host = row.device == "host" and not any(job.farm for job in jobs)
    unprobed = "host" if is_host else record.spec.arms[0].launch.device_id
    device = next((job.device_label for job in jobs if job.device), unprobed)
    return row_again(stated, row.model_copy(update={"device": device}), store, data_dir)


def _unlike_its_record(stated: ComparisonResults, record: ComparisonRecord) -> Iterator[str]:
    design = record.spec.design
    if stated.margin != design.margin:
        yield f"margin is {stated.margin}, and {record.id} was measured for {design.margin}"
    if design.stage_margins and design.stage_margins != stated.margins.of_stages(stated.margin):
        yield f"{record.id} was measured for other margins of prefill and decode"
