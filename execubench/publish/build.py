"""Makes a published folder.

All of it is put together and checked in a private temporary folder, in which the files that need no change are links.
Only then is anything written where the user asked.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from execubench import __version__
from execubench.analysis.stages import require_none
from execubench.analysis.tables import read_columns, write_table
from execubench.common.files import write_text
from execubench.common.hashing import sha256_file
from execubench.common.text import without_local_names
from execubench.errors import ExecubenchError, GateError
from execubench.publish.checking import file_problems, verify_publication
from execubench.publish.layout import DATA, JOB_TABLES, sealed_files, write_flat_tables, write_pages
from execubench.publish.private import private_problems
from execubench.publish.signature import sign
from execubench.publish.withholding import is_restricted, quotes_of, withheld_files
from execubench.report.results import pages_sha256
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.grid import Grid
from execubench.schemas.manifest import Publication, PublishedFile
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, PUBLICATION, Store
from execubench.store.opening import LocalStore, store_of
from execubench.store.raw import RawJob
from execubench.store.records import is_sealed, read_record, write_record
from execubench.verification.results import is_comparison, read_results, verify_results
from execubench.workloads.registry import USER_FILE

NEXT_STEP = "Nothing was published."
IF_PRIVATE = f"{NEXT_STEP} Run the plan again without that work, or with it put right, and publish that."
DRAFT = ".publishing-"


def build_publication(results: Path, out: Path, data_dir: Path | None, key: Path | None = None) -> Publication:
    """Build a published folder, signed if there is a ``key``. It gets its publication.json once it is whole."""
    if is_comparison(results) and not is_sealed(results):
        raise ExecubenchError("These results only set two runs side by side. Publish those.")
    if out.exists() and any(each.name != "lost+found" and not each.name.startswith(DRAFT) for each in out.iterdir()):
        raise ExecubenchError(f"{out} is not empty. Name a new folder.")
    store = store_of(results)
    record = read_results(results)
    _require_publishable(record, store)
    with tempfile.TemporaryDirectory(prefix="execubench-publish-") as scratch:
        public = LocalStore(Path(scratch, "public"))
        found = verify_results(results, data_dir, tables=Path(scratch))
        if isinstance(record, Summary):  # Its own pages and history are not passed on.
            found.not_checked.clear()
        found.require_verified(NEXT_STEP)
        publication = _assemble(record, results, public, Path(scratch).joinpath)
        write_record(public.root / PUBLICATION, publication)
        require_none(private_problems(public.root, store.root), IF_PRIVATE)
        verify_publication(public.root, data_dir).require_verified(NEXT_STEP)
        if key:
            sign(public.root / PUBLICATION, key)
        _copy_out(public.root, out, publication)
    return publication


def _assemble(
    record: Summary | ComparisonResults, results: Path, public: Store, tables: Callable[[str], Path]
) -> Publication:
    store = store_of(results)
    withheld = []
    if isinstance(record, Summary):
        for source in record.sources:
            raw = RawJob(store.raw(source.job_id))
            public.raw(source.job_id).mkdir(parents=True)
            if is_restricted(raw.job):
                withheld.append(source.job_id)
                _withhold(raw, public, tables)
            _scrub_logs(raw, public.raw(source.job_id))
        write_flat_tables(public.root / DATA, read_record(results / GRID, Grid), results, tables)
    sources = dict(sealed_files(record, results, store))
    for path, file in sources.items():
        if not (link := public.root / path).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
    write_pages(public.root, public, record, withheld, tables)
    files = _files(public.root, sources)
    return Publication(
        run_id=record.run_id,
        execubench=__version__,
        pages_sha256=pages_sha256(),
        withheld=withheld,
        scrubbed=[each.path for each in files if each.path.endswith(".log") and each.sha256 != each.source_sha256],
        files=files,
    )


def _require_publishable(record: Summary | ComparisonResults, store: Store) -> None:
    if isinstance(record, ComparisonResults):
        if any(row.stand_in for row in record.models):
            raise GateError("These results are from a stand-in or a rehearsal, and can't be published as a device's.")
        launches = (each for row in record.models if row.folder for each in store.folder(row.folder).glob("*/"))
        for job in filter(is_restricted, (RawJob(each).job for each in launches)):
            raise ExecubenchError(
                f"The prompts of {job.spec.workloads[0].name} may not be passed on, and a comparison is published "
                "whole. Compare again with another --workload."
            )
        return
    unreal = {each.model for each in record.devices if each.kind == "stand-in"}
    unreal |= {cell.device for cell in record.cells if cell.device.startswith(("rehearsal-", "stand-in-"))}
    if unreal:
        raise GateError(
            f"These results hold figures of a stand-in or a rehearsal ({', '.join(sorted(unreal))}), which can't be "
            "published. Make results without them with `execubench report RUN...`."
        )
    if not record.sources:
        raise ExecubenchError("These results hold no job, so there is nothing to publish.")
    for cell in record.cells:
        if cell.key is None and (cell.workload, cell.state) == (USER_FILE, "failed"):
            raise ExecubenchError(
                f"The reason why {cell.workload} of {cell.model} did not run quotes a file of yours. Run the plan "
                "without it, which measures nothing again, and publish that."
            )


def _withhold(raw: RawJob, public: Store, tables: Callable[[str], Path]) -> None:
    """Write a job's records without its prompts. It can't be graded without them, so its tables go with it."""
    job_id = raw.job.job_id
    for name, text in withheld_files(raw).items():
        write_text(public.raw(job_id) / name, text)
    scores = read_columns(tables(job_id), "scores")
    # A verdict's detail can quote the expected answer.
    blank = pa.nulls(scores.num_rows, pa.string())
    write_table(tables(job_id), "scores", scores.set_column(scores.schema.get_field_index("detail"), "detail", blank))
    for name in JOB_TABLES:
        write_table(public.tables(job_id), name, read_columns(tables(job_id), name))


def _scrub_logs(raw: RawJob, folder: Path) -> None:
    """Write those of a job's logs that hold a local name or a withheld prompt, without it."""
    quotes = quotes_of(raw.job) if is_restricted(raw.job) else None
    for log in raw.folder.glob("*.log"):
        text = log.read_text(encoding="utf-8", errors="replace")
        lines = map(without_local_names, text.split("\n"))
        scrubbed = "\n".join(map(quotes.kept, lines) if quotes else lines)
        if scrubbed != text:
            write_text(folder / log.name, scrubbed)


def _files(folder: Path, sources: dict[str, Path]) -> list[PublishedFile]:
    found = []
    for file in sorted(each for each in folder.rglob("*") if each.is_file()):
        path = file.relative_to(folder).as_posix()
        source = {"source": path, "source_sha256": sha256_file(sources[path])} if path in sources else {}
        found.append(PublishedFile(path=path, bytes=file.stat().st_size, sha256=sha256_file(file), **source))
    return found


def _copy_out(checked: Path, out: Path, publication: Publication) -> None:
    """Copy a checked folder to its place. The draft lies inside that, which may be a disk of its own."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    for left_behind in out.glob(f"{DRAFT}*"):
        shutil.rmtree(left_behind)
    try:
        with tempfile.TemporaryDirectory(dir=out, prefix=DRAFT) as name:
            draft = Path(name)
            for file in (each for each in checked.rglob("*") if each.is_file()):
                copy = draft / file.relative_to(checked)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            require_none(list(file_problems(draft, publication)), NEXT_STEP)
            for each in sorted(draft.iterdir(), key=lambda path: path.name == PUBLICATION):
                each.rename(out / each.name)
    except OSError as error:
        raise ExecubenchError(f"Can't write to {out}: {error.strerror}. {NEXT_STEP} Name another folder.") from None
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()
