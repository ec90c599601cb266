"""Processes that share nothing but a bucket."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import boto3
import pytest

from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.load import checked_plan
from execubench.schemas.plan import Plan
from execubench.store.opening import open_store
from execubench.store.workers import lease
from tests.support import TINY, Cli, states, wait_for
from tests.support.scripted_farm import write_plan

JOBS = 4
ROWS = 60  # The plan must outlast the seconds by which one worker may start after the other.
PLAN = {
    "models": [str(TINY)],
    "workloads": [{"name": "speed", "prompt_tokens": 32, "steps": 200, "rows": ROWS, "replicates": JOBS}],
    "threads": 1,
}


@pytest.fixture
def workers(s3_bucket, tmp_path, prefect_api):
    def worker(name):
        (home := tmp_path / name).mkdir()
        (home / "plan.yaml").write_text(json.dumps(PLAN))
        cli = Cli(home, prefect_api.url)
        cli.env |= {"HOME": str(home), "EXECUBENCH_LOCK_DIR": str(home / "locks")}
        cli.env["EXECUBENCH_STORE"] = f"s3://{s3_bucket}/team"
        return cli

    return worker("one"), worker("two")


def sealed_jobs(bucket):
    listed = boto3.client("s3").list_objects_v2(Bucket=bucket, Prefix="team/raw/").get("Contents", [])
    return {each["Key"].split("/")[2] for each in listed if each["Key"].endswith("/manifest.json")}


def test_two_workers_share_a_plan_and_each_job_runs_once(workers, s3_bucket):
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda cli: cli.json("run", "plan.yaml"), workers))
    measured = [[job["replicate"] for job in each["jobs"] if job["state"] == "measured"] for each in outcomes]
    assert all(measured)
    assert sorted(measured[0] + measured[1]) == list(range(1, JOBS + 1))
    assert [{job["job_id"] for job in each["jobs"]} for each in outcomes] == [sealed_jobs(s3_bucket)] * 2
    workers[0]("verify", outcomes[1]["results"].rpartition("/")[2])


def test_killing_a_worker_loses_no_finished_job(workers, s3_bucket):
    with workers[0].start("run", "plan.yaml"):
        wait_for(lambda: len(sealed_jobs(s3_bucket)) >= 1)
    finished = sealed_jobs(s3_bucket)
    outcome = workers[1].json("run", "plan.yaml")
    assert len(finished) < JOBS
    assert {job["job_id"] for job in outcome["jobs"] if job["state"] == "cached"} == finished
    assert len(sealed_jobs(s3_bucket)) == JOBS
    workers[1]("verify", "latest")


def test_a_job_that_was_taken_over_is_cached_the_next_time(cli):
    arguments = ("run", "--model", TINY, "--workload", "smoke", "--rows", 1, "--threads", 1)
    plan = checked_plan(Plan(models=[str(TINY)], workloads=[{"name": "smoke", "rows": 1}], threads=1))
    (job,) = assemble(plan, store := open_store(cli.store), False, None, PlanningSteps()).finish()[1]
    with ExitStack() as held:
        assert held.enter_context(lease(store, f"{job.key}-r1"))
        with cli.start(*arguments) as process:
            assert any("waiting for another worker" in line for line in process.stderr)
            held.close()
            assert process.wait(120) == 0
    assert states(cli.json(*arguments)) == ["cached"]


def test_paid_work_is_scheduled_once_and_the_ceiling_holds_for_both(workers, farm):
    plans = [write_plan(cli, farm, devices=["farm:pixel-10", "farm:s25-ultra"]) for cli in workers]
    worst = workers[0].json("run", plans[0], "--dry-run")["device_minutes"]
    farm.hold()
    with ThreadPoolExecutor() as pool:
        both = [pool.submit(cli.json, "run", plans[0], "--max-device-minutes", worst) for cli in workers]
        try:
            wait_for(lambda: farm.holding and len(farm.runs) == 2)
            more = ("--replicates", 2, "--max-device-minutes", worst + 1)
            assert "ceiling" in workers[1]("run", plans[0], *more, code=3).stderr
        finally:
            farm.release()
        assert all(set(states(each.result())) <= {"measured", "cached"} for each in both)
    assert farm.calls.count("ScheduleRun") == 2
    assert set(farm.host.rows.values()) == {1}
