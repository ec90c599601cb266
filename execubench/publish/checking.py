"""`verify` for a published folder."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from execubench.analysis.parse import parse_job
from execubench.analysis.stages import make_tables, record_problems, require_none
from execubench.analysis.tables import TableRow, read_table, write_table
from execubench.errors import EvidenceError, ExecubenchError
from execubench.publish.layout import DATA, FLAT_TABLES, JOB_TABLES, sealed_files, write_flat_tables, write_pages
from execubench.publish.signature import signer_of
from execubench.publish.withholding import is_restricted
from execubench.schemas.manifest import Manifest, Publication, PublishedFile
from execubench.schemas.summary import Summary
from execubench.store.base import PUBLICATION, SUMMARY
from execubench.store.opening import LocalStore
from execubench.store.published import file_problems, signature_file
from execubench.store.raw import JOB, REQUESTS, RawJob
from execubench.store.records import MANIFEST, read_record
from execubench.verification.checker import Checker, Verification
from execubench.verification.results import check_comparison, check_run_records, read_results
from execubench.verification.trace import NEXT_STEP, find_cell

# Release 0.2 replaced a job's rows and prompts under its old seal, so its records can't show these.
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
    copied = set(sealed_files(record, public))
    is_run = isinstance(record, Summary)
    made = {f"{DATA}/{name}.parquet" for name in FLAT_TABLES if is_run}
    made |= {f"tables/{job_id}/{name}.parquet" for job_id in publication.withheld for name in JOB_TABLES}
    listed = {each.path: each for each in publication.files}
    found.problems += [f"{folder / path}: is missing" for path in sorted({*copied, *made} - listed.keys())]
    if found.problems:
        return
    manifests = {path: read_record(folder / path, Manifest) for path in copied if _is_seal(path)}
    sealed = {
        f"{path.removesuffix(MANIFEST)}{each.path}": each.sha256
        for path, seal in manifests.items()
        for each in seal.files
    }
    found.problems += [
        f"{folder / path}: is of another folder" for path, seal in manifests.items() if seal.id != path.split("/")[1]
    ]
    files = [
        _as_sealed(folder, each, sealed, listed, publication) if path in copied else _made(each)
        for path, each in listed.items()
    ]
    scrubbed = [
        each.path for each in files if each.path.endswith(".log") and each.source_sha256 not in (None, each.sha256)
    ]
    is_rewritten = any(listed[path].source is None for path in manifests)
    withheld = []
    if isinstance(record, Summary):
        withheld = [each.job_id for each in record.sources if is_restricted(RawJob(public.raw(each.job_id)).job.spec)]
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
    checker.check_pages(folder, pages, lambda drawn: write_pages(drawn, public, record, withheld, is_rewritten, tables))
    if withheld:
        found.only_hashed.append(f"the scores of {len(withheld)} jobs with withheld prompts")
    if is_rewritten:
        found.only_hashed.append("records that were sealed anew without what is private, and name no sealed source")
    if scrubbed:
        found.only_hashed.append(f"{len(scrubbed)} logs in which local names were replaced")


def _is_seal(path: str) -> bool:
    return path.split("/")[2:] == [MANIFEST]


def _made(file: PublishedFile) -> PublishedFile:
    return file.model_copy(update={"source": None, "source_sha256": None})


def _as_sealed(
    folder: Path,
    file: PublishedFile,
    sealed: dict[str, str],
    listed: dict[str, PublishedFile],
    publication: Publication,
) -> PublishedFile:
    """Return the entry of a file of a sealed folder as it must be. ``sealed`` has the manifests' hashes, by path."""
    kind, owner, name = file.path.split("/", 2)
    sha256 = file.sha256 if _is_seal(file.path) else sealed.get(file.path)
    has_source = listed[f"{kind}/{owner}/{MANIFEST}"].source is not None
    may_differ = (owner in publication.withheld and name in (JOB, REQUESTS)) or file.path in publication.scrubbed
    if sha256 != file.sha256 and not (has_source and may_differ):
        raise EvidenceError(f"{folder / file.path}: is not the file that was sealed")
    return file.model_copy(update={"source": file.path, "source_sha256": sha256}) if has_source else _made(file)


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
