"""`execubench ui`, with its worker, against a loopback Hub and a loopback Device Farm."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

import httpx2
import psutil
import pytest
import yaml
from playwright.sync_api import expect

from execubench.flows.serving.deployments import deployments
from execubench.flows.serving.settings import NO_ANALYTICS
from execubench.models.inventory.pins import inventory_path
from execubench.models.inventory.scan_outcome import previous_inventory, save_survey
from execubench.models.inventory.scan_survey import survey_organisation
from execubench.store.local import LocalStore
from execubench.store.raw import RawJob
from tests.support import ROOT, TINY, Cli, PrefectApi, wait_for, with_database
from tests.support.loopback_hub import SOURCE_COMMIT, LoopbackHub, export_files
from tests.support.scripted_farm import PLAN, ledger_of, scripted_farm

NAMES = {"benchmark", "compare", "probe", "pull", "report", "reconcile", "nightly-scan"}
REPUBLISHED = TINY.read_bytes()[:-1] + bytes([TINY.read_bytes()[-1] ^ 1])


@dataclass
class Ui:
    url: str
    api: PrefectApi
    cli: Cli
    process: subprocess.Popen
    farm: object

    def start(self, name, **parameters):
        (deployment,) = self.api.post("/deployments/filter", deployments={"name": {"any_": [name]}})
        return self.api.post(f"/deployments/{deployment['id']}/create_flow_run", parameters=parameters)["id"]

    def reached(self, run_id, *kinds):
        def state():
            found = httpx2.get(f"{self.api.url}/flow_runs/{run_id}", timeout=60).json()["state"]
            return found if found["type"] in (*kinds, "COMPLETED", "FAILED", "CRASHED", "CANCELLED") else None

        found = wait_for(state, 240, every_s=0.5)
        assert found["type"] in kinds, found
        return found

    def artifacts(self, run_id):
        found = self.api.post("/artifacts/filter", flow_runs={"id": {"any_": [run_id]}})
        return {each["key"]: each["data"] for each in found}

    def start_paid(self, rows):
        self.farm.calls.clear()
        (self.cli.folder / "paid.yaml").write_text(json.dumps(PLAN | {"workloads": [{"name": "smoke", "rows": rows}]}))
        run_id = self.start("benchmark", plan="paid.yaml")
        self.reached(run_id, "PAUSED")
        assert "ScheduleRun" not in self.farm.calls
        return run_id

    def answer(self, run_id, approve):
        self.api.post(f"/flow_runs/{run_id}/resume", run_input={"approve": approve})


def publish(hub, name, program):
    files = export_files(name, program=program, tokenizer=(TINY.parent / "tokenizer.json").read_bytes())
    hub.publish(f"lab/{name}", files)
    template = {"chat_template.jinja": (TINY.parent / "chat_template.jinja").read_bytes()}
    hub.publish(f"maker/{name}", template, SOURCE_COMMIT)


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    """One of the two files that the inventory pins has been published again, and a scan is due each minute."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with LoopbackHub() as hub, scripted_farm() as farm:
        (cli := Cli(tmp_path_factory.mktemp("ui"))).env |= farm.site.as_environment()
        with_database(cli.cache / "prefect")
        for name in ("Kept", "Moved"):
            publish(hub, name, TINY.read_bytes())
        pins = inventory_path(cli.store, "lab")
        save_survey(survey_organisation("lab", previous_inventory(pins)), pins, allow_removed=False)
        publish(hub, "Moved", REPUBLISHED)
        with cli.start("ui", "--port", port, "--scan-cron", "* * * * *", "--org", "lab", "--benchmark-new") as process:
            url = process.stdout.readline().split()[-1]
            yield Ui(url, PrefectApi(f"{url}/api"), cli, process, farm)


def test_an_operator_starts_a_benchmark_and_sees_its_artifacts(ui, tab):
    (page := tab.page).goto(ui.url)
    page.get_by_role("link", name="Deployments").first.click()
    page.get_by_role("link", name="benchmark", exact=True).first.click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    expect(page.get_by_text("A path, an inventory name, or hf://")).to_be_visible(timeout=60_000)
    page.get_by_role("textbox", name="Model", exact=True).fill(str(TINY))
    for number in page.get_by_role("spinbutton").all():
        if number.input_value() == "5":  # Among them, the replicates.
            number.fill("1")

    def submitted():  # 503 says that Prefect's database is busy.
        with page.expect_response(re.compile("create_flow_run")) as created:
            page.get_by_role("button", name="Submit").click()
        return created.value.status != 503 and created.value.json()

    run_id = wait_for(submitted, every_s=1)["id"]
    ui.reached(run_id, "COMPLETED")

    page.goto(f"{ui.url}/v2/runs/flow-run/{run_id}")
    page.get_by_text("tiny on host", exact=True).first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="results").first.click()
    page.get_by_role("cell", name="80.0% [58.4%, 91.9%]").wait_for()
    assert ui.artifacts(run_id)["progress"] == 100
    assert [url for url in tab.requests if not url.startswith((ui.url, "data:", "blob:"))] == []


def test_a_paid_run_waits_with_its_cost_and_goes_on_once_approved(ui, tab):
    run_id = ui.start_paid(rows=2)
    (page := tab.page).goto(f"{ui.url}/v2/runs/flow-run/{run_id}")
    page.get_by_role("main").locator("button[aria-haspopup=menu]").first.click()
    page.get_by_role("menuitem", name="Resume").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(r"At worst this uses \d+ device minutes, \$\d"), timeout=60_000)
    dialog.get_by_role("checkbox").or_(dialog.get_by_role("switch")).click()
    dialog.get_by_role("button", name="Resume").click()
    ui.reached(run_id, "COMPLETED")
    assert ui.farm.calls.count("ScheduleRun") == 1
    assert "device minutes" in ui.artifacts(run_id)["budget"]


def test_cancelling_stops_the_paid_run_and_each_retry_asks_again(ui):
    def retry():
        ui.api.post(f"/flow_runs/{run_id}/set_state", state={"type": "SCHEDULED", "name": "AwaitingRetry"}, force=True)
        ui.reached(run_id, "PAUSED")

    ui.farm.hold()
    ui.answer(run_id := ui.start_paid(rows=4), approve=True)
    wait_for(lambda: ui.farm.holding)
    ui.api.post(f"/flow_runs/{run_id}/set_state", state={"type": "CANCELLING"})
    ui.reached(run_id, "CANCELLED")
    wait_for(lambda: ui.farm.runs[-1].result == "STOPPED")
    ui.farm.release()

    retry()
    budgets = ui.api.post("/artifacts/filter", flow_runs={"id": {"any_": [run_id]}}, sort="CREATED_DESC")
    assert "6 device minutes" in next(each["data"] for each in budgets if each["key"] == "budget")
    ui.answer(run_id, approve=False)
    assert "was refused" in ui.reached(run_id, "FAILED")["message"]
    assert ui.farm.calls.count("ScheduleRun") == 1
    assert {run.state for run in ledger_of(LocalStore(ui.cli.store))} == {"pulled"}

    retry()
    ui.answer(run_id, approve=True)
    ui.reached(run_id, "COMPLETED")
    assert ui.farm.calls.count("ScheduleRun") == 2


def test_reconcile_shows_the_ledger(ui):
    ui.reached(run_id := ui.start("reconcile"), "COMPLETED")
    assert "ledger" in ui.artifacts(run_id)


def test_the_scheduled_scan_benchmarks_only_the_republished_file(ui):
    def differences():
        found = ui.api.post("/artifacts/filter", artifacts={"key": {"any_": ["inventory-difference"]}})
        return [each for each in found if "eplaced" in each["data"] and "Moved" in each["data"]]

    (difference,) = wait_for(differences, 240, every_s=0.5)
    (scan,) = ui.api.post("/flow_runs/filter", flow_runs={"id": {"any_": [difference["flow_run_id"]]}})
    parent = httpx2.get(f"{ui.api.url}/task_runs/{scan['parent_task_run_id']}", timeout=60).json()["flow_run_id"]
    ui.reached(parent, "COMPLETED")
    assert httpx2.get(f"{ui.api.url}/flow_runs/{parent}", timeout=60).json()["auto_scheduled"]
    specs = [RawJob(folder).job.spec for folder in ui.cli.store.glob("raw/*")]
    from_hub = sorted((each.model.name, each.workloads[0].name) for each in specs if "lab/" in each.model.origin)
    assert [(name.startswith("Moved"), workload) for name, workload in from_hub] == [(True, "smoke"), (True, "speed")]


def test_run_reports_to_it_and_ctrl_c_stops_everything_even_a_run_that_awaits_approval(ui):
    assert {each["name"] for each in ui.api.post("/deployments/filter")} == NAMES
    said = ui.cli("run", "--model", TINY, "--workload", "smoke", "--rows", "1").stderr
    assert "private Prefect server" not in said
    unanswered = ui.start_paid(rows=5)
    family = psutil.Process(ui.process.pid).children(recursive=True)
    ui.process.send_signal(signal.SIGINT)
    assert ui.process.communicate(timeout=120)[1] == ""
    assert ui.process.returncode == 0
    assert len(family) >= 2
    assert psutil.wait_procs(family, timeout=60)[1] == []

    with ui.cli.start("ui", "--port", ui.url.rpartition(":")[2], "--scan-cron", "off") as restarted:
        restarted.stdout.readline()
        assert "awaited approval" in ui.reached(unanswered, "CRASHED")["message"]


def test_prefect_yaml_deploys_them_all_on_a_server_of_ones_own(prefect_api, tmp_path):
    assert yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"] == deployments("{{ $EXECUBENCH_STORE }}")
    prefect_api.post("/work_pools/", name="execubench", type="process", base_job_template={})
    (tmp_path / "prefect.yaml").write_bytes((ROOT / "prefect.yaml").read_bytes())
    env = os.environ | NO_ANALYTICS | {"PREFECT_API_URL": prefect_api.url, "PREFECT_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
    subprocess.run(command, cwd=tmp_path, env=env | {"EXECUBENCH_STORE": "s3://lab/x"}, check=True, timeout=300)
    deployed = prefect_api.post("/deployments/filter")
    assert {each["name"]: each["parameters"]["store"] for each in deployed} == dict.fromkeys(NAMES, "s3://lab/x")
    assert "What to measure" in json.dumps([each["parameter_openapi_schema"] for each in deployed])
