"""Whether results still follow from their raw bytes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from execubench.analysis.cells import CSV, PARQUET, read_csv, read_parquet, write_csv, write_parquet
from execubench.analysis.compare.evidence import comparison_problems
from execubench.analysis.compare.rows import row_of
from execubench.analysis.rebuild import make_tables
from execubench.analysis.summarise import summarise
from execubench.analysis.validate import raw_problems, same
from execubench.analysis.version import analysis_sha256
from execubench.errors import EvidenceError
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Source, Summary
from execubench.store.base import COMPARISON, GRID, SUMMARY, Store
from execubench.store.opening import store_of
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST, seal_problems
from execubench.workloads.grading_version import graded_by

OTHER_VERSION = (
    "another version of execubench made these results, and may have graded them differently; "
    "`execubench report` gives this version's numbers"
)


def results_problems(results: Path, data_dir: Path | None = None) -> list[str]:
    """Check the hashes of a run's or a sweep's results, and compute every number again from the sealed folders."""
    derive_again = _sweep_problems if (results / COMPARISON).exists() else _run_problems
    try:
        problems = derive_again(results, store_of(results), data_dir)
    except EvidenceError as error:
        problems = [str(error)]
    return problems + seal_problems(results)


def _sweep_problems(results: Path, store: Store, data_dir: Path | None) -> list[str]:
    stored = read_record(results / COMPARISON, ComparisonResults)
    rows = stored.models
    problems = []
    for row in rows:
        if not row.folder:
            continue
        if altered := comparison_problems(store.folder(row.folder)):
            problems += altered
            continue
        with graded_by(stored.grading):
            computed = row_of(store, row.folder, row.model, row.device, len(rows), stored.margins, data_dir)
        stated = row.model_dump(mode="json", exclude_unset=True)
        wrong = differences(stated, computed.model_dump(mode="json"), row.model, whole=False)
        problems += [f"{results / COMPARISON}: {each}" for each in wrong]
    return problems


def _run_problems(results: Path, store: Store, data_dir: Path | None) -> list[str]:
    grid = read_record(results / GRID, Grid)
    summary = read_record(results / SUMMARY, Summary)
    if altered := [problem for source in summary.sources for problem in source_problems(store, source)]:
        return altered
    accounted = {source.job_id for source in summary.sources} | summary.rejected.keys()
    if accounted != {job.job_id for job in grid.jobs}:
        return [f"{results / SUMMARY}: its jobs are not those of {GRID}"]
    problems = [f"{store.raw(job_id)}: is left out of the results. {why}" for job_id, why in summary.rejected.items()]
    with tempfile.TemporaryDirectory(prefix="execubench-verify-") as name, graded_by(summary.grading):
        scratch = Path(name)
        for source in summary.sources:
            make_tables(store, source.job_id, scratch.joinpath, data_dir)
        computed = summarise(grid, store, summary.rejected, scratch.joinpath, stated=summary)
        return [*wrong_numbers(results, summary, computed), *wrong_tables(results, summary, scratch), *problems]


def source_problems(store: Store, source: Source) -> list[str]:
    raw = RawJob(store.raw(source.job_id))
    problems = raw_problems(raw)
    if not problems and raw.manifest_sha256 != source.manifest_sha256:
        return [f"{raw.folder / MANIFEST}: is not the manifest that these results were made from"]
    return problems


def summary_differences(results: Path, summary: Summary, stored: Any, computed: Any, path: str = "") -> list[str]:
    """List where a stored summary differs from the computed one.

    Of results from another version, all that they state must hold, but they need not state what was added since.
    """
    current = summary.analysis_sha256 == analysis_sha256()
    found = list(differences(stored, computed, path, current))
    return [f"{results / SUMMARY}: {each}" for each in ([OTHER_VERSION] if found and not current else []) + found]


def wrong_numbers(results: Path, summary: Summary, computed: Summary) -> list[str]:
    stored = summary.model_dump(mode="json", exclude={"analysis_sha256"}, exclude_unset=True)
    return summary_differences(results, summary, stored, computed.model_dump(mode="json", exclude={"analysis_sha256"}))


def wrong_tables(results: Path, summary: Summary, scratch: Path) -> Iterator[str]:
    current = summary.analysis_sha256 == analysis_sha256()
    for name, write, read in ((CSV, write_csv, read_csv), (PARQUET, write_parquet, read_parquet)):
        write(scratch / name, summary)
        try:
            found = differences(read(results / name), read(scratch / name), "", current)
            yield from (f"{results / name}: differs from {SUMMARY}: {each}" for each in found)
        except EvidenceError as error:
            yield str(error)


def differences(stored: Any, computed: Any, path: str, whole: bool) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(computed, dict):
        for key in stored | computed if whole else stored:
            yield from differences(stored.get(key), computed.get(key), f"{path}.{key}".lstrip("."), whole)
    elif isinstance(stored, list) and isinstance(computed, list) and len(stored) == len(computed):
        for index, (left, right) in enumerate(zip(stored, computed, strict=True)):
            label = right.get("id", index) if isinstance(right, dict) else index
            yield from differences(left, right, f"{path}[{label}]", whole)
    elif not same(stored, computed):
        yield f"{path or 'the table'} is {stored!r:.80}, but should be {computed!r:.80}"
