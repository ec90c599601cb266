"""The results of a sweep, against its sealed comparisons, or against the two runs that it sets side by side."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from execubench.analysis.compare.evidence import comparison_problems
from execubench.analysis.compare.rows import row_of, sealed_labels
from execubench.analysis.compare.unpaired import compare_results
from execubench.analysis.differences import is_of_first_release
from execubench.errors import EvidenceError
from execubench.harness.pairs.comparison import RECORD
from execubench.models.files import is_name_of
from execubench.report.compare import MARKDOWN, PLOT, write_comparison_pages
from execubench.report.results import HTML
from execubench.schemas.comparison import ComparisonRecord, ComparisonResults, ComparisonRow
from execubench.schemas.job import JobRecord, JobSpec
from execubench.store.base import COMPARISON, Store
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import file_names_in, is_sealed
from execubench.verification.verdict import Verification

ASKED = f"of {COMPARISON}: which models were asked for, why one has no figures, `margins` and `require_identical`"


def verify_comparison(results: Path, store: Store, data_dir: Path | None, found: Verification) -> None:
    file = results / COMPARISON
    stated = read_record(file, ComparisonResults)
    found.check_run_id(file, stated.run_id, stated.created)
    derive = _paired if is_sealed(results) else _unpaired
    derived = derive(file, stated, store, data_dir, found)
    if found.problems:
        return
    has_pages = stated.pages_sha256 or is_of_first_release(stated.execubench)
    as_stated = {"pages_sha256": stated.pages_sha256 if has_pages else "a hash"}
    found.compare(file, derived.model_dump(mode="json") | as_stated, stated.execubench)
    found.derived.append(COMPARISON)
    found.only_hashed.append(ASKED)
    loose = {name for name in (MARKDOWN, PLOT, HTML) if (results / name).exists()}
    pages = set(file_names_in(results)) - {COMPARISON} if is_sealed(results) else loose
    if not found.problems:
        found.check_pages(results, pages, stated.pages_sha256, partial(write_comparison_pages, stated, store=store))


def _unpaired(
    file: Path, stated: ComparisonResults, store: Store, data_dir: Path | None, found: Verification
) -> ComparisonResults:
    """Compare two runs again. Such results lie outside the store, and are not sealed."""
    if stated.paired:
        raise EvidenceError(f"{file.with_name('manifest.json')}: is missing")
    runs = [store.find_results(name) for name in (stated.a, stated.b)]
    derived = compare_results(runs[0], runs[1], stated.margin, stated.margins, data_dir)
    found.check_version(file, stated.execubench, stated.grading, [])
    found.only_hashed.append(f"the runs {stated.a} and {stated.b}, which `verify` takes too")
    return derived.model_copy(update={name: getattr(stated, name) for name in ("run_id", "created", "execubench")})


def _paired(
    file: Path, stated: ComparisonResults, store: Store, data_dir: Path | None, found: Verification
) -> ComparisonResults:
    folders = [store.folder(row.folder) for row in stated.models if row.folder]
    found.problems += [problem for folder in folders for problem in comparison_problems(folder)]
    if found.problems:
        return stated
    rows = [_row(file, row, stated, store, data_dir, found) for row in stated.models]
    jobs = [RawJob(launch).job for folder in folders for launch in sorted(folder.glob("*/"))[:1]]
    found.check_version(file, stated.execubench, stated.grading, jobs)
    labels = sealed_labels(store, stated.models)
    if labels is None:
        found.only_hashed.append("the names of files in `a` and `b`")
    a, b = labels or (stated.a, stated.b)
    found.only_hashed.append(f"the raw records of {len(folders)} comparisons, which also agree with each other")
    return stated.model_copy(update={"a": a, "b": b, "paired": True, "models": rows})


def _row(
    file: Path, row: ComparisonRow, stated: ComparisonResults, store: Store, data_dir: Path | None, found: Verification
) -> ComparisonRow:
    if row.folder is None:  # With no evidence, all that it can say is that it failed.
        said = {"reason": row.reason or "a reason", "evidence_lost": row.evidence_lost}
        return ComparisonRow.model_validate({"model": row.model, "device": row.device, "verdict": "failed", **said})
    folder = store.folder(row.folder)
    record = read_record(folder / RECORD, ComparisonRecord)
    specs = [arm.launch for arm in record.spec.arms]
    design = record.spec.design
    if stated.margin != design.margin:
        found.add(file, [f"margin is {stated.margin}, and {row.folder} was measured for {design.margin}"])
    if design.stage_margins and design.stage_margins != stated.margins.of_stages(stated.margin):
        found.add(file, [f"{row.folder} was measured for other margins of prefill and decode"])
    if not record.spec.labels:
        found.add(
            file,
            (each for label, spec in zip((stated.a, stated.b), specs, strict=True) for each in _unlike(label, spec)),
        )
    if is_of_first_release(stated.execubench) and not is_name_of(row.model, specs[0].model):
        other = f"{row.folder} is listed as {row.model}, and was measured as {specs[0].model.name}"
        if _was_cached(row.folder, stated, store):
            found.only_hashed.append(f"a model's name: {other}")
        else:
            found.add(file, [other])
    jobs = [RawJob(launch).job for launch in folder.glob("*/")]
    device = _device_label(jobs, specs[0], row.device)
    return row_of(store, row.folder, row.model, device, len(stated.models), stated.margins, data_dir, row.thresholds)


def _device_label(jobs: list[JobRecord], spec: JobSpec, stated: str) -> str:
    """Return the device's name. With no probe, nothing says whether it was this machine."""
    unknown = "host" if stated == "host" and not any(job.farm for job in jobs) else spec.device_id
    return next((job.device_label for job in jobs if job.device), unknown)


def _was_cached(folder: str, stated: ComparisonResults, store: Store) -> bool:
    """Say whether an earlier sweep has the same comparison."""
    earlier = (each / COMPARISON for each in store.folders("results") if each.name < stated.run_id)
    return any(file.exists() and folder in file.read_text(encoding="utf-8") for file in earlier)


def _unlike(label: str, spec: JobSpec) -> Iterator[str]:
    """Yield what an arm's name says, and its record does not. Version 0.1 sealed no names."""
    runtime = spec.runtime
    for part in label.split(", "):
        version = re.fullmatch("ExecuTorch (.+)", part)
        threads = re.fullmatch("([0-9]+) threads?", part)
        if (version and version[1] != runtime.executorch) or (threads and int(threads[1]) != runtime.threads):
            yield f"an arm is called {label!r}, and its record has no {part}"
