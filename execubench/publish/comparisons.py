"""A comparison as a published folder. Its sealed folders go whole and unchanged, or not at all."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import yaml

from execubench import __version__
from execubench.common.files import write_text
from execubench.errors import ExecubenchError, GateError
from execubench.publish.layout import CARD
from execubench.publish.withholding import is_restricted
from execubench.report.compare import MARKDOWN, write_comparison_pages
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.manifest import Publication
from execubench.store.base import COMPARISON, PUBLICATION, Store
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST, file_names_in
from execubench.verification.results import verify_results
from execubench.verification.verdict import Verification
from execubench.workloads.base import GRADING_VERSION

FILES = """## Files

`report.html` has the plot and each launch. `comparisons/` has the raw records, and `publication.json` each
file's sha256. `execubench verify FOLDER` checks every hash, and derives the verdicts again.
"""


def require_publishable(stated: ComparisonResults, store: Store) -> None:
    if any(row.stand_in for row in stated.models):
        raise GateError("These results are from a stand-in or a rehearsal, and can't be published as a device's.")
    launches = (each for row in stated.models if row.folder for each in store.folder(row.folder).glob("*/"))
    for job in (RawJob(each).job for each in launches):
        if is_restricted(job):
            raise ExecubenchError(
                f"The prompts of {job.spec.workloads[0].name} may not be passed on, and a comparison is published "
                "whole. Compare again with another --workload."
            )


def sealed_files(stated: ComparisonResults, results: Path, store: Store) -> Iterator[tuple[str, Path]]:
    """Yield each file of a sweep and of its comparisons, with its path in a published folder."""
    folders = {f"results/{stated.run_id}": results}
    folders |= {row.folder: store.folder(row.folder) for row in stated.models if row.folder}
    for name, folder in folders.items():
        yield from ((f"{name}/{file}", folder / file) for file in (MANIFEST, *file_names_in(folder)))


def write_comparison_card(folder: Path, stated: ComparisonResults, public: Store) -> None:
    """Write the page and its plot, and the Markdown as the dataset's card."""
    write_comparison_pages(stated, folder, public, store_path=".")
    front = {"pretty_name": f"execubench comparison {stated.run_id}", "license": "other", "tags": ["executorch"]}
    text = (folder / MARKDOWN).read_text(encoding="utf-8")
    (folder / MARKDOWN).unlink()
    write_text(folder / CARD, f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n\n{text}\n{FILES}")


def derive_comparison(folder: Path, publication: Publication, data_dir: Path | None, found: Verification) -> None:
    public = LocalStore(folder)
    results = public.results(publication.run_id)
    inner = verify_results(results, data_dir)
    found.problems += inner.problems
    found.derived += inner.derived
    found.only_hashed += inner.only_hashed
    if found.problems:
        return
    stated = read_record(results / COMPARISON, ComparisonResults)
    copied = dict(sealed_files(stated, results, public))
    files = [
        each.model_copy(update={"source": each.path, "source_sha256": each.sha256})
        if each.path in copied
        else each.model_copy(update={"source": None, "source_sha256": None})
        for each in publication.files
    ]
    derived = {"withheld": [], "scrubbed": [], "files": files, "pages_sha256": publication.pages_sha256 or "0" * 64}
    found.compare(folder / PUBLICATION, publication.model_copy(update=derived).model_dump(mode="json"), __version__)
    found.check_version(folder / PUBLICATION, publication.execubench, GRADING_VERSION, [])
    pages = {each.path for each in files} - copied.keys()
    draw = partial(write_comparison_card, stated=stated, public=public)
    found.check_pages(folder, pages, publication.pages_sha256, draw)
