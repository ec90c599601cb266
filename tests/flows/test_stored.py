"""What earlier versions wrote, and a program that was written for them. Never make these fixtures again.

Each archive has runs, a comparison, a rehearsal with its ledger, and a published folder. `store-with-weights` adds a
tensor model whose weights are in a .ptd file.
"""

import json
import re
import subprocess
import sys
import tarfile

import pytest

from execubench.analysis.rebuild import merged_grid, rebuild
from execubench.analysis.trace import trace
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.flows.serving.settings import NO_ANALYTICS
from execubench.publish.build import build_publication
from execubench.store.opening import LocalStore
from execubench.verification.results import results_problems
from tests.support import ROOT, TINY, Cli

TESTS = ROOT / "tests"
CELLS = {
    "store-0.1": [("speed", 5), ("smoke", 3), ("smoke", 2)],
    "store-with-weights": [("speed", 5), ("smoke", 3), ("tensor", 5), ("smoke", 2)],
}
PARAMETERS = {
    "benchmark": "plan store data_dir fresh dry_run rehearse_on",
    "compare": "plan store data_dir fresh rehearse_on",
    "scan": "store organisation out allow_removed skip fresh",
    "nightly-scan": "store organisation benchmark_new workloads devices apk max_device_minutes allow_removed data_dir",
    "probe": "store device pool_arn max_device_minutes",
    "pull": "store run_arn",
    "report": "store runs data_dir",
    "reconcile": "store leave_running",
}


def unpacked(name, folder):
    with tarfile.open(TESTS / f"fixtures/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return LocalStore(folder / "store")


@pytest.mark.parametrize(("name", "count"), [("store-0.1", 3), ("store-with-weights", 5)])
def test_all_its_results_verify(name, count, tmp_path):
    folders = list(unpacked(name, tmp_path).root.glob("results/*"))
    assert len(folders) == count
    for folder in folders:
        assert results_problems(folder) == []
    Cli(tmp_path)("verify", "published")


@pytest.mark.parametrize("name", CELLS)
def test_its_jobs_give_new_results_and_its_ledger_is_read(name, tmp_path):
    old = unpacked(name, tmp_path)
    summary = rebuild(merged_grid(old, []), old, None)
    assert [(cell.workload, cell.rows_finished) for cell in summary.cells] == CELLS[name]
    assert {cell.state for cell in summary.cells} == {"measured"}
    assert [run.state for run in LedgerFile(old, rehearsal=True).read().runs.values()] == ["pulled"]


def test_a_cell_of_a_model_with_a_ptd_file_is_traced_and_published_under_its_old_id(tmp_path):
    results = sorted(unpacked("store-with-weights", tmp_path).root.glob("results/*"))[1]
    traced = trace(results, "tensor", "latency_ms")
    assert traced["n"] == 5
    build_publication(results, tmp_path / "again", None)
    page = (tmp_path / "again/report.html").read_text()
    assert set(re.findall(traced["cell"][:-8] + "[0-9a-f]{8}", page)) == {traced["cell"]}


def test_a_program_on_the_public_names_still_runs(cli):
    old = unpacked("store-with-weights", cli.folder)
    (cli.folder / "plan.yaml").write_text(json.dumps({"models": [str(TINY)], "workloads": ["smoke"]}))
    command = [sys.executable, TESTS / "fixtures/public_program.py", old.root, "plan.yaml"]
    env = cli.env | NO_ANALYTICS | {"PREFECT_HOME": str(cli.folder / "prefect")}
    found = json.loads(subprocess.check_output(command, cwd=cli.folder, env=env, timeout=300))

    assert list(found["jobs"].values()) == [["complete", "requests", "samples", "scores"]] * 4
    assert [job["state"] for job in found["dry_run"]["jobs"]] == ["planned"]
    assert len(list(old.root.glob("results/*/summary.json"))) == 5
    assert found["exit_code"] == 1
    for flow, names in PARAMETERS.items():
        assert found["parameters"][flow][: len(names.split())] == names.split()
