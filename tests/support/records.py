"""Results that today's code derives from raw folders, with no model and no Prefect server."""

import shutil
import tarfile
from datetime import UTC, datetime
from functools import cache

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.report.results import write_grid, write_results
from execubench.schemas.grid import Grid
from execubench.store.base import GRID, new_run_id
from execubench.store.opening import LocalStore
from execubench.store.records import read_record
from tests.support import FIXTURES
from tests.support.isolation import TEMPORARY


def reported(store):
    """Return the page of a report of all that the store has."""
    return _results_of(merged_grid(store, []), store) / "report.html"


def recorded_runs(name, root):
    """Fill a store from a record that `tests/fixtures/records/make.py` made.

    Return each run, oldest first, with the `results` and `jobs` that `run --json` prints.
    """
    original, grids = _derived(name)
    store = LocalStore(shutil.copytree(original, root, dirs_exist_ok=True))
    return [
        {
            "results": str(store.results(grid.run_id)),
            "jobs": [job.model_dump() | {"raw": str(store.raw(job.job_id))} for job in grid.jobs],
        }
        for grid in grids
    ]


@cache
def _derived(name):
    store = LocalStore(TEMPORARY / "records" / name)
    with tarfile.open(FIXTURES / f"records/{name}.tar.xz") as archive:
        archive.extractall(store.root, filter="data")
    recorded = [read_record(folder / GRID, Grid) for folder in sorted(store.folders("results"))]
    shutil.rmtree(store.root / "results")
    grids = []
    for grid in recorded:
        # What a test adds must be newer, whatever the clock said where the record was made.
        now = datetime.now(UTC)
        grids.append(grid.model_copy(update={"created": now, "run_id": new_run_id(now)}))
        _results_of(grids[-1], store)
    return store.root, grids


def _results_of(grid, store):
    write_grid(grid, store)
    return write_results(rebuild(grid, store, None), store)
