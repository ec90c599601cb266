"""A results folder of either kind."""

from pathlib import Path

from execubench.errors import EvidenceError
from execubench.schemas.manifest import Manifest
from execubench.store.base import COMPARISON, GRID, Store, run_id_of
from execubench.store.opening import store_of
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST, is_sealed, seal_problems
from execubench.verification.comparisons import verify_comparison
from execubench.verification.runs import verify_run
from execubench.verification.verdict import Verification


def verify_results(results: Path, data_dir: Path | None = None, store: Store | None = None) -> Verification:
    """Check a run's or a sweep's hashes, and derive all that it states again.

    ``store`` has the runs of a comparison that `compare results` wrote, which lies in none.
    """
    found = Verification()
    is_comparison = (results / COMPARISON).exists() and not (results / GRID).exists()
    is_loose = is_comparison and not is_sealed(results)
    verify = verify_comparison if is_comparison else verify_run
    try:
        verify(results, store if store and is_loose else store_of(results), data_dir, found)
        if not is_loose and read_record(results / MANIFEST, Manifest).id != run_id_of(results):
            found.add(results / MANIFEST, ["is the manifest of another run"])
    except EvidenceError as error:
        found.problems.append(str(error))
    if not is_loose:
        found.problems += seal_problems(results)
    return found


def results_problems(results: Path, data_dir: Path | None = None) -> list[str]:
    return verify_results(results, data_dir).problems
