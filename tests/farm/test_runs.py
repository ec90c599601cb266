"""Scheduling, through real boto3. R1 to R13 are failures that Device Farm's users have reported."""

import json
import logging
import os
import signal
import time
from collections import defaultdict

import boto3
import pytest

from execubench.devicefarm.aws.api import Farm, RefusedError, errors_in_words
from execubench.devicefarm.aws.catalogue import device_arn
from execubench.devicefarm.rehearsal.service import ACCOUNT, ServiceError
from execubench.devicefarm.runs.reconcile import clean
from execubench.devices.phones import farm_phones
from execubench.errors import ExecubenchError, GateError, TransientError
from execubench.store.opening import LocalStore
from tests.support import cell_of, states, summary_of, wait_for
from tests.support.farm_faults import HARMS, tally
from tests.support.scripted_farm import (
    campaign_for,
    carry_out,
    fail,
    ledger_of,
    lose_the_reply,
    probe_pool,
    reconcile,
    write_plan,
)

pytestmark = pytest.mark.usefixtures("prefect_here")

TWO_PHONES = ["farm:pixel-10", "farm:s25-ultra"]


def test_runs_are_pinned_cheap_and_settled_and_nothing_is_paid_twice(farm, store):
    plan = {"devices": ["farm:tier-a"], "replicates": 2, "farm": {"concurrency": 2}}
    going = []
    farm.on("ScheduleRun", lambda act: (going.append(sum(r.status != "COMPLETED" for r in farm.runs)), act())[1], 99)
    assert carry_out(campaign_for(farm.site, store, **plan)) == []

    assert len(farm.runs) == 8
    assert max(going) < 2
    assert set(farm.host.rows.values()) == {1}
    assert {run.device["name"] for run in farm.runs} == {"Galaxy S25 Ultra", "Pixel 10", "Galaxy Tab S11", "Galaxy A56"}
    for run in farm.runs:
        assert run.request["executionConfiguration"] == {"jobTimeoutMinutes": 5, "videoCapture": False}
        assert run.request["deviceSelectionConfiguration"]["maxDevices"] == 1
    assert len(farm.uploads) == 1 + 1 + 8  # The app, one package, and a spec for each run.
    assert sum(run.minutes for run in ledger_of(store)) == pytest.approx(sum(run.minutes for run in farm.runs))

    farm.calls.clear()
    assert carry_out(campaign_for(farm.site, store, **plan)) == []
    assert farm.calls == []
    carry_out(campaign_for(farm.site, store, fresh=True, **plan))
    assert len(farm.runs) == 12
    assert [each["type"] for each in farm.uploads.values()].count("ANDROID_APP") == 1


def test_an_upload_that_is_about_to_expire_is_not_used_again(farm, store):
    carry_out(campaign_for(farm.site, store))
    for upload in farm.uploads.values():
        upload["created"] -= 29 * 86400
    carry_out(campaign_for(farm.site, store, fresh=True))
    assert len({run.request["appArn"] for run in farm.runs}) == 2


@pytest.mark.parametrize("fault", [lose_the_reply, lambda act: (act(), fail(ServiceError("Internal", "", 500))(act))])
def test_a_run_whose_reply_was_lost_is_found_by_its_name(farm, store, fault):
    farm.on("ScheduleRun", fault)
    farm.on("ListRuns", lambda act: {"runs": []}, times=2)
    assert carry_out(campaign_for(farm.site, store)) == []
    assert farm.calls.count("ScheduleRun") == 1
    assert len(farm.runs) == 1


def test_a_run_that_never_arrived_is_not_sent_again_and_one_that_shows_late_is_stopped(farm, store):
    late = []
    farm.on("ScheduleRun", lambda act: fail(ConnectionError)(late.append(act)))
    (problem,) = carry_out(campaign_for(farm.site, store))
    assert "lists no such run" in problem
    assert farm.calls.count("ScheduleRun") == 1
    assert ledger_of(store)[0].minutes == 0
    farm.hold()
    late[0]()
    wait_for(lambda: farm.holding)
    (run,) = reconcile(farm.site, store)
    assert run.state == "pulled"
    assert run.result == "STOPPED"
    assert run.minutes > 0


def is_held(cli, farm):
    """The service can start a run before the flow has written down that it exists."""
    return farm.holding and any(run.state == "scheduled" for run in ledger_of(LocalStore(cli.store)))


def interrupted_run(cli, farm, stop):
    farm.hold()
    with cli.start("run", plan := write_plan(cli, farm, devices=TWO_PHONES)) as process:
        wait_for(lambda: farm.holding and len(farm.runs) == 2)
        process.send_signal(stop)
        process.communicate(timeout=120)
    return plan


def test_r2_sigterm_stops_every_run(cli, farm):
    interrupted_run(cli, farm, signal.SIGTERM)
    assert all(run.task.stop.is_set() for run in farm.runs)


def test_r2_an_interrupt_stops_every_run_and_only_the_rest_is_scheduled_again(cli, farm, prefect_api):
    plan = interrupted_run(cli, farm, signal.SIGINT)
    assert all(run.task.stop.is_set() for run in farm.runs)
    farm.release()

    outcome = cli.json("run", plan)
    assert sorted(states(outcome)) == ["cached", "measured", "measured"]
    (cached,) = (run for run in prefect_api.last_task_runs() if run["state_name"] == "Cached")
    assert cached["name"].startswith("smoke of tiny on rehearsal-")
    assert len(farm.host.rows) == 12
    assert set(farm.host.rows.values()) == {1}
    cli("verify", outcome["results"])
    reported = cli.json("report")
    (in_two_shards,) = (cell for cell in summary_of(reported)["cells"] if len(cell["jobs"]) == 2)
    assert cli.json("trace", reported["results"], in_two_shards["id"], "accuracy")["n"] == 6


def test_r2_a_cancellation_in_prefect_stops_the_runs(cli, farm, prefect_api):
    farm.hold()
    with cli.start("run", write_plan(cli, farm)) as process:
        wait_for(lambda: farm.holding)
        (flow_run,) = prefect_api.post("/flow_runs/filter", sort="START_TIME_DESC", limit=1)
        prefect_api.post(f"/flow_runs/{flow_run['id']}/set_state", state={"type": "CANCELLING"}, force=True)
        process.communicate(timeout=120)
    assert farm.runs[0].task.stop.is_set()


def test_r2_after_a_kill_the_plan_attaches_again_or_reconcile_stops_it(cli, farm, prefect_api):
    def killed(*more):
        farm.hold()
        with cli.start("run", plan, *more):
            wait_for(lambda: is_held(cli, farm))
        assert farm.runs[-1].status == "RUNNING"

    plan = write_plan(cli, farm)
    killed()
    assert [run.state for run in reconcile(farm.site, LocalStore(cli.store), leave_running=True)] == ["scheduled"]
    farm.calls.clear()
    farm.on("GetRun", lambda act: (act(), farm.release())[0])
    assert states(cli.json("run", plan)) == ["measured"]
    assert "ScheduleRun" not in farm.calls
    tasks = {run["name"].split()[0] for run in prefect_api.last_task_runs()}
    assert {"wait", "pull"} <= tasks
    assert not {"upload", "schedule"} & tasks

    killed("--fresh")
    settled = cli.json("devicefarm", "reconcile")
    assert [each["result"] for each in settled["runs"]] == ["STOPPED"]
    assert settled["reserved_minutes"] == 0
    assert cell_of(cli.json("report"), "smoke")["state"] == "partial"


def test_giving_up_a_run_that_still_goes_stops_it(cli, farm):
    farm.hold()
    with cli.start("run", write_plan(cli, farm)):
        wait_for(lambda: is_held(cli, farm))
    cli("devicefarm", "reconcile", "--give-up", farm.runs[0].request["name"])
    assert farm.runs[0].task.stop.is_set()


def test_r2_an_interrupt_stops_a_run_that_was_being_sent_and_sends_no_other(farm, store):
    def interrupt(act):
        act()
        os.kill(os.getpid(), signal.SIGINT)
        raise ConnectionError

    farm.hold()
    farm.on("ScheduleRun", interrupt)
    with pytest.raises(KeyboardInterrupt):
        carry_out(campaign_for(farm.site, store, replicates=2, farm={"concurrency": 1}))
    (run,) = farm.runs
    assert run.task.stop.is_set()
    assert len(ledger_of(store)) == 1


def task_runs(prefect_api, count):
    """Return the tasks of the newest flow run by their first word, once that many have ended."""
    (flow_run,) = prefect_api.post("/flow_runs/filter", sort="START_TIME_DESC", limit=1)

    def ended():
        runs = prefect_api.post(
            "/task_runs/filter", flow_runs={"id": {"any_": [flow_run["id"]]}}, sort="EXPECTED_START_TIME_ASC"
        )
        return runs if sum(run["end_time"] is not None for run in runs) >= count else None

    by_word = defaultdict(list)
    for run in wait_for(ended):
        by_word[run["name"].split()[0]].append(run)
    return by_word


def test_each_step_is_a_task_and_only_upload_and_pull_are_retried(farm, store, prefect_api):
    farm.on("PUT", fail(ConnectionError))
    farm.on("ScheduleRun", lose_the_reply)
    farm.on("GET", fail(ConnectionError))
    assert carry_out(campaign_for(farm.site, store)) == []

    tasks = task_runs(prefect_api, count=6)
    steps = [tasks[word][0] for word in ("reserve_minutes", "upload", "schedule", "wait", "pull")]
    names = [step["task_key"].split("-")[0] for step in steps]
    assert names == ["reserve_minutes", "upload_package", "schedule_run", "wait_for_run", "pull_artifacts"]
    assert {step["state_name"] for step in steps} == {"Completed"}
    assert [step["run_count"] for step in steps] == [1, 2, 1, 1, 2]
    assert all("tiny-pixel-10" in step["name"] for step in steps[1:])
    assert {each["status"] for each in farm.uploads.values()} == {"SUCCEEDED"}


def test_a_run_that_cant_be_watched_is_stopped_and_fails_only_its_own_task(farm, store, prefect_api):
    farm.lane.add = lambda run: farm.lane.runs.update({run.arn: run})  # The first run never gets its turn.

    def refuse(_act):
        del farm.lane.add
        raise ServiceError("ArgumentException", "no")

    farm.on("GetRun", refuse)
    (problem,) = carry_out(campaign_for(farm.site, store, devices=TWO_PHONES, farm={"concurrency": 1}))
    assert "GetRun" in problem
    assert [run.result for run in farm.runs] == ["STOPPED", "PASSED"]
    tasks = task_runs(prefect_api, count=9)
    assert [run["state_name"] for run in tasks["wait"]] == ["Failed", "Completed"]
    assert [run["state_name"] for run in tasks["pull"]] == ["Completed"]


@pytest.mark.parametrize("answer_s", [0, 0.5], ids=["answered at once", "still unanswered"])
def test_r3_a_refused_run_leaves_the_one_before_it_recorded_and_pulled(farm, store, answer_s):
    replies = iter([lambda act: (time.sleep(answer_s), act())[1], fail(ServiceError("ArgumentException", "no"))])
    farm.on("ScheduleRun", lambda act: next(replies)(act), times=2)
    (problem,) = carry_out(campaign_for(farm.site, store, devices=TWO_PHONES))
    assert "ArgumentException" in problem
    assert [run.state for run in ledger_of(store)] == ["pulled"]


def test_r5_the_wait_for_an_upload_ends(farm, store):
    farm.uploaded = lambda file: None
    (problem,) = carry_out(campaign_for(farm.site, store))
    assert "still INITIALIZED" in problem
    assert farm.runs == []


def test_r6_throttling_only_slows_it_down(farm, store):
    for operation in ("CreateUpload", "ScheduleRun", "GetRun", "ListArtifacts"):
        farm.on(operation, fail(ServiceError("ThrottlingException", "Rate exceeded")))
    assert carry_out(campaign_for(farm.site, store)) == []
    assert len(farm.runs) == 1


def test_r7_a_failed_upload_shows_neither_its_address_nor_the_account(farm, store, caplog):
    def reject(_file):
        for upload in farm.uploads.values():
            upload.update(status="FAILED", message=f"{upload['arn']} at {upload['url']} is no app")

    farm.uploaded = reject
    with caplog.at_level(logging.DEBUG, "execubench"):
        said = " ".join(carry_out(campaign_for(farm.site, store))) + caplog.text
    assert "is no app" in said
    assert ACCOUNT not in said
    assert "Signature" not in said


def test_r9_unmetered_needs_slots_and_skipped_is_no_success(farm, store):
    farm.on("GetAccountSettings", lambda act: {"accountSettings": {"unmeteredDevices": {"IOS": 1}}})
    with pytest.raises(ExecubenchError, match="no Android slots"):
        carry_out(campaign_for(farm.site, store, farm={"billing": "unmetered"}))
    assert farm.calls == ["GetAccountSettings"]
    assert ledger_of(store) == []
    farm.on("ScheduleRun", lambda act: (farm.devices.clear(), act())[1])
    (problem,) = carry_out(campaign_for(farm.site, store))
    assert "SKIPPED" in problem


def test_a_phone_that_has_moved_to_another_android_is_not_taken(farm, store):
    next(each for each in farm.devices if each["name"] == "Pixel 10")["os"] = "17"
    with pytest.raises(ExecubenchError, match=r"not on Android 16. Name farm:GLBW0@17"):
        carry_out(campaign_for(farm.site, store, devices=TWO_PHONES))
    assert farm.runs == []
    assert carry_out(campaign_for(farm.site, store, devices=["farm:GLBW0@17"])) == []


def test_a_run_that_waits_too_long_for_its_device_is_stopped(farm, store, monkeypatch):
    farm.lane.add = lambda run: farm.lane.runs.update({run.arn: run})  # It never gets its turn.
    monkeypatch.setattr("execubench.devicefarm.runs.farm_run.age_s", lambda run: 61)
    (problem,) = carry_out(campaign_for(farm.site, store, farm={"max_queue_minutes": 1}))
    assert "got no device in 1 minutes" in problem
    assert ledger_of(store)[0].minutes == 0


def test_a_harness_that_never_delivers_stops_the_campaign(farm, store):
    farm.lane._executor = lambda task: "FAILED"
    problems = carry_out(campaign_for(farm.site, store, replicates=6, farm={"concurrency": 1}))
    assert len(farm.runs) == 3
    assert "in a row gave nothing" in problems[-1]


def test_clean_deletes_only_what_the_store_has_whole(farm, store):
    carry_out(campaign_for(farm.site, store, devices=TWO_PHONES))
    spoilt, sound = ledger_of(store)
    (store.root / spoilt.claims[0].folder / "requests.jsonl").write_text("")
    assert clean(farm.site, store, dry_run=True).runs == [sound.name]
    assert len(farm.runs) == 2
    assert list(clean(farm.site, store).kept) == [spoilt.name]
    assert [run.arn for run in farm.runs] == [spoilt.arn]
    assert farm.uploads == {}


def test_the_rehearsal_refuses_what_the_service_model_does(farm):
    with pytest.raises(ExecubenchError, match=r"CreateUpload.name is out of range; CreateUpload.type has a value"):
        Farm(farm.site).call("create_upload", projectArn=farm.project_arn, name="x" * 999, type="BOGUS")


def test_probe_keeps_records_and_a_dated_catalogue(cli, farm):
    cli.env |= farm.site.as_environment()
    del farm.devices[2:]
    probe = ["devicefarm", "probe", farm.project_arn, farm.pool_arn]
    with pytest.raises(GateError):
        probe_pool(farm, LocalStore(cli.store), ceiling=None)
    assert farm.calls == []
    with pytest.raises(GateError):
        probe_pool(farm, LocalStore(cli.store), ceiling=11)
    probed = cli.json(*probe, "--max-device-minutes", 12)
    assert [each["kind"] for each in probed["devices"]] == ["stand-in"] * 2
    assert time.strftime("%Y-%m-%d", time.gmtime()) in probed["catalogue"]
    probe_pool(farm, LocalStore(cli.store), ceiling=12)
    assert len(farm.runs) == 2


def test_a_few_seeded_faults_do_no_harm(prefect_api):
    found = tally(range(4), prefect_api.url)
    assert found["faults"] == 4
    assert [harm for harm in HARMS if found[harm]] == []


def test_an_engine_that_never_answers_stops_its_kind_of_run(farm, store):
    farm.host.on_request = fail(ExecubenchError("The app does not start."))
    carry_out(campaign_for(farm.site, store, replicates=6, farm={"concurrency": 1}))
    assert len(farm.runs) == 3


def test_other_credentials_or_a_refusal_leave_an_earlier_run_alone(cli, farm):
    farm.hold()
    with cli.start("run", write_plan(cli, farm)):
        wait_for(lambda: is_held(cli, farm))
    store = LocalStore(cli.store)
    farm.on("GetAccountSettings", fail(ServiceError("AccessDeniedException", "no")))
    with pytest.raises(ExecubenchError, match="AccessDenied"):
        carry_out(campaign_for(farm.site, store, replicates=2))
    time.sleep(farm.site.patience.listing_lag)
    for operation in ("GetRun", "ListRuns"):
        farm.on(operation, fail(ServiceError("NotFoundException", "no")))
    with pytest.raises(ExecubenchError, match="Use those that scheduled it"):
        reconcile(farm.site, store, leave_running=True)
    assert ledger_of(store)[0].state == "scheduled"
    assert farm.runs[0].status == "RUNNING"


def test_a_plus_in_a_phones_name_makes_it_another_phone():
    plain, plus = (farm_phones(f"farm:Galaxy S25{mark}@15")[0] for mark in ("", "+"))
    assert plain.device_id(rehearsal=False) != plus.device_id(rehearsal=False)


def test_a_ledger_that_cannot_be_read_for_a_moment_stops_no_run(farm, store, monkeypatch):
    failures = []

    def read(store, name, real=LocalStore.read_document):
        if "GetRun" in farm.calls and len(failures) < 3:
            failures.append(name)
            raise TransientError("S3 gave no answer.")
        if failures:
            farm.release()
        return real(store, name)

    farm.hold()
    monkeypatch.setattr(LocalStore, "read_document", read)
    assert carry_out(campaign_for(farm.site, store)) == []
    assert len(failures) == 3
    assert "StopRun" not in farm.calls


def test_a_32_bit_phone_is_refused_before_anything_is_paid(third_party_data):
    listed = json.loads((third_party_data / "third-party/devicefarm/catalogue-2026-10-04.excerpt.json").read_text())
    with pytest.raises(ExecubenchError, match="32-bit"):
        device_arn(farm_phones("farm:SM-A136U1@11")[0], listed["devices"])


def test_a_profile_of_aws_login_that_has_run_out_says_to_log_in(monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[default]\nlogin_session = arn:aws:iam::000000000000:user/someone\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(RefusedError, match="Run `aws login`"), errors_in_words("get_account_settings"):
        boto3.Session().client("devicefarm").get_account_settings()
