"""Makes the folder. It is laid out as a store, so that `verify` can compute its numbers again."""

import re
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa

from execubench.analysis.rebuild import make_tables
from execubench.analysis.tables import read_columns, write_table
from execubench.analysis.validate import require_none
from execubench.analysis.verify import results_problems
from execubench.common.files import write_text
from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError, GateError
from execubench.publish.card import card
from execubench.publish.checking import PUBLICATION, RESULT_FILES, publication_problems
from execubench.publish.flat_tables import DATA, write_flat_tables
from execubench.publish.withholding import is_restricted, withhold
from execubench.report.html import write_report
from execubench.schemas.grid import Grid
from execubench.schemas.publication import Publication, PublishedFile
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, SUMMARY, Store
from execubench.store.identifiers import identifier_problems
from execubench.store.local import LocalStore
from execubench.store.opening import store_of
from execubench.store.raw import RawJob
from execubench.store.records import read_record, write_record
from execubench.store.seal import LITTER
from execubench.workloads.grading_version import graded_by
from execubench.workloads.registry import USER_FILE

NEXT_STEP = "Nothing was published."
LOCAL_PATH = re.compile(r"(?<![\w:/.@>])~?/[\w.-]+/")


def build_publication(results: Path, out: Path, data_dir: Path | None) -> Publication:
    """Build a published folder. ``out`` appears only once all of it has been checked."""
    if not (results / SUMMARY).exists():
        raise ExecubenchError("Only the results of `run` or `report` can be published. A comparison has compare.md.")
    if out.exists() and any(out.iterdir()):
        raise ExecubenchError(f"{out} is not empty. Name a new folder.")
    summary = read_record(results / SUMMARY, Summary)
    store = store_of(results)
    _require_real(summary)
    _require_nothing_private(summary)
    require_none(results_problems(results, data_dir), NEXT_STEP)
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".publishing-") as scratch,
        graded_by(summary.grading),
    ):
        public = LocalStore(Path(scratch, "public"))
        tables = Path(scratch).joinpath
        withheld = [
            each.job_id for each in summary.sources if _add_job(each.job_id, store, public, Path(scratch), data_dir)
        ]
        (copy := public.results(summary.run_id)).mkdir(parents=True)
        for name in RESULT_FILES:
            shutil.copyfile(results / name, copy / name)
        write_flat_tables(public.root / DATA, summary, results, Path(scratch))
        write_report(public.root, summary, read_record(results / GRID, Grid), public, tables, raw_path="raw")
        write_text(public.root / "README.md", card(summary, withheld))
        publication = Publication(run_id=summary.run_id, withheld=withheld, files=_files(public, store))
        write_record(public.root / PUBLICATION, publication)
        require_none(identifier_problems(public.root) + publication_problems(public.root, data_dir), NEXT_STEP)
        public.root.replace(out)
    return publication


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


def _require_nothing_private(summary: Summary) -> None:
    """Refuse results that may hold private text.

    Why work could not be planned is said in words that can quote a path, or a row of a user's file.
    """
    for cell in (each for each in summary.cells if each.key is None):
        if LOCAL_PATH.search(cell.reason or "") or (cell.workload, cell.state) == (USER_FILE, "failed"):
            raise ExecubenchError(
                f"The reason why {cell.workload} of {cell.model} did not run quotes a file of yours. Run the plan "
                "without it, which measures nothing again, and publish that."
            )


def _add_job(job_id: str, store: Store, public: Store, scratch: Path, data_dir: Path | None) -> bool:
    """Copy a job, and say whether its prompts are withheld.

    It can't be graded without them, so its tables then go with it.
    """
    raw = RawJob(store.raw(job_id))
    tables = scratch / job_id
    make_tables(store, job_id, scratch.joinpath, data_dir)
    shutil.copytree(raw.folder, public.raw(job_id), ignore=shutil.ignore_patterns(*LITTER))
    if not is_restricted(raw.job):
        return False
    withhold(raw, public.raw(job_id))
    scores = read_columns(tables, "scores")
    # A verdict's detail can quote the expected answer.
    blank = pa.nulls(scores.num_rows, pa.string())
    write_table(tables, "scores", scores.set_column(scores.schema.get_field_index("detail"), "detail", blank))
    for name in ("requests", "scores"):
        write_table(public.tables(job_id), name, read_columns(tables, name))
    return True


def _files(public: Store, store: Store) -> list[PublishedFile]:
    found = []
    for file in sorted(each for each in public.root.rglob("*") if each.is_file()):
        path = file.relative_to(public.root).as_posix()
        copied = path.startswith(("raw/", "results/"))
        source = {"source": path, "source_sha256": sha256_file(store.root / path)} if copied else {}
        found.append(PublishedFile(path=path, bytes=file.stat().st_size, sha256=sha256_file(file), **source))
    return found
