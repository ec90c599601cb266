import ast
import re
from pathlib import Path

import pytest

from execubench.compare.gates import conclusion_of
from execubench.compare.load import plan_from_flags
from execubench.compare.pages import write_comparison_pages
from execubench.errors import ExecubenchError
from execubench.flows.benchmark import benchmark
from execubench.flows.nightly import nightly_scan
from execubench.flows.serving.deployments import deployments
from execubench.flows.short_forms import compare_builds, measure
from execubench.models.vocabularies import read_vocabulary
from execubench.options import Option, spell_as
from execubench.plans.load import load_plan
from execubench.schemas.comparison import Arm, ComparePlan
from execubench.schemas.plan import ModelEntry, Plan, PlanLimits, WorkloadEntry
from execubench.store.opening import open_store
from execubench.tasks.forms import form_fields
from tests.support import ROOT
from tests.unit.compare.test_gates import arm, row, sweep


@pytest.fixture
def from_a_form():
    yield lambda **parameters: spell_as(form_fields(parameters))
    spell_as({})


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"tokenizer": ""}, 'the field "tokenizer"'),
        ({"plan": "quick"}, 'the plan\'s key "tokenizer"'),
        ({"plan": {}}, 'the field "Tokenizer"'),
        ({"store": ""}, 'the key "tokenizer" of a plan (in `benchmark` or `compare`)'),
    ],
)
def test_advice_names_what_its_reader_can_set(parameters, named, from_a_form, tmp_path):
    (file := tmp_path / "--tokenizer.json").write_text("{}")
    with pytest.raises(ExecubenchError, match=r"^--tokenizer.json .* with --tokenizer\.$"):
        read_vocabulary(file)
    from_a_form(**parameters)
    with pytest.raises(ExecubenchError, match=f"^--tokenizer.json .* with {re.escape(named)}.$"):
        read_vocabulary(file)


def test_an_option_keeps_its_value_in_a_form(from_a_form):
    assert Option.MAX_DEVICE_MINUTES.set_to(12) == "--max-device-minutes 12"
    from_a_form(max_device_minutes=2)
    assert Option.MAX_DEVICE_MINUTES.set_to(12) == '12 in the field "max_device_minutes"'


def test_a_stored_page_is_the_same_from_a_form_and_from_a_terminal(from_a_form, tmp_path):
    results = sweep(row(b=arm() | {"memory_mib": None}))
    from_a_form(plan="a: b")
    write_comparison_pages(results, tmp_path, None)
    assert "--skip-gate memory" in (tmp_path / "compare.md").read_text()
    assert 'memory in the plan\'s key "skip_gates"' in str(conclusion_of(results).error)


def test_each_option_is_a_real_flag_and_a_real_field():
    cli = "".join(file.read_text() for file in (ROOT / "execubench/cli").glob("*.py"))
    plans = (Plan, ComparePlan, Arm, ModelEntry, WorkloadEntry, PlanLimits)
    keys = {name for plan in plans for name in plan.model_fields}
    parameters = {
        name for flow in (measure, compare_builds, benchmark, nightly_scan) for name in flow.parameters.properties
    }
    for option in Option:
        assert re.search(f'{option.flag}["/]', cli), option
        assert set(option.fields) <= keys | parameters, option


def test_code_that_a_form_reaches_names_no_option_by_its_flag():
    at_a_terminal = (
        "cli|api|inspection|publish|doctor|options|models/export|engines/server/service|report/profiles|"
        "compare/(load|unpaired)"
    )
    flag = re.compile(f"(?<![\\w-])({'|'.join(option.flag for option in Option)})(?![\\w-])")
    found = []
    for file in (
        file for package in ("execubench", "devicefarm", "flows", "tasks") for file in (ROOT / package).rglob("*.py")
    ):
        if not re.match(f"execubench/({at_a_terminal})", str(file.relative_to(ROOT))):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
            found += [(file.name, text) for text in texts if " " in text and flag.search(text)]
    assert found == []


def test_a_plan_can_be_typed_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forms = {each["name"]: each["parameters"].get("plan") for each in deployments("store")}
    assert load_plan(forms["benchmark"]) == load_plan("quick") == load_plan(" quick\n")
    assert load_plan(forms["benchmark"].replace("\n", "\r")) == load_plan("quick")
    with pytest.raises(ExecubenchError, match="neither a plan file"):
        load_plan("models: default " * 100)
    (tmp_path / "{a}.yaml").write_text(forms["benchmark"])
    assert load_plan(name="{a}.yaml") == load_plan("quick")
    assert plan_from_flags(forms["compare"]).b.threads == 2
    assert load_plan("{models: a.pte, workloads: speed}").models[0].model == str(tmp_path / "a.pte")
    with pytest.raises(ExecubenchError, match=r"^plan:2: worklods: there is no such key. Did you mean 'workloads'"):
        load_plan("models: default\nworklods: speed")


@pytest.mark.parametrize("address", ["", " ", "execubench-store", "./store", "../store", "None"])
def test_a_store_that_a_worker_would_delete_is_refused(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", "1")
    monkeypatch.setenv("EXECUBENCH_UI_FOLDER", str(tmp_path.parent))
    with pytest.raises(ExecubenchError, match="is relative" if address.strip() else "is empty"):
        open_store(address)
    assert open_store(tmp_path / "store").root == tmp_path / "store"
    assert open_store("~/store").root == Path.home() / "store"
    monkeypatch.setenv("EXECUBENCH_UI_FOLDER", str(tmp_path))
    assert open_store("store").root == tmp_path / "store"


def test_an_empty_store_is_not_taken_for_the_current_folder(plain_cli):
    assert "The store is empty" in plain_cli("history", "--store", "", code=1).stderr


def test_the_services_variables_have_a_place_for_the_hubs_token():
    assert "HF_TOKEN=" in (ROOT / "deployments/execubench.env").read_text().splitlines()
