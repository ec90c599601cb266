"""Whether results still follow from their raw bytes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from execubench.analysis.rebuild import make_tables
from execubench.analysis.summarise import summarise
from execubench.analysis.validate import raw_problems, same
from execubench.errors import EvidenceError
from execubench.report.cells import CSV, PARQUET, read_csv, read_parquet, write_csv, write_parquet
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Source, Summary
from execubench.store.local import GRID, SUMMARY, Store, store_of
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST, seal_problems


def results_problems(results: Path, data_dir: Path | None = None) -> list[str]:
    """Hashes are checked first. Then every number is computed again, without the store's parsed tables."""
    problems, store = seal_problems(results), store_of(results)
    try:
        grid, summary = read_record(results / GRID, Grid), read_record(results / SUMMARY, Summary)
    except EvidenceError as error:
        return [str(error), *problems]
    if altered := [problem for source in summary.sources for problem in source_problems(store, source)]:
        return altered + problems
    accounted = {source.job_id for source in summary.sources} | summary.rejected.keys()
    if accounted != {job.job_id for job in grid.jobs}:
        return [f"{results / SUMMARY}: its jobs are not those of {GRID}", *problems]
    with tempfile.TemporaryDirectory(prefix="execubench-verify-") as name:
        scratch = Path(name)
        for source in summary.sources:
            make_tables(store, source.job_id, scratch.joinpath, data_dir)
        computed = summarise(grid, store, summary.rejected, scratch.joinpath)
        return [*_wrong_numbers(results, summary, computed, scratch), *problems]


def source_problems(store: Store, source: Source) -> list[str]:
    raw = RawJob(store.raw(source.job_id))
    problems = raw_problems(raw)
    if not problems and raw.manifest_sha256 != source.manifest_sha256:
        return [f"{raw.folder / MANIFEST}: is not the manifest that these results were made from"]
    return problems


def _wrong_numbers(results: Path, summary: Summary, computed: Summary, scratch: Path) -> Iterator[str]:
    found = differences(summary.model_dump(mode="json"), computed.model_dump(mode="json"))
    yield from (f"{results / SUMMARY}: {difference}" for difference in found)
    for name, write, read in ((CSV, write_csv, read_csv), (PARQUET, write_parquet, read_parquet)):
        write(scratch / name, computed)
        try:
            yield from (f"{results / name}: {each}" for each in differences(read(results / name), read(scratch / name)))
        except EvidenceError as error:
            yield str(error)


def differences(stored: Any, computed: Any, path: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(computed, dict):
        for key in stored | computed:
            yield from differences(stored.get(key), computed.get(key), f"{path}.{key}".lstrip("."))
    elif isinstance(stored, list) and isinstance(computed, list) and len(stored) == len(computed):
        for index, (left, right) in enumerate(zip(stored, computed, strict=True)):
            label = right.get("id", index) if isinstance(right, dict) else index
            yield from differences(left, right, f"{path}[{label}]")
    elif not same(stored, computed):
        yield f"{path or 'the table'} is {stored!r:.80}, but the raw files give {computed!r:.80}"
