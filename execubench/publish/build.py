"""Makes a published folder.

All of it is put together and checked in a private temporary folder, in which the files that need no change are links.
Only then is anything written where the user asked.
"""

import csv
import io
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from execubench import __version__
from execubench.analysis.merging import merged_grid
from execubench.analysis.stages import require_none
from execubench.analysis.summarise import rebuild
from execubench.common.files import write_text
from execubench.common.hashing import sha256_file
from execubench.common.locations import cache_dir
from execubench.common.text import for_csv
from execubench.errors import ExecubenchError, GateError, choices_hint
from execubench.publish.checking import verify_publication
from execubench.publish.copying import Copier
from execubench.publish.layout import DATA, write_flat_tables, write_pages
from execubench.publish.private import private_problems
from execubench.publish.signature import sign
from execubench.publish.withholding import Withholder, is_restricted
from execubench.report.results import pages_sha256, write_grid, write_results
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.grid import Grid
from execubench.schemas.manifest import Publication, PublishedFile
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, PUBLICATION, Store
from execubench.store.opening import LocalStore, store_of
from execubench.store.published import file_problems, is_checked, signature_file
from execubench.store.raw import RawJob
from execubench.store.records import MANIFEST, is_sealed, read_record, seal_problems, write_record
from execubench.verification.results import is_comparison, read_results, verify_results
from execubench.workloads.transcribe.workload import NAME as TRANSCRIBE

NEXT_STEP = "Nothing was published."
IF_PRIVATE = f"{NEXT_STEP} Run the plan again without that work, or with it put right, and publish that."
DRAFT = ".publishing-"
ORIGINALS = "published"


@dataclass(frozen=True)
class Published:
    publication: Publication
    record: Summary | ComparisonResults
    passed_on: list[str]
    replaced: list[str]
    originals: Path | None
    """The private table that leads from what stands in the folder back to what it replaced."""


def build_publication(
    results: Path,
    out: Path,
    data_dir: Path | None,
    key: Path | None = None,
    keep_ids: bool = False,
    keep_variables: Collection[str] = (),
) -> Published:
    """Build a published folder, signed if there is a ``key``. It gets its publication.json once it is whole."""
    if is_comparison(results) and not is_sealed(results):
        raise ExecubenchError("These results only set two runs side by side. Publish those.")
    store = store_of(results)
    record = read_results(results)
    is_added = (out / PUBLICATION).exists()
    if not is_added and any(each.name != "lost+found" and not each.name.startswith(DRAFT) for each in out.glob("*")):
        raise ExecubenchError(f"{out} is not empty. Name a new folder, or one that `publish` made.")
    _require_publishable(record, store)
    if is_added:
        results = _with_what_is_published(results, out, store, data_dir, is_signed=bool(key))
        record = read_results(results)
    with tempfile.TemporaryDirectory(prefix="execubench-publish-") as scratch:
        public = LocalStore(Path(scratch))
        withholder = Withholder(keep_ids, keep_variables)
        # The tables can quote private answers, so they go as soon as they can.
        with tempfile.TemporaryDirectory(prefix="execubench-tables-") as tables:
            found = verify_results(results, data_dir, tables=Path(tables))
            if isinstance(record, Summary):  # Its own pages and history are not passed on.
                found.not_checked.clear()
            found.require_verified(NEXT_STEP)
            copier = Copier(store, public, withholder, Path(tables).joinpath, data_dir)
            publication = _assemble(record, results, copier)
        for name in sorted(set(keep_variables) - withholder.variables.keys()):
            hint = choices_hint(name, withholder.variables) if withholder.variables else "Leave out --keep-variable."
            raise ExecubenchError(f"These results have no variable {name!r}. {hint}")
        write_record(public.root / PUBLICATION, publication)
        require_none(private_problems(public.root, store.root), IF_PRIVATE)
        verify_publication(public.root, data_dir).require_verified(NEXT_STEP)
        if key:
            sign(public.root / PUBLICATION, key)
        name = f"{record.run_id}-{sha256_file(public.root / PUBLICATION)[:12]}.csv"
        originals = _write_originals(withholder, store, name) if withholder.replaced else None
        _copy_out(public.root, out, publication)
    return Published(publication, record, list(_passed_on(record, copier)), list(_replaced(copier)), originals)


def _with_what_is_published(results: Path, out: Path, store: Store, data_dir: Path | None, is_signed: bool) -> Path:
    """Make results over a run and all that a published folder shows. They are made from the store's own records."""
    publication = read_record(out / PUBLICATION, Publication)
    require_none(list(file_problems(out, publication)), f"{NEXT_STEP} Restore that folder, or name a new one.")
    if signature_file(out / PUBLICATION).exists() and not is_signed:
        raise ExecubenchError(f"{out} is signed, and a new run would void that. Pass the key with --sign.")
    if is_comparison(results) or is_comparison(LocalStore(out).results(publication.run_id)):
        raise ExecubenchError(f"{out} is not empty, and a comparison is published alone. Name a new folder.")
    if publication.run_id not in {each.name for each in store.folders("results")}:
        raise ExecubenchError(f"{out} was published from another store. Use that store, or name a new folder.")
    runs = [store.find_results(publication.run_id), results]
    require_none([problem for run in runs for problem in seal_problems(run)], NEXT_STEP)
    grid = merged_grid(store, runs)
    summary = rebuild(grid, store, data_dir)
    write_grid(grid, store)
    return write_results(summary, store)


def _assemble(record: Summary | ComparisonResults, results: Path, copier: Copier) -> Publication:
    public = copier.public
    folder = public.results(record.run_id)
    if isinstance(record, Summary):
        record = copier.copy_run(results, record)
        write_flat_tables(public.root / DATA, read_record(folder / GRID, Grid), folder, copier.tables)
    else:
        record = copier.copy_comparison(results, record)
    is_rewritten = folder / MANIFEST not in copier.sources
    write_pages(public.root, public, record, copier.withheld, is_rewritten, copier.tables)
    files = []
    for file in sorted(each for each in public.root.rglob("*") if each.is_file()):
        path = file.relative_to(public.root).as_posix()
        source = {"source": path, "source_sha256": sha256_file(copier.sources[file])} if file in copier.sources else {}
        files.append(PublishedFile(path=path, bytes=file.stat().st_size, sha256=sha256_file(file), **source))
    return Publication(
        run_id=record.run_id,
        execubench=__version__,
        pages_sha256=pages_sha256(),
        withheld=copier.withheld,
        scrubbed=[each.path for each in files if each.source_sha256 not in (None, each.sha256)],
        files=files,
    )


def _passed_on(record: Summary | ComparisonResults, copier: Copier) -> Iterator[str]:
    models = [each.model for each in (record.cells if isinstance(record, Summary) else record.models)]
    yield f"The names and hashes of the models: {', '.join(dict.fromkeys(models))}"
    yield "Every figure, and each device's model, system and sensor readings"
    if isinstance(record, ComparisonResults):
        yield "The arms' names"
    elif record.label:
        yield f"The label: {record.label}"
    if isinstance(record, Summary) and (names := list(filter(None, [record.title, *record.device_names.values()]))):
        yield f"The title and the devices' names: {', '.join(names)}"
    for name, privacy in copier.workloads.items():
        if privacy.has_tensors:
            what = "the hashes of the inputs, any class numbers, and the output tensors"
        elif not privacy.prompts:
            what = "the prompts, the answers and the replies"
        elif name == TRANSCRIBE:
            what = "the scores, and the length and the count of words of each recording"
        else:
            what = "the scores, any categories, and the replies that quote no prompt"
        yield f"Of {name}: {what}" + (", with your ids" if privacy.rows and copier.withholder.keep_ids else "")
    for name in copier.withholder.variables:
        yield f"The name{' and value' if name in copier.withholder.keep_variables else ''} of the variable {name}"


def _replaced(copier: Copier) -> Iterator[str]:
    kinds = Counter(kind for kind, _ in copier.withholder.replaced)
    if withheld := [name for name, privacy in copier.workloads.items() if privacy.prompts]:
        yield f"The prompts and answers of {', '.join(withheld)}"
    if kinds["row"]:
        yield f"Row ids and names of inputs: {kinds['row']:,}"
    yield from (f"The {kind}" for kind in kinds if kind.startswith("value of "))
    if kinds["message"]:
        yield f"Error messages: {kinds['message']:,}"


def _write_originals(withholder: Withholder, store: Store, name: str) -> Path:
    """Write what was replaced into the store, or if that is read-only, into the cache folder."""
    text = io.StringIO()
    rows = ((kind, public, for_csv(original)) for (kind, public), original in withholder.replaced.items())
    csv.writer(text, lineterminator="\n").writerows([("kind", "published", "original"), *rows])
    file = store.root / ORIGINALS / name if os.access(store.root, os.W_OK) else cache_dir(ORIGINALS) / name
    file.parent.mkdir(exist_ok=True)
    write_text(file, text.getvalue())
    store.share(file)
    return file


def _require_publishable(record: Summary | ComparisonResults, store: Store) -> None:
    if isinstance(record, ComparisonResults):
        if any(row.stand_in for row in record.models):
            raise GateError("These results are from a stand-in or a rehearsal, and can't be published as a device's.")
        launches = [each for row in record.models if row.folder for each in store.folder(row.folder).glob("*/")]
        _require_real_gpus(launches)
        for spec in filter(is_restricted, (RawJob(each).job.spec for each in launches)):
            raise ExecubenchError(
                f"The prompts of {spec.workloads[0].name} may not be passed on, and a comparison is published "
                "whole. Compare again with another --workload."
            )
        return
    unreal = {each.model for each in record.devices if each.kind == "stand-in"}
    unreal |= {cell.device for cell in record.cells if cell.device.startswith(("rehearsal-", "stand-in-"))}
    if unreal:
        raise GateError(
            f"These results hold figures of a stand-in or a rehearsal ({', '.join(sorted(unreal))}), which can't be "
            "published. Make results without them with `execubench report RUN --without-device NAME`."
        )
    if not record.sources:
        raise ExecubenchError("These results hold no job, so there is nothing to publish.")
    _require_real_gpus([store.raw(each.job_id) for each in record.sources])


def _require_real_gpus(folders: list[Path]) -> None:
    for load in (RawJob(each).job.load for each in folders if each.is_dir()):
        if load and load.gpu and load.gpu.is_software:
            raise GateError(
                f"These results hold times of a software renderer ({load.gpu.name}), which can't be published."
            )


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
            new = sorted(draft.iterdir(), key=lambda path: path.name == PUBLICATION)
            (earlier := draft / DRAFT).mkdir()
            if (out / PUBLICATION).exists():  # Every file that counts is one that it lists.
                for each in [each for each in out.iterdir() if is_checked(Path(each.name))]:
                    each.rename(earlier / each.name)
            for each in new:
                each.rename(out / each.name)
    except OSError as error:
        raise ExecubenchError(f"Can't write to {out}: {error.strerror}. {NEXT_STEP} Name another folder.") from None
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()
