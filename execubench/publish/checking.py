"""`verify` for a published folder."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from execubench.analysis.cells import CSV, PARQUET
from execubench.analysis.parsing.parse import parse_job
from execubench.analysis.rebuild import make_tables
from execubench.analysis.summarise import summarise
from execubench.analysis.tables import TableRow, read_columns, read_table
from execubench.analysis.validate import raw_problems
from execubench.analysis.verify import differences, wrong_numbers, wrong_tables
from execubench.common.hashing import sha256_file
from execubench.errors import EvidenceError
from execubench.publish.flat_tables import DATA, write_flat_tables
from execubench.publish.withholding import is_restricted
from execubench.schemas.grid import Grid
from execubench.schemas.manifest import Manifest
from execubench.schemas.publication import Publication
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, SUMMARY
from execubench.store.local import LocalStore
from execubench.store.raw import JOB, REQUESTS, RawJob
from execubench.store.records import read_record
from execubench.store.seal import LITTER, MANIFEST
from execubench.workloads.grading_version import graded_by

PUBLICATION = "publication.json"
RESULT_FILES = (GRID, SUMMARY, CSV, PARQUET, MANIFEST)


def publication_problems(folder: Path, data_dir: Path | None = None) -> list[str]:
    try:
        publication = read_record(folder / PUBLICATION, Publication)
        return list(_file_problems(folder, publication)) or list(_number_problems(folder, publication, data_dir))
    except EvidenceError as error:
        return [str(error)]


def _file_problems(folder: Path, publication: Publication) -> Iterator[str]:
    """Check a published folder's files against its list.

    git and the Hub's client add files whose names start with a dot.
    """
    paths = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file() and file.name not in LITTER)
    present = {path.as_posix() for path in paths if not path.parts[0].startswith(".")} - {PUBLICATION}
    yield from (f"{folder / path}: was added" for path in sorted(present - {each.path for each in publication.files}))
    for each in publication.files:
        if each.path not in present or sha256_file(folder / each.path) != each.sha256:
            yield f"{folder / each.path}: is missing, or was changed after publishing"
        elif each.path.startswith(("raw/", "results/")) and (path := PurePosixPath(each.path)).name != MANIFEST:
            kind, owner, *inside = path.parts
            sealed = {
                entry.path: entry.sha256 for entry in read_record(folder / kind / owner / MANIFEST, Manifest).files
            }
            may_differ = owner in publication.withheld and path.name in (JOB, REQUESTS)
            if sealed.get("/".join(inside)) != each.source_sha256 or (
                each.sha256 != each.source_sha256 and not may_differ
            ):
                yield f"{folder / each.path}: is not the file that was sealed"


def _number_problems(folder: Path, publication: Publication, data_dir: Path | None) -> Iterator[str]:
    public = LocalStore(folder)
    results = public.results(publication.run_id)
    grid = read_record(results / GRID, Grid)
    summary = read_record(results / SUMMARY, Summary)
    with tempfile.TemporaryDirectory(prefix="execubench-verify-") as name, graded_by(summary.grading):
        scratch = Path(name)
        for job_id in (source.job_id for source in summary.sources):
            if job_id in publication.withheld:
                yield from _withheld_problems(RawJob(public.raw(job_id)), public.tables(job_id), scratch / job_id)
            else:
                yield from raw_problems(RawJob(public.raw(job_id)))
                make_tables(public, job_id, scratch.joinpath, data_dir)
        computed_summary = summarise(grid, public, summary.rejected, scratch.joinpath, stated=summary)
        yield from wrong_numbers(results, summary, computed_summary)
        yield from wrong_tables(results, summary, scratch)
        write_flat_tables(scratch / DATA, summary, results, scratch)
        for name in ("cells", "requests", "scores"):
            stated, computed = (read_columns(each / DATA, name) for each in (folder, scratch))
            if not stated.equals(computed) and any(differences(stated.to_pylist(), computed.to_pylist(), "", False)):
                yield f"{folder / DATA / name}.parquet: does not follow from the raw files"


def _withheld_problems(raw: RawJob, given: Path, tables: Path) -> Iterator[str]:
    """Check a job whose prompts are withheld.

    Its times, memory and heat are computed again. Its scores, and whether a reply loops, are taken as given.
    """
    if not is_restricted(raw.job):
        yield f"{raw.folder}: is withheld, although its licence is open"
    parse_job(raw, tables)
    stated, computed = (list(map(_without_loops, read_table(each, "requests"))) for each in (given, tables))
    yield from (f"{given / 'requests.parquet'}: {each}" for each in differences(stated, computed, "", whole=False))
    shutil.copytree(given, tables, dirs_exist_ok=True)


def _without_loops(request: TableRow) -> TableRow:
    return request | {"flags": [flag for flag in request["flags"] if flag != "degenerate"]}
