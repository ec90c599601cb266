"""What version 0.1 wrote: a run, a comparison, a rehearsal with its ledger, and a published folder."""

import tarfile
from pathlib import Path

import pytest

from execubench.analysis.rebuild import merged_grid, rebuild
from execubench.devicefarm.ledger import LedgerBook
from execubench.store.local import Store
from tests.support import Cli


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures/store-0.1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Store(tmp_path / "store")


def test_all_its_results_verify(old, tmp_path):
    folders = [*old.root.glob("results/*"), tmp_path / "published"]
    assert len(folders) == 4
    for folder in folders:
        Cli(tmp_path)("verify", folder)


def test_its_jobs_give_new_results_and_its_ledger_is_read(old):
    summary = rebuild(merged_grid(old, []), old, None)
    assert [(cell.workload, cell.state, cell.rows_finished) for cell in summary.cells] == [
        ("speed", "measured", 5),
        ("smoke", "measured", 3),
        ("smoke", "measured", 2),
    ]
    assert [run.state for run in LedgerBook(old, rehearsal=True).read().runs.values()] == ["pulled"]
