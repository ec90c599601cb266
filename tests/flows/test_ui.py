"""`execubench ui`, with its worker, against a loopback Hub and a loopback Device Farm."""

import html
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import httpx2
import psutil
import pytest
import yaml
from playwright.sync_api import expect

from execubench.common.locks import in_use
from execubench.flows.serving.deployments import deployments
from execubench.flows.serving.settings import NO_ANALYTICS
from execubench.models.inventory.pins import inventory_path
from execubench.models.inventory.scan import previous_inventory, save_survey, survey_organisation
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from tests.support import FIXTURES, ROOT, TINY, Cli, PrefectApi, copy_of_tiny, free_port, wait_for, with_database
from tests.support.loopback_hub import SOURCE_COMMIT, LoopbackHub, export_files
from tests.support.other_models import with_other_weights
from tests.support.scripted_farm import PLAN, ledger_of, scripted_farm

pytestmark = pytest.mark.slow

NAMES = {"measure", "compare-builds", "benchmark", "compare", "probe", "pull", "report", "reconcile", "nightly-scan"}
NET = FIXTURES / "cases/compare/net.pte"
REPUBLISHED = TINY.read_bytes()[:-1] + bytes([TINY.read_bytes()[-1] ^ 1])


@dataclass
class Ui:
    url: str
    api: PrefectApi
    cli: Cli
    process: subprocess.Popen
    farm: object

    def deployment(self, name):
        (found,) = self.api.post("/deployments/filter", deployments={"name": {"any_": [name]}})
        return found["id"]

    def start(self, name, **parameters):
        return self.api.post(f"/deployments/{self.deployment(name)}/create_flow_run", parameters=parameters)["id"]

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

    def log(self, run_id, until):
        def lines():
            found = [
                each["message"] for each in self.api.post("/logs/filter", logs={"flow_run_id": {"any_": [run_id]}})
            ]
            return found if any(until in line for line in found) else None

        return wait_for(lines, every_s=0.5)

    def open_form(self, page, name):
        page.goto(f"{self.url}/v2/deployments/deployment/{self.deployment(name)}")
        page.get_by_role("button", name="Run", exact=True).click()
        page.get_by_text("Custom run").click()
        field(page, "store").wait_for()

    def open_run(self, page, run_id):
        page.goto(f"{self.url}/v2/runs/flow-run/{run_id}")

    def require_no_traceback(self, run_id):
        logs = self.api.post("/logs/filter", logs={"flow_run_id": {"any_": [run_id]}})
        assert [each for each in logs if re.search("Traceback|unexpected exception", each["message"])] == []

    def submit(self, page):
        with page.expect_response(re.compile("create_flow_run")) as created:
            page.get_by_role("button", name="Submit").click()
        assert created.value.status == 201
        run_id = created.value.json()["id"]
        page.goto("about:blank")  # An open page of Prefect's keeps a core busy.
        return run_id

    def start_paid(self, rows):
        self.farm.calls.clear()
        (self.cli.folder / "paid.yaml").write_text(json.dumps(PLAN | {"workloads": [{"name": "smoke", "rows": rows}]}))
        run_id = self.start("benchmark", plan="paid.yaml")
        self.reached(run_id, "PAUSED")
        assert "ScheduleRun" not in self.farm.calls
        return run_id

    def retry(self, run_id):
        state = {"type": "SCHEDULED", "name": "AwaitingRetry"}
        self.api.post(f"/flow_runs/{run_id}/set_state", state=state, force=True)
        self.reached(run_id, "PAUSED")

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
    port = free_port()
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


def field(page, name):
    return page.get_by_role("textbox", name=re.compile(f"^{name}", re.IGNORECASE))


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
    assert {point["label"][:7] for each in ui.cli.json("history")["series"] for point in each["points"]} == {"nightly"}
    pause = f"{ui.api.url}/deployments/{ui.deployment('nightly-scan')}/pause_deployment"
    httpx2.post(pause, timeout=60).raise_for_status()  # Each further scan would cost seconds.


def test_an_operator_measures_a_model_and_is_led_to_its_report(ui, tab):
    ui.open_form(page := tab.page, "measure")
    assert page.evaluate("document.body.scrollHeight") < 2500
    field(page, "Models").fill(str(TINY))
    field(page, "Run Name").fill("My first run")
    ui.reached(run_id := ui.submit(page), "COMPLETED")
    log = ui.log(run_id, until="Report: ")
    assert any(re.match(r"\[./6] smoke of tiny on host", line) for line in log)
    assert [line for line in log if "hook" in line.lower()] == []

    ui.open_run(page, run_id)
    page.get_by_text("My first run", exact=True).first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="results").filter(has_not_text="plot").first.click()
    page.get_by_role("cell", name="80.0% [58.4%, 91.9%]").first.wait_for()
    assert [url for url in tab.requests if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))] == []
    page.goto(report := page.get_by_role("link", name="Open the report").get_attribute("href"))
    page.locator("#Ranking [data-metric=accuracy]").click()
    raw = page.get_by_role("link", name="requests.jsonl").evaluate("link => link.href")
    assert httpx2.get(raw).headers["content-type"].startswith("text/plain")
    artifacts = ui.artifacts(run_id)
    assert artifacts["progress"] == 100
    assert "tiny on host" in httpx2.get(artifacts["plot"]).text

    store = report.partition("/results/")[0]
    (ui.cli.store / "ledger").mkdir(exist_ok=True)
    (ui.cli.store / "ledger/note").write_text("private")
    assert {httpx2.get(f"{store}/{path}").status_code for path in ("ledger/note", "raw/%2e%2e/ledger/note")} == {404}
    assert httpx2.get(report, headers={"Host": "example.org:80"}).status_code == 403


def test_an_operator_types_a_plan_and_reads_its_typo_in_a_line(ui, tab):
    ui.open_form(page := tab.page, "benchmark")
    assert page.evaluate("document.body.scrollHeight") < 2500
    (plan,) = (box for box in page.get_by_role("textbox").all() if "workloads:" in box.input_value())
    plan.fill(f"models: {TINY}\nworklods: smoke")
    ui.reached(run_id := ui.submit(page), "FAILED")
    said = "plan:2: worklods: there is no such key. Did you mean 'workloads'?"
    ui.open_run(page, run_id)
    expect(page.get_by_text(said).first).to_be_visible(timeout=60_000)
    ui.require_no_traceback(run_id)


def test_a_run_that_measured_nothing_fails_with_advice_that_its_form_allows(ui, tab):
    (alone := ui.cli.folder / "alone/tiny.pte").parent.mkdir()
    alone.write_bytes(TINY.read_bytes())
    paid = {"models": str(TINY), "work": "smoke", "device": "farm:pixel-10", "max_device_minutes": 2}
    advice = {
        ui.start("measure", models=str(NET), work="smoke"): 'Choose tensor in the field "work".',
        ui.start("measure", models=str(alone), work="smoke"): 'Pass one with the field "tokenizer".',
        ui.start("measure", **paid): 'in the field "max_device_minutes", or make the plan smaller.',
        ui.start("measure", models=str(TINY), rows=-3): 'The field "rows" is -3. Give 0 or more.',
    }
    for run_id, expected in advice.items():
        said = ui.reached(run_id, "FAILED")["message"]
        assert expected in said
        assert not re.search(r"--[a-z]", said)
        assert "plot" not in ui.artifacts(run_id)
        ui.require_no_traceback(run_id)
    run_id, expected = next(iter(advice.items()))
    ui.open_run(tab.page, run_id)
    expect(tab.page.get_by_text(expected).first).to_be_visible(timeout=60_000)


def test_the_short_form_times_tensor_models_given_on_separate_lines(ui):
    (other := ui.cli.folder / "other.pte").write_bytes(NET.with_name("clf_good.pte").read_bytes())
    ui.reached(run_id := ui.start("measure", models=f"{NET}\n{other}", work="tensor"), "COMPLETED")
    assert all(name in ui.artifacts(run_id)["results"] for name in (NET.stem, "other", "latency, ms"))


def test_an_operator_compares_two_builds(ui, tab):
    ui.open_form(page := tab.page, "compare")
    assert page.evaluate("document.body.scrollHeight") < 2500
    page.get_by_role("tab", name="ComparePlan").click()
    for title in ("A, the baseline", "B, the candidate"):
        expect(page.get_by_text(title).first).to_be_visible(timeout=60_000)
    ui.open_form(page, "compare-builds")
    field(page, "Baseline").fill(str(TINY))
    field(page, "Candidate").fill(str(copy_of_tiny(ui.cli.folder / "new", "worse", with_other_weights)))
    page.get_by_role("spinbutton").first.fill("90")
    run_id = ui.submit(page)
    state = ui.reached(run_id, "FAILED")
    assert (state["name"], "accuracy" in state["message"], "\n" in state["message"]) == ("Did not pass", True, False)
    ui.require_no_traceback(run_id)
    ui.open_run(page, run_id)
    expect(page.get_by_text("Did not pass").first).to_be_visible(timeout=60_000)
    page.goto(ui.artifacts(run_id)["report"].partition("](")[2].rstrip(")"))
    expect(page.locator(".banner")).to_contain_text("Regressed: tiny on host: accuracy")
    assert "B's time over A's" in html.unescape(httpx2.get(ui.artifacts(run_id)["plot"]).text)


def test_a_paid_run_waits_with_its_cost_and_goes_on_once_approved(ui, tab):
    ui.farm.calls.clear()
    ui.open_form(page := tab.page, "measure")
    field(page, "Models").fill(str(TINY))
    field(page, "Device").fill("farm:pixel-10")
    page.get_by_text("speed and smoke").click()
    page.get_by_role("option", name="smoke", exact=True).click()
    page.get_by_role("spinbutton", name=re.compile("^max_device")).fill("30")
    ui.reached(run_id := ui.submit(page), "PAUSED")
    assert "ScheduleRun" not in ui.farm.calls
    budget = ui.artifacts(run_id)["budget"]
    assert "farm:pixel-10@" in budget
    assert "reserved" not in budget
    assert re.search(r"\*\*(\d+) device minutes", budget)[1] == re.search(r"\| (\d+) \|$", budget)[1]
    assert "0 of 0" not in json.dumps(ui.api.post("/artifacts/filter", flow_runs={"id": {"any_": [run_id]}}))
    assert "stopped" not in ui.artifacts(run_id)

    ui.open_run(page, run_id)
    page.get_by_role("main").locator("button[aria-haspopup=menu]").first.click()
    page.get_by_role("menuitem", name="Resume").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(r"At worst this uses \d+ device minutes, \$\d"), timeout=60_000)
    dialog.get_by_role("checkbox").or_(dialog.get_by_role("switch")).click()
    dialog.get_by_role("button", name="Resume").click()
    expect(dialog).to_be_hidden(timeout=60_000)
    page.goto("about:blank")
    ui.reached(run_id, "COMPLETED")
    assert ui.farm.calls.count("ScheduleRun") == 1
    (run,) = ledger_of(LocalStore(ui.cli.store))
    shown = ui.artifacts(run_id)["paid-runs"]
    assert all(text in shown for text in (run.name, run.arn, "Kept 1 of 1", "device minutes used"))


def test_a_dry_run_shows_its_grid_an_error_names_the_field_and_submitting_never_fails(ui):
    (ui.cli.folder / "dry.yaml").write_text(json.dumps(PLAN | {"max_device_minutes": None}))
    dry = ui.start("benchmark", plan="dry.yaml", dry_run=True)
    refused = ui.start("benchmark", plan="dry.yaml")
    later = {"state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}}
    submit = partial(httpx2.post, json=later, timeout=120)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(submit, [f"{ui.api.url}/deployments/{ui.deployment('reconcile')}/create_flow_run"] * 24)
        assert {each.status_code for each in answers} == {201}
    ui.reached(dry, "COMPLETED")
    assert re.search(r"at worst: [1-9].*\$.*\| smoke \| 1 \| planned", ui.artifacts(dry)["grid"], re.DOTALL)
    assert 'in the plan\'s key "max_device_minutes"' in ui.reached(refused, "FAILED")["message"]
    assert "progress" not in ui.artifacts(refused)


def test_cancelling_stops_the_paid_run_and_each_retry_asks_again(ui):
    ui.farm.hold()
    ui.answer(run_id := ui.start_paid(rows=4), approve=True)
    wait_for(lambda: ui.farm.holding)
    ui.api.post(f"/flow_runs/{run_id}/set_state", state={"type": "CANCELLING"})
    ui.reached(run_id, "CANCELLED")
    wait_for(lambda: ui.farm.runs[-1].result == "STOPPED")
    ui.farm.release()
    assert [line for line in ui.log(run_id, until="Stopped after 0 of 1 jobs") if "Crash" in line] == []
    assert "choose Retry" in ui.artifacts(run_id)["stopped"]
    cards = json.dumps(ui.api.post("/artifacts/filter", flow_runs={"id": {"any_": [run_id]}}))
    assert set(re.findall(r"\d+ of \d+ jobs", cards)) == {"0 of 1 jobs"}
    ui.require_no_traceback(run_id)
    wait_for(lambda: "was stopped" in ui.artifacts(run_id)["paid-runs"], 30, every_s=0.5)

    ui.retry(run_id)
    budgets = ui.api.post("/artifacts/filter", flow_runs={"id": {"any_": [run_id]}}, sort="CREATED_DESC")
    assert "6 device minutes" in next(each["data"] for each in budgets if each["key"] == "budget")
    earlier = [each["key"] for each in budgets if each["description"].startswith("Attempt 1, before a retry: ")]
    assert {"budget", "stopped", "paid-runs"} <= set(earlier)
    assert earlier.count("budget") == [each["key"] for each in budgets].count("budget") - 1
    ui.answer(run_id, approve=False)
    assert "was refused" in ui.reached(run_id, "FAILED")["message"]
    assert ui.farm.calls.count("ScheduleRun") == 1
    assert {run.state for run in ledger_of(LocalStore(ui.cli.store))} == {"pulled"}

    ui.retry(run_id)
    ui.answer(run_id, approve=True)
    ui.reached(run_id, "COMPLETED")
    assert ui.farm.calls.count("ScheduleRun") == 2


def test_reconcile_shows_the_ledger(ui):
    ui.reached(run_id := ui.start("reconcile"), "COMPLETED")
    assert "ledger" in ui.artifacts(run_id)


def test_no_other_page_or_host_name_reaches_the_api(ui, tab):
    count = f"{ui.api.url}/deployments/count"
    port = ui.url.rpartition(":")[2]
    foreign = [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{int(port) + 1}"},
        {"Host": "other.example"},
        {"Host": f"localhost.other.example:{port}", "Origin": f"http://localhost.other.example:{port}"},
    ]
    for headers in foreign:
        preflight = httpx2.options(count, headers=headers | {"Access-Control-Request-Method": "POST"})
        for answer in (httpx2.post(count, headers=headers), preflight):
            assert (answer.status_code, answer.headers.get("access-control-allow-origin")) == (403, None)
    for headers in ({}, {"Origin": ui.url}, {"Host": "localhost:9999", "Origin": "http://localhost:9999"}):
        assert httpx2.post(count, headers=headers).json() == len(NAMES)

    # In a browser, from the report server's port, which is another origin.
    page = tab.page
    page.goto(f"{next(ui.cli.cache.glob('prefect/report*address')).read_text()}/none")
    assert page.evaluate("url => fetch(url, {method: 'POST'}).then(() => 'read', () => 'refused')", count) == "refused"
    listen = "url => new Promise(done => Object.assign(new WebSocket(url), {onopen: done, onerror: done}))"
    events = f"ws://127.0.0.1:{port}/api/events/out"
    assert page.evaluate(f"url => ({listen})(url).then(event => event.type)", events) == "error"
    with page.expect_response(f"{ui.api.url}/health") as framed:
        page.set_content(f'<iframe src="{ui.api.url}/health"></iframe><a href="{ui.api.url}/hello">link</a>')
    with page.expect_response(f"{ui.api.url}/hello") as followed:
        page.get_by_role("link").click()
    assert (framed.value.status, followed.value.status) == (403, 200)


def test_a_worker_in_a_temporary_folder_refuses_a_store_that_it_would_delete(ui):
    route = f"/deployments/{ui.deployment('measure')}/create_flow_run"
    parameters = {"models": str(TINY), "store": "execubench-store"}
    run_id = ui.api.post(route, parameters=parameters, job_variables={"working_dir": None})["id"]
    assert "the worker could delete it" in ui.reached(run_id, "FAILED")["message"]
    assert ui.api.post("/task_runs/filter", flow_runs={"id": {"any_": [run_id]}}) == []


def test_run_reports_to_it_and_ctrl_c_strands_no_run(ui):
    assert {each["name"] for each in ui.api.post("/deployments/filter")} == NAMES
    said = ui.cli("run", "--model", TINY, "--workload", "smoke", "--rows", "1").stderr
    assert "private Prefect server" not in said
    assert f"Reporting to `execubench ui` at {ui.url.removeprefix('http://')}" in said
    unanswered = ui.start_paid(rows=5)
    ui.farm.hold()
    ui.answer(going := ui.start_paid(rows=7), approve=True)
    wait_for(lambda: ui.farm.holding)
    (flow_id,) = (each["id"] for each in ui.api.post("/flows/filter", flows={"name": {"any_": ["benchmark"]}}))
    alive, gone, cancelling = (
        ui.api.post("/flow_runs/", flow_id=flow_id, state={"type": "RUNNING"})["id"] for _ in range(3)
    )
    ui.api.post(f"/flow_runs/{cancelling}/set_state", state={"type": "CANCELLING"}, force=True)
    family = psutil.Process(ui.process.pid).children(recursive=True)
    link = ui.api.post("/artifacts/filter", artifacts={"key": {"any_": ["report"]}})[0]["data"]
    ui.process.send_signal(signal.SIGINT)
    assert ui.process.communicate(timeout=120)[1] == ""
    assert ui.process.returncode == 0
    assert len(family) >= 2
    assert psutil.wait_procs(family, timeout=60)[1] == []

    ui.url = f"http://127.0.0.1:{(port := free_port())}"
    ui.api = PrefectApi(f"{ui.url}/api")
    again = ("ui", "--port", port, "--scan-cron", "off")
    with in_use(f"flow-run-{alive}"), ui.cli.start(*again) as restarted:
        restarted.stdout.readline()
        assert httpx2.get(link.partition("](")[2].rstrip(")")).status_code == 200
        assert "awaited approval" in ui.reached(unanswered, "CRASHED")["message"]
        ui.reached(gone, "CRASHED")
        ui.reached(cancelling, "CANCELLED")
        ui.reached(alive, "RUNNING")
        require_crashed_and_settled(ui, going)

        ui.farm.hold()
        ui.retry(going)
        ui.answer(going, approve=True)
        wait_for(lambda: ui.farm.holding)
        # As in a power cut, no process has time to stop anything.
        family = [psutil.Process(restarted.pid), *psutil.Process(restarted.pid).children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)
    assert ui.farm.runs[-1].result != "STOPPED"
    with ui.cli.start(*again) as restarted:
        restarted.stdout.readline()
        require_crashed_and_settled(ui, going)


def require_crashed_and_settled(ui, run_id):
    assert "Retry measures only the rest" in ui.reached(run_id, "CRASHED")["message"]
    tasks = ui.api.post("/task_runs/filter", flow_runs={"id": {"any_": [run_id]}})
    assert "RUNNING" not in {each["state_type"] for each in tasks}
    wait_for(lambda: {run.state for run in ledger_of(LocalStore(ui.cli.store))} == {"pulled"}, 120, every_s=0.5)
    assert ui.farm.runs[-1].result == "STOPPED"

    def newest_table():
        found = ui.api.post("/artifacts/filter", flow_runs={"id": {"any_": [run_id]}}, sort="CREATED_DESC")
        return next(each["data"] for each in found if each["key"] == "paid-runs")

    wait_for(lambda: "was stopped" in newest_table(), 30, every_s=0.5)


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
