"""Stored jobs answer after the source has changed in its comments, or a run in its thresholds."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

TINY = ROOT / "tests/fixtures/tiny_llm/tiny.pte"
SPEED = {"name": "speed", "prompt_tokens": [16], "steps": [4], "rows": 2}
COMMENTS = {".py": "# A comment.\n", ".cpp": "// A comment.\n", ".h": "// A comment.\n", ".c": "// A comment.\n"}


def commented_copy(folder):
    """Copy the package, with a first line added to each source file."""
    package = folder / "execubench"
    junk = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "execubench", package, ignore=junk)
    for name in ("data", "devicefarm", "flows", "requirements", "schemas", "tasks"):
        shutil.copytree(ROOT / name, package / name, ignore=junk)
    for file in package.rglob("*"):
        if file.suffix in COMMENTS:
            file.write_text(COMMENTS[file.suffix] + file.read_text("utf-8"), "utf-8")
    return package


def write_plan(cli, **settings):
    plan = {"models": [str(TINY)], "workloads": [SPEED], "threads": 1} | settings
    (cli.folder / "plan.yaml").write_text(json.dumps(plan))


def record(outcome, name):
    return json.loads((Path(outcome["results"]) / name).read_text())


def origins(outcome):
    return [job["origin"] for job in record(outcome, "grid.json")["jobs"]]


@pytest.mark.parametrize(("engine", "workloads"), [("builtin", [SPEED, "contract"]), ("python", [SPEED])])
def test_a_stored_job_answers_after_a_comment_in_every_source_file(cli, tmp_path, engine, workloads):
    cli.env["EXECUBENCH_REUSE_CONTENDED"] = "1"
    write_plan(cli, engine=engine, workloads=workloads)
    first = cli.json("run", "plan.yaml")

    package = commented_copy(tmp_path / "copy")
    cli.env["PYTHONPATH"] = str(package.parent)
    where = [sys.executable, "-c", "import execubench.schemas.job as job; print(job.__file__)"]
    assert subprocess.check_output(where, cwd=cli.folder, env=cli.env, text=True).startswith(str(package))
    write_plan(cli, engine=engine, workloads=[SPEED | {"replicates": 2}, *workloads[1:]])
    second = json.loads(cli("run", "plan.yaml", "--json", forked=False).stdout)

    assert origins(second) == ["cached"] * len(workloads) + ["new"]
    cells = record(second, "summary.json")["cells"]
    assert [cell["id"] for cell in cells] == [cell["id"] for cell in record(first, "summary.json")["cells"]]
    jobs = [json.loads((cli.store / "raw" / job_id / "job.json").read_text()) for job_id in cells[0]["jobs"]]
    assert len({job["sources_sha256"] for job in jobs}) == 2


def test_a_run_with_other_thresholds_reuses_its_jobs_and_states_them(cli):
    cli.env["EXECUBENCH_REUSE_CONTENDED"] = "1"
    write_plan(cli, workloads=[SPEED | {"rows": 20}])
    first = cli.json("run", "plan.yaml")
    # The runner's wall clock counts whole milliseconds, so it never quite agrees with the monotonic one.
    strict = {"clock_tolerance_ms": 0, "clock_tolerance_share": 0}
    write_plan(cli, workloads=[SPEED | {"rows": 20}], protocol=strict)
    second = cli.json("run", "plan.yaml", code=None)
    assert origins(second) == ["cached"]

    for outcome, flagged in ((first, None), (second, 20)):
        (cell,) = record(outcome, "summary.json")["cells"]
        assert cell["flags"].get("clock_disagreement") == flagged
        assert cell["thresholds"]["clock_tolerance_ms"] == (0 if flagged else 5)
        cli("verify", outcome["results"])
        assert record(cli.json("report", outcome["results"], code=None), "summary.json")["cells"] == [cell]
    cli("publish", second["results"], "--out", "published")
    cli("verify", "published")


def test_tracks_that_judge_the_same_work_differently_are_refused(cli):
    write_plan(cli, tracks=[{"name": "usual"}, {"name": "strict", "protocol": {"clock_drop_share": 0.01}}])
    done = cli("run", "plan.yaml", "--dry-run", code=None)
    assert done.returncode
    assert "Two tracks judge speed of tiny by different thresholds" in " ".join((done.stdout + done.stderr).split())
