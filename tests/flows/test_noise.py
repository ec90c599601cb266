"""Contended jobs, and runs that measure until their intervals are narrow."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from execubench.store.raw import RawJob
from tests.support import SMALL, TINY, cell_of, states, summary_of

SPEED = {"name": "speed", "prompt_tokens": 128, "steps": 64, "rows": 6}


@contextmanager
def busy_loops():
    with ExitStack() as stack:
        for _ in range(2 * os.cpu_count()):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
        yield


@pytest.mark.alone
def test_a_job_beside_busy_loops_is_flagged_and_answers_for_no_later_run(cli):
    (cli.folder / "plan.yaml").write_text(json.dumps({"models": str(TINY), "workloads": [SPEED], "threads": 1}))
    with busy_loops():
        first = cli.json("run", "plan.yaml")
    cell = cell_of(first, "speed")
    assert cell["flags"]["contended"] > 3
    assert cell["metrics"]["other_load_cores"]["value"] > 1
    assert RawJob(Path(first["jobs"][0]["raw"])).job.contended
    assert ", 6 contended" in Path(first["results"], "report.html").read_text()
    cli("verify", "latest")

    reused = cli("run", "plan.yaml").stdout
    assert "Jobs: 1 cached" in reused
    assert ", 6 contended" in reused
    del cli.env["EXECUBENCH_REUSE_CONTENDED"]
    again = cli.json("run", "plan.yaml")
    assert states(again) == ["measured"]
    assert cell_of(again, "speed")["jobs"] == [again["jobs"][0]["job_id"]]


def test_a_precision_adds_jobs_up_to_its_limit_and_says_how_it_ended(cli):
    arguments = ["run", "--model", SMALL, "--workload", "tensor", "--rows", 1, "--threads", 1, "--max-replicates", 10]
    assert "not reached at the limit of 10 jobs" in cli(*arguments, "--precision", "0.0001%").stdout
    outcome = cli.json(*arguments, "--precision", "0.0001%")
    assert set(states(outcome)) == {"cached"}
    assert len(cell_of(outcome, "tensor")["jobs"]) == 10
    assert summary_of(outcome)["precision"] == {"target": 1e-6, "looks": [8, 10]}
    cli("verify", "latest")
    cli("trace", "latest", "tensor", "latency_ms")
    assert "set replicates" in cli(*arguments, "--precision", "2%", "--device", "farm:pixel-10", code=1).stderr
    assert "--precision: " in cli(*arguments, "--precision", "2", code=1).stderr
