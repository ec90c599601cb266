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
from execubench.analysis.rebuild import make_tables
from execubench.analysis.tables import read_columns, write_table
from execubench.analysis.validate import require_none
from execubench.common.files import write_text
from execubench.common.hashing import sha256_file
from execubench.common.privacy import without_local_names
from execubench.errors import ExecubenchError, GateError
from execubench.publish.checking import file_problems, publication_problems
from execubench.publish.comparisons import require_publishable, sealed_files, write_comparison_card
from execubench.publish.flat_tables import DATA, write_flat_tables
from execubench.publish.layout import WITHHELD_TABLES, copied_paths, write_pages
from execubench.publish.private import private_problems
from execubench.publish.signature import sign
from execubench.publish.withholding import is_restricted, quotes_of, withheld_files
from execubench.report.results import pages_sha256
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.manifest import Publication, PublishedFile
from execubench.schemas.summary import Summary
from execubench.store.base import COMPARISON, PUBLICATION, SUMMARY, Store
from execubench.store.opening import LocalStore, store_of
from execubench.store.raw import RawJob
from execubench.store.records import read_record, write_record
from execubench.store.seal import is_sealed
from execubench.verification.results import results_problems
from execubench.workloads.registry import USER_FILE

NEXT_STEP = "Nothing was published."
IF_PRIVATE = f"{NEXT_STEP} Run the plan again without that work, or with it put right, and publish that."
DRAFT = ".publishing-"


def build_publication(results: Path, out: Path, data_dir: Path | None, key: Path | None = None) -> Publication:
    """Build a published folder, signed if there is a ``key``. It gets its publication.json once it is whole."""
    if (results / COMPARISON).exists() and not is_sealed(results):
        raise ExecubenchError("These results only set two runs side by side. Publish those.")
    if out.exists() and any(each.name != "lost+found" and not each.name.startswith(DRAFT) for each in out.iterdir()):
        raise ExecubenchError(f"{out} is not empty. Name a new folder.")
    store = store_of(results)
    assemble = _assemble_comparison if (results / COMPARISON).exists() else _assemble_run
    with tempfile.TemporaryDirectory(prefix="execubench-publish-") as scratch:
        public = LocalStore(Path(scratch, "public"))
        publication = assemble(results, store, public, Path(scratch), data_dir)
        write_record(public.root / PUBLICATION, publication)
        require_none(private_problems(public.root, store.root), IF_PRIVATE)
        require_none(publication_problems(public.root, data_dir), NEXT_STEP)
        if key:
            sign(public.root / PUBLICATION, key)
        _copy_out(public.root, out, publication)
    return publication


def _assemble_comparison(
    results: Path, store: Store, public: Store, _scratch: Path, data_dir: Path | None
) -> Publication:
    require_none(results_problems(results, data_dir), NEXT_STEP)
    stated = read_record(results / COMPARISON, ComparisonResults)
    require_publishable(stated, store)
    sources = dict(sealed_files(stated, results, store))
    _link(sources, public.root)
    write_comparison_card(public.root, stated, public)
    files = _files(public.root, sources)
    return Publication(
        run_id=stated.run_id, execubench=__version__, pages_sha256=pages_sha256(), withheld=[], files=files
    )


def _assemble_run(results: Path, store: Store, public: Store, scratch: Path, data_dir: Path | None) -> Publication:
    summary = read_record(results / SUMMARY, Summary)
    _require_real(summary)
    _require_no_quoted_row(summary)
    require_none(results_problems(results, data_dir), NEXT_STEP)
    sources = {path: _source_file(path, results, store) for path in copied_paths(store, summary)}
    tables = scratch.joinpath
    withheld = []
    for source in summary.sources:
        raw = RawJob(store.raw(source.job_id))
        make_tables(store, source.job_id, tables, data_dir, summary.thresholds_of(source.job_id))
        public.raw(source.job_id).mkdir(parents=True)
        if is_restricted(raw.job):
            withheld.append(source.job_id)
            _withhold(raw, public, tables)
        _scrub_logs(raw, public.raw(source.job_id))
    _link(sources, public.root)
    write_flat_tables(public.root / DATA, summary, results, scratch)
    write_pages(public.root, public, summary, withheld, tables)
    files = _files(public.root, sources)
    return Publication(
        run_id=summary.run_id,
        execubench=__version__,
        pages_sha256=pages_sha256(),
        withheld=withheld,
        scrubbed=[each.path for each in files if each.path.endswith(".log") and each.sha256 != each.source_sha256],
        files=files,
    )


def _link(sources: dict[str, Path], folder: Path) -> None:
    """Link each sealed file that has not been written anew."""
    for path, file in sources.items():
        if not (link := folder / path).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())


def _source_file(path: str, results: Path, store: Store) -> Path:
    """Return the sealed file behind a published one. The results may be a copy, under another name."""
    return results / Path(path).name if path.startswith("results/") else store.root / path


def _require_real(summary: Summary) -> None:
    unreal = {each.model for each in summary.devices if each.kind == "stand-in"}
    unreal |= {cell.device for cell in summary.cells if cell.device.startswith(("rehearsal-", "stand-in-"))}
    if unreal:
        raise GateError(
            f"These results hold figures of a stand-in or a rehearsal ({', '.join(sorted(unreal))}), which can't be "
            "published. Make results without them with `execubench report RUN...`."
        )
    if not summary.sources:
        raise ExecubenchError("These results hold no job, so there is nothing to publish.")


def _require_no_quoted_row(summary: Summary) -> None:
    """Refuse results with a user's file that could not be read. The reason why may quote one of its rows."""
    for cell in summary.cells:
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
    for name in WITHHELD_TABLES:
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
