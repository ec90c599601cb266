"""One stage at a time."""

import json
from pathlib import Path

import pyarrow.parquet as pq

from execubench.common.hashing import sha256_file
from tests.support import TINY, Cli
from tests.support.scripted_farm import write_plan


def test_the_stages_by_hand_give_results_that_verify(tmp_path, runtime):
    cli = Cli(tmp_path)
    (tmp_path / "plan.yaml").write_text(json.dumps({"models": [str(TINY)], "workloads": ["smoke"], "threads": 1}))
    assert json.loads(cli("task", "inventory", TINY).stdout)["sha256"] == sha256_file(TINY)
    raw = Path(cli("task", "run_harness", "plan.yaml").stdout.strip())
    for stage in ("seal", "validate", "parse"):
        cli("task", stage, raw)
    cli("task", "grade", raw, "--out", "elsewhere")
    scores = pq.read_table(tmp_path / "elsewhere/scores.parquet").to_pylist()
    assert sum(score["hits"] for score in scores if score["metric"] == "accuracy") == 16
    cli("task", "report", cli("task", "summarise").stdout.strip())
    cli("verify", "latest")
    assert "is sealed" in cli("task", "report", "latest", code=1).stderr
    assert not (cli.cache / "prefect").exists()


def test_the_gate_alone_says_no(tmp_path, farm):
    plan = write_plan(cli := Cli(tmp_path), farm, max_device_minutes=1)
    assert json.loads(cli("task", "budget-gate", plan, code=3).stdout)["device_minutes"] > 1
    assert farm.calls == []
