"""A program that was written for an earlier version."""

import json
import subprocess
import sys

from execubench.flows.serving.settings import NO_ANALYTICS
from tests.support import ROOT, TINY
from tests.support.frozen import unpacked

TESTS = ROOT / "tests"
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
