"""What a published folder holds. It is laid out as a store, so that `verify` can derive its numbers again."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from execubench.common.files import write_text
from execubench.publish.card import card
from execubench.report.results import write_report
from execubench.schemas.grid import Grid
from execubench.schemas.manifest import Manifest
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, Store
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST
from execubench.verification.runs import RECORDS

CARD = "README.md"
WITHHELD_TABLES = ("requests", "scores")


def copied_paths(store: Store, summary: Summary) -> Iterator[str]:
    """Yield the sealed files that a publication has a copy of."""
    yield from (f"results/{summary.run_id}/{name}" for name in (*RECORDS, MANIFEST))
    for source in summary.sources:
        sealed = read_record(store.raw(source.job_id) / MANIFEST, Manifest).files
        yield from (f"raw/{source.job_id}/{name}" for name in (MANIFEST, *(entry.path for entry in sealed)))


def write_pages(
    folder: Path, public: Store, summary: Summary, withheld: Sequence[str], tables: Callable[[str], Path]
) -> None:
    """Write the report and the card, from the published records alone."""
    grid = read_record(public.results(summary.run_id) / GRID, Grid)
    write_report(folder, summary, grid, public, tables, {}, raw_path="raw")
    measured_as = {(job.model, RawJob(public.raw(job.job_id)).job.spec.model.name) for job in grid.jobs}
    write_text(folder / CARD, card(summary, withheld, sorted(measured_as)))
