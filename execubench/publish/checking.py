"""`verify` for a published folder."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from execubench.analysis.parse import parse_job
from execubench.analysis.stages import make_tables, record_problems, require_none
from execubench.analysis.tables import TableRow, read_table, write_table
from execubench.common.hashing import sha256_file
from execubench.errors import EvidenceError, ExecubenchError
from execubench.publish.layout import DATA, FLAT_TABLES, JOB_TABLES, sealed_files, write_flat_tables, write_pages
from execubench.publish.signature import signature_file, signer_of
from execubench.publish.withholding import is_restricted
from execubench.schemas.manifest import Manifest, Publication, PublishedFile
from execubench.schemas.summary import Summary
from execubench.store.base import PUBLICATION, SUMMARY
from execubench.store.opening import LocalStore
from execubench.store.raw import JOB, REQUESTS, RawJob
from execubench.store.records import LITTER, MANIFEST, read_record
from execubench.verification.checker import Checker, Verification
from execubench.verification.results import check_comparison, check_run_records, read_results
from execubench.verification.trace import NEXT_STEP, find_cell

# What a job's records can't show once its rows and prompts are replaced by hashes.
OF_WITHHELD_TEXT = (": cache_key is ", ": prompt_sha256 is ")


def verify_publication(folder: Path, data_dir: Path | None = None, signers: Path | None = None) -> Verification:
    found = Verification(folder)
    try:
        _check_signature(folder / PUBLICATION, signers, found)
        publication = read_record(folder / PUBLICATION, Publication)
        found.remake = ["report", publication.run_id]
        found.problems += file_problems(folder, publication)
        if not found.problems:
            with tempfile.TemporaryDirectory(prefix="execubench-verify-") as scratch:
                _derive(LocalStore(folder), publication, Path(scratch).joinpath, data_dir, found)
    except EvidenceError as error:
        found.problems.append(str(error))
    return found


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


def _derive(
    public: LocalStore,
    publication: Publication,
    tables: Callable[[str], Path],
    data_dir: Path | None,
    found: Verification,
) -> None:
    folder = public.root
    results = public.results(publication.run_id)
    record = read_results(results)
    checker = Checker(publication, found)
    checker.check_newest(folder / PUBLICATION, [record.execubench])
    copied = dict(sealed_files(record, results, public))
    is_run = isinstance(record, Summary)
    made = {f"{DATA}/{name}.parquet" for name in FLAT_TABLES if is_run}
    made |= {f"tables/{job_id}/{name}.parquet" for job_id in publication.withheld for name in JOB_TABLES}
    listed = {each.path: each for each in publication.files}
    found.problems += [f"{folder / path}: is missing" for path in sorted({*copied, *made} - listed.keys())]
    if found.problems:
        return
    unsealed = {"source": None, "source_sha256": None}
    files = [
        _as_sealed(folder, each, publication) if path in copied else each.model_copy(update=unsealed)
        for path, each in listed.items()
    ]
    scrubbed = [each.path for each in files if each.path.endswith(".log") and each.source_sha256 != each.sha256]
    withheld = []
    if isinstance(record, Summary):
        withheld = [each.job_id for each in record.sources if is_restricted(RawJob(public.raw(each.job_id)).job)]
        check_job = partial(_check_job, withheld=withheld, tables=tables, data_dir=data_dir, checker=checker)
        grid = check_run_records(results, record, check_job, tables, Checker(record, found))
        if found.problems:
            return
        write_flat_tables(tables(DATA), grid, results, tables)
        for name in FLAT_TABLES:
            checker.compare_table(folder / DATA / f"{name}.parquet", tables(DATA) / f"{name}.parquet")
        found.derived.append(f"{DATA}/")
    else:
        check_comparison(results, public, data_dir, found)
    derived = {"run_id": record.run_id, "withheld": withheld, "scrubbed": scrubbed, "files": files}
    checker.compare_record(folder / PUBLICATION, publication.model_copy(update=derived))
    found.derived.append(PUBLICATION)
    pages = listed.keys() - {*copied, *made}
    checker.check_pages(folder, pages, lambda drawn: write_pages(drawn, public, record, withheld, tables))
    if withheld:
        found.only_hashed.append(f"the scores of {len(withheld)} jobs with withheld prompts, which are not as sealed")
    if scrubbed:
        found.only_hashed.append(f"{len(scrubbed)} logs in which local names were replaced")


def _as_sealed(folder: Path, file: PublishedFile, publication: Publication) -> PublishedFile:
    """Return the entry of a copied file as it must be, by its folder's manifest."""
    kind, owner, *inside = PurePosixPath(file.path).parts
    name = "/".join(inside)
    manifest = read_record(folder / kind / owner / MANIFEST, Manifest)
    sealed = {entry.path: entry.sha256 for entry in manifest.files}
    source_sha256 = file.sha256 if name == MANIFEST else sealed.get(name)
    may_differ = (owner in publication.withheld and name in (JOB, REQUESTS)) or file.path in publication.scrubbed
    if manifest.id != owner or (source_sha256 != file.sha256 and not may_differ):
        raise EvidenceError(f"{folder / file.path}: is not the file that was sealed")
    return file.model_copy(update={"source": file.path, "source_sha256": source_sha256})


def _check_job(
    raw: RawJob, withheld: list[str], tables: Callable[[str], Path], data_dir: Path | None, checker: Checker
) -> None:
    """Check a job's records, and make its tables.

    Of a job whose prompts are withheld, the scores, and whether a reply loops, are taken as given.
    """
    job_id = raw.folder.name
    excused = OF_WITHHELD_TEXT if job_id in withheld else ()
    checker.found.problems += [each for each in record_problems(raw) if not any(text in each for text in excused)]
    if checker.found.problems:
        return
    if job_id not in withheld:
        make_tables(raw, tables(job_id), data_dir)
        return
    given = LocalStore(raw.folder.parents[1]).tables(job_id)
    parse_job(raw, tables(job_id))
    stated, derived = (read_table(each, "requests") for each in (given, tables(job_id)))
    checker.compare(given / "requests.parquet", list(map(_without_loops, stated)), list(map(_without_loops, derived)))
    for row, theirs in zip(derived, stated, strict=False):
        row["flags"] = theirs.get("flags") or []
    write_table(tables(job_id), "requests", derived)
    shutil.copyfile(given / "scores.parquet", tables(job_id) / "scores.parquet")


def _without_loops(request: TableRow) -> TableRow:
    return request | {"flags": [flag for flag in request.get("flags") or () if flag != "degenerate"]}
