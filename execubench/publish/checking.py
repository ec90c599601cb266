"""`verify` for a published folder."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from execubench.analysis.differences import differences, is_of_first_release, release_of
from execubench.analysis.parsing.parse import parse_job
from execubench.analysis.rebuild import make_tables
from execubench.analysis.tables import TableRow, read_columns, read_table, write_table
from execubench.analysis.trace import NEXT_STEP, find_cell
from execubench.analysis.validate import record_problems, require_none
from execubench.common.hashing import sha256_file
from execubench.errors import EvidenceError, ExecubenchError
from execubench.publish.comparisons import derive_comparison
from execubench.publish.flat_tables import DATA, FLAT_TABLES, write_flat_tables
from execubench.publish.layout import WITHHELD_TABLES, copied_paths, write_pages
from execubench.publish.signature import signature_file, signer_of
from execubench.publish.withholding import is_restricted
from execubench.schemas.grid import Grid
from execubench.schemas.manifest import Manifest, Publication, PublishedFile
from execubench.schemas.protocol import Thresholds
from execubench.schemas.summary import Summary
from execubench.store.base import COMPARISON, GRID, PUBLICATION, SUMMARY
from execubench.store.opening import LocalStore
from execubench.store.raw import JOB, REQUESTS, RawJob
from execubench.store.records import read_record
from execubench.store.seal import LITTER, MANIFEST
from execubench.verification.runs import check_grid, check_summary
from execubench.verification.verdict import Verification
from execubench.workloads.base import GRADING_VERSION

# What a job's records can't show once its rows and prompts are replaced by hashes.
OF_WITHHELD_TEXT = (": cache_key is ", ": prompt_sha256 is ")


def verify_publication(folder: Path, data_dir: Path | None = None, signers: Path | None = None) -> Verification:
    found = Verification()
    try:
        _check_signature(folder / PUBLICATION, signers, found)
        publication = read_record(folder / PUBLICATION, Publication)
        found.problems += file_problems(folder, publication)
        is_comparison = (LocalStore(folder).results(publication.run_id) / COMPARISON).exists()
        derive = derive_comparison if is_comparison else _derive
        if not found.problems:
            derive(folder, publication, data_dir, found)
    except EvidenceError as error:
        found.problems.append(str(error))
    return found


def publication_problems(folder: Path, data_dir: Path | None = None) -> list[str]:
    return verify_publication(folder, data_dir).problems


def require_traceable(results: Path, cell_name: str) -> None:
    """Check the files of a published run, and that a cell's records are there in full."""
    folder = results.parents[1]
    publication = read_record(folder / PUBLICATION, Publication)
    require_none(list(file_problems(folder, publication)), NEXT_STEP)
    if set(find_cell(read_record(results / SUMMARY, Summary), cell_name).jobs) & set(publication.withheld):
        raise ExecubenchError("This work's prompts are withheld, so it can't be traced. `verify` checks what it can.")


def file_problems(folder: Path, publication: Publication) -> Iterator[str]:
    """Check a published folder's files against its list. git and the Hub's client add some that start with a dot."""
    paths = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file() and file.name not in LITTER)
    present = {path.as_posix() for path in paths if not path.parts[0].startswith(".")}
    present -= {PUBLICATION, signature_file(Path(PUBLICATION)).name}
    yield from (f"{folder / path}: was added" for path in sorted(present - {each.path for each in publication.files}))
    for each in publication.files:
        file = folder / each.path
        if each.path not in present or (file.stat().st_size, sha256_file(file)) != (each.bytes, each.sha256):
            yield f"{file}: is missing, or was changed after publishing"


def _check_signature(file: Path, signers: Path | None, found: Verification) -> None:
    signature = signature_file(file)
    if signers is None:
        if signature.exists():
            found.only_hashed.append("the folder's signature was not checked: pass the publisher's key with --signer")
    elif fingerprint := signer_of(file, signers):
        found.signer = fingerprint
    else:
        problem = f"is not a signature of this folder by a key in {signers.name}"
        found.add(signature, [problem if signature.exists() else "is missing, so the folder is not signed"])


def _derive(folder: Path, publication: Publication, data_dir: Path | None, found: Verification) -> None:
    public = LocalStore(folder)
    results = public.results(publication.run_id)
    grid = read_record(results / GRID, Grid)
    summary = read_record(results / SUMMARY, Summary)
    _check_list(folder, publication, summary, found)
    if found.problems or not check_grid(results, grid, summary, public, found):
        return
    with tempfile.TemporaryDirectory(prefix="execubench-verify-") as name:
        tables = Path(name).joinpath
        for job_id in (source.job_id for source in summary.sources):
            _check_job(public, job_id, summary.thresholds_of(job_id), publication, tables, data_dir, found)
        if found.problems:
            return
        check_summary(results, grid, summary, public, tables, found)
        write_flat_tables(tables(DATA), summary, results, Path(name))
        for table in FLAT_TABLES:
            if not _is_same_table(folder / DATA, tables(DATA), table, publication.execubench):
                found.add(folder / DATA / f"{table}.parquet", ["does not follow from the raw files"])
        found.derived.append(f"{DATA}/")
        pages = {each.path for each in publication.files} - _records(public, publication, summary)
        if not found.problems:
            draw = partial(write_pages, public=public, summary=summary, withheld=publication.withheld, tables=tables)
            found.check_pages(folder, pages, publication.pages_sha256, draw)
    found.only_hashed.append(f"the raw records of {len(summary.sources)} jobs, which also agree with each other")
    if publication.withheld:
        count = len(publication.withheld)
        found.only_hashed.append(f"the scores of {count} jobs with withheld prompts, whose records are not as sealed")
    if publication.scrubbed:
        found.only_hashed.append(f"{len(publication.scrubbed)} logs in which local names were replaced")


def _records(public: LocalStore, publication: Publication, summary: Summary) -> set[str]:
    """Return the paths of all but the pages."""
    tables = [f"tables/{job_id}/{name}.parquet" for job_id in publication.withheld for name in WITHHELD_TABLES]
    return {*copied_paths(public, summary), *tables, *(f"{DATA}/{name}.parquet" for name in FLAT_TABLES)}


def _check_list(folder: Path, publication: Publication, summary: Summary, found: Verification) -> None:
    """Check publication.json: that it has every file that was sealed, and ties each to its manifest."""
    file = folder / PUBLICATION
    public = LocalStore(folder)
    listed = {each.path: each for each in publication.files}
    copied = set(copied_paths(public, summary))
    found.problems += [
        f"{folder / path}: is missing" for path in sorted(_records(public, publication, summary) - listed.keys())
    ]
    if found.problems:
        return
    files = [
        _as_sealed(folder, each, publication)
        if path in copied
        else each.model_copy(update={"source": None, "source_sha256": None})
        for path, each in listed.items()
    ]
    jobs = {source.job_id: RawJob(public.raw(source.job_id)).job for source in summary.sources}
    derived = {
        "run_id": summary.run_id,
        "withheld": [job_id for job_id, job in jobs.items() if is_restricted(job)],
        "scrubbed": [each.path for each in files if each.path.endswith(".log") and each.source_sha256 != each.sha256],
        "files": files,
    }
    if not is_of_first_release(publication.execubench):
        derived["pages_sha256"] = publication.pages_sha256 or "0" * 64
    found.compare(file, publication.model_copy(update=derived).model_dump(mode="json"), publication.execubench)
    if release_of(publication.execubench) < release_of(summary.execubench):
        found.add(file, ["it names an older execubench than that which made its results"])
    found.check_version(file, publication.execubench, GRADING_VERSION, [])
    found.derived.append(PUBLICATION)


def _as_sealed(folder: Path, file: PublishedFile, publication: Publication) -> PublishedFile:
    """Return the entry of a copied file as it must be, by its folder's manifest."""
    kind, owner, *inside = PurePosixPath(file.path).parts
    name = "/".join(inside)
    sealed = {entry.path: entry.sha256 for entry in read_record(folder / kind / owner / MANIFEST, Manifest).files}
    source_sha256 = file.sha256 if name == MANIFEST else sealed.get(name)
    may_differ = (owner in publication.withheld and name in (JOB, REQUESTS)) or file.path in publication.scrubbed
    if source_sha256 != file.sha256 and not may_differ:
        raise EvidenceError(f"{folder / file.path}: is not the file that was sealed")
    return file.model_copy(update={"source": file.path, "source_sha256": source_sha256})


def _check_job(
    public: LocalStore,
    job_id: str,
    thresholds: Thresholds | None,
    publication: Publication,
    tables: Callable[[str], Path],
    data_dir: Path | None,
    found: Verification,
) -> None:
    """Check a job's records, and make its tables.

    Of a job whose prompts are withheld, the scores, and whether a reply loops, are taken as given.
    """
    raw = RawJob(public.raw(job_id), thresholds)
    problems = record_problems(raw)
    if job_id not in publication.withheld:
        found.problems += problems
        if not problems:
            make_tables(public, job_id, tables, data_dir, thresholds)
        return
    found.problems += [each for each in problems if not any(text in each for text in OF_WITHHELD_TEXT)]
    given = public.tables(job_id)
    parse_job(raw, tables(job_id))
    stated, derived = (read_table(each, "requests") for each in (given, tables(job_id)))
    wrong = differences(list(map(_without_loops, stated)), list(map(_without_loops, derived)), publication.execubench)
    found.add(given / "requests.parquet", wrong)
    if not found.problems:
        flagged = [row | {"flags": theirs["flags"]} for row, theirs in zip(derived, stated, strict=True)]
        write_table(tables(job_id), "requests", flagged)
        shutil.copyfile(given / "scores.parquet", tables(job_id) / "scores.parquet")


def _is_same_table(stated_folder: Path, derived_folder: Path, name: str, version: str) -> bool:
    stated, derived = (read_columns(each, name) for each in (stated_folder, derived_folder))
    if name == "cells":  # A copy of the results' own, whatever version wrote that.
        return bool(stated.equals(derived))
    return stated.equals(derived) or not any(differences(stated.to_pylist(), derived.to_pylist(), version))


def _without_loops(request: TableRow) -> TableRow:
    return request | {"flags": [flag for flag in request.get("flags") or () if flag != "degenerate"]}
