"""The uploaded package and spec, really executed."""

import json
import re
import subprocess
import sys
import threading
import time
import zipfile
from dataclasses import replace

import boto3
import pytest

from execubench.common.locations import cache_dir
from execubench.devicefarm.aws.site import REHEARSAL
from execubench.devicefarm.rehearsal.host import HostJob, LocalHost, find_python
from execubench.devicefarm.rehearsal.service import INSIDE
from execubench.plans.jobs import PaidJob
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from tests.stand_in.phone import APKS, LLAMA_MAIN
from tests.support import MEDIA, TINY, cell_of, states, wait_for
from tests.support.loopback_hub import LoopbackHub
from tests.support.phone_plans import PROTOCOL, SPEED, assert_nothing_names_the_phone
from tests.support.scripted_engine import planned
from tests.support.scripted_farm import campaign_for, carry_out, ledger_of

NATIVE = find_python() is None


@pytest.fixture
def really(farm, store, prefect_here):
    """The faulty service, with this machine as a real test host."""
    farm.lane._executor = LocalHost("host", find_python(), [])
    site = type(farm.site)(farm.project_arn, farm.url, on_host=True, native=NATIVE)
    return lambda **changes: campaign_for(site, store, threads=1, **changes)


@pytest.mark.parametrize(
    "engine", [(), ("--apk", APKS / "released.apk"), ("--runner", LLAMA_MAIN)], ids=["builtin", "app", "runner"]
)
def test_the_packaged_harness_drives_a_bare_phone(libraries, phone_cli, phone, engine):
    workloads = [SPEED, "smoke"] if "--apk" in engine else [SPEED | {"rows": 1}]
    plan = {
        "models": [str(TINY)],
        "devices": "farm:s25-ultra",
        "workloads": workloads,
        "protocol": PROTOCOL | {"warmups": 0},
    }
    (phone_cli.folder / "plan.yaml").write_text(json.dumps(plan))
    arguments = ["devicefarm", "rehearse", "plan.yaml", "--on", "adb", *engine]
    done = phone_cli(*arguments, "--json", "--debug")
    outcome = json.loads(done.stdout)

    assert set(states(outcome)) == {"measured"}
    phone_cli("verify", outcome["results"])
    job = RawJob(phone_cli.store / "raw" / outcome["jobs"][0]["job_id"]).job
    assert job.device.model == "Rehearsal on Stand-in for Acme One"
    assert job.farm.rehearsal
    assert (job.runtime.engine == "builtin") == (not engine)
    assert cell_of(outcome, "speed")["key"]["device_id"] == job.device.id
    assert job.conditions.sampled_by_commands, "the rehearsal's shells get no input"
    metrics = cell_of(outcome, "speed")["metrics"]
    assert metrics["skin_c"]["value"] == 33
    assert metrics["peak_rss_mib"]["value"] > 0
    if "--runner" not in engine:  # That one has no process between requests.
        assert job.missing_sensors.keys() <= {"cold_load_ms"}
    assert phone.leftovers() == []
    assert list(phone.root.glob("[ds]*/**/*.pte")) == []
    assert_nothing_names_the_phone(phone_cli, phone, done.stdout, done.stderr)
    assert "Signature" not in done.stderr
    again = phone_cli.json(*arguments)
    assert set(states(again)) == {"cached"}
    assert again["device_minutes"] == 0


def test_the_test_host_sees_neither_the_checkout_nor_the_caches_nor_our_variables(phone, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted")
    zipfile.ZipFile(tmp_path / "package.zip", "w").close()
    looks = [f"ls -A {each} >> $DEVICEFARM_LOG_DIR/seen" for each in (TINY.parents[3], cache_dir())]
    spec = json.dumps({"phases": {"test": {"commands": [*looks, "env > $DEVICEFARM_LOG_DIR/env", "false", "exit 0"]}}})
    (task := HostJob(tmp_path / "package.zip", spec, tmp_path / "job", 60, threading.Event())).log_dir.mkdir(
        parents=True
    )
    (task.folder / "package").mkdir()
    assert LocalHost("adb", find_python(), [])(task) == "FAILED"
    assert (task.log_dir / "seen").read_text() == ""
    assert "planted" not in (task.log_dir / "env").read_text()


def test_bfcls_simulators_travel_with_a_job_that_needs_them(really, farm, store):
    work = {"name": "bfcl:multi_turn_base", "rows": 1, "tool_format": "prompted", "max_tokens": 4}
    campaign = really(workloads=["smoke"])
    group = campaign.works[0].unit.group
    job = PaidJob(replace(group, spec=group.spec.model_copy(update={"workloads": [planned(**work)]})), 1)
    campaign = campaign.of([job])
    farm.on("ScheduleRun", lambda act: (act(), farm.lane.stop(farm.runs[0]))[0])
    carry_out(campaign)
    with zipfile.ZipFile(farm.runs[0].task.package) as package:
        package.extractall(folder := store.root / "package")
    call = {"operation": "simulate", "scenario": job.group.work.rows[0].data["scenario"], "call": "no_such()"}
    code = f"""import sys, os; sys.path.insert(0, "site")
os.environ["EXECUBENCH_PACKAGED_GRADERS"] = "{folder}/graders"
from execubench.workloads.bfcl.conversation import bfcl_process
with bfcl_process() as simulators: print(simulators.call({call!r}, 60))"""
    said = subprocess.check_output(
        [find_python() or sys.executable, "-I", "-S", "-c", code], cwd=folder, text=True, timeout=120
    )
    assert "no_such" in said


def test_r8_a_public_model_is_downloaded_on_the_test_host_and_a_private_one_comes_through_s3(
    really, farm, store, s3_bucket, monkeypatch, tmp_path
):
    def travelled(campaign):
        assert carry_out(campaign) == []
        with (
            zipfile.ZipFile(farm.runs[-1].task.package) as package,
            zipfile.ZipFile(farm.runs[-1].archive) as artifacts,
        ):
            assert not [name for name in package.namelist() if re.fullmatch(r"files/.*\.pte", name)]
            assert not any(b"X-Amz" in artifacts.read(name) for name in artifacts.namelist())
        assert "http" not in farm.runs[-1].task.spec + json.dumps(farm.runs[-1].request)

    with LoopbackHub() as hub:
        monkeypatch.setattr("execubench.hub.files.cache_dir", lambda *parts: tmp_path)
        revision = hub.publish(
            "acme/tiny",
            {name: (TINY.parent / name).read_bytes() for name in ("tiny.pte", "tokenizer.json", "chat_template.jinja")},
        )
        travelled(really(models=[f"hf://acme/tiny@{revision}/tiny.pte"], workloads=[SPEED]))
    travelled(really(farm={"model_bucket": f"s3://{s3_bucket}/models"}))
    assert boto3.client("s3").list_objects_v2(Bucket=s3_bucket)["KeyCount"] == 1
    assert {RawJob(store.raw(each)).job.state for each in store.job_ids()} == {"complete"}


def test_a_package_that_was_altered_on_its_way_runs_nothing(really, farm, store):
    def alter(act):
        (package,) = (arn for arn, each in farm.uploads.items() if each["type"].endswith("PACKAGE"))
        with pytest.warns(UserWarning, match="Duplicate"), zipfile.ZipFile(farm._file(package), "a") as file:
            file.writestr(next(name for name in file.namelist() if re.fullmatch(r"files/.*\.pte", name)), "other bytes")
        return act()

    farm.on("ScheduleRun", alter)
    (problem,) = carry_out(really())
    assert "never started" in problem
    assert farm.runs[0].result == "FAILED"
    assert store.job_ids() == []


@pytest.mark.parametrize("why", ["reached its time limit", "Device Farm stopped"])
def test_the_harness_seals_what_it_has_before_the_end(really, farm, store, monkeypatch, why):
    campaign = really(workloads=[SPEED | {"rows": 5000}], max_device_minutes=1000)
    minutes = campaign.preview().new[0].timeout_minutes

    def stop_once_begun():
        wait_for(
            lambda: (
                farm.runs and [f for f in farm.runs[0].task.log_dir.rglob("requests.jsonl") if f.stat().st_size > 9000]
            )
        )
        farm.lane.stop(farm.runs[0])

    if "limit" in why:
        monkeypatch.setattr("execubench.devicefarm.runs.dispatch.CLOSING_S", 60 * minutes - 12)
    else:
        threading.Thread(target=stop_once_begun, daemon=True).start()
    assert carry_out(campaign) == []
    job = RawJob(store.raw(store.job_ids()[0])).job
    assert job.state == "interrupted"
    assert why in job.failure
    assert job.rows_finished < 5000
    assert f"{INSIDE}/execubench/delivery.json" in zipfile.ZipFile(farm.runs[0].archive).namelist()


def test_a_rehearsal_that_was_killed_can_be_run_again(libraries, cli):
    arguments = ["devicefarm", "rehearse", "--model", TINY, "--workload", "smoke", "--rows", 2, "--threads", 1]
    cli.env["TMPDIR"] = str(cli.folder)
    with cli.start(*arguments):
        wait_for(lambda: [run for run in ledger_of(LocalStore(cli.store)) if run.state == "scheduled"])
    time.sleep(REHEARSAL.listing_lag)  # From then on, a run that is not found is no longer taken to be new.
    assert states(cli.json(*arguments)) == ["measured"]


def test_a_picture_travels_to_a_test_host_that_cannot_read_pictures(libraries, cli):
    model = ["--model", MEDIA / "smolvlm/model.pte", "--engine", "builtin", "--threads", 1]
    outcome = cli.json("devicefarm", "rehearse", *model, "--workload", "smoke", "--rows", 1)
    assert cell_of(outcome, "smoke", "pictures")["metrics"]["encoder_ms"]["n"] == 1
