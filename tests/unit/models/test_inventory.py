"""`models list`, `models pins` and `models scan`, as a user runs them."""

import codecs
import json
from types import SimpleNamespace

import pytest

from execubench.errors import ExecubenchError
from execubench.hub import client as hub_client
from execubench.models.inventory.pins import (
    DEFAULT_MODEL,
    entries_in,
    inventory_path,
    read_inventory,
    shipped_inventory,
)
from execubench.models.inventory.repository import check_pins
from execubench.models.inventory.scan import survey_organisation
from execubench.schemas.inventory import Inventory
from execubench.store.records import write_record
from tests.support import TINY, Cli
from tests.support.loopback_hub import SOURCE_COMMIT, LoopbackHub, export_files

REPO = "lab/Tiny"
PTE = "xnnpack/Tiny-8da4w-2k.pte"
TOKEN = "hf_standin0123456789"


@pytest.fixture
def hub():
    with LoopbackHub() as hub:
        yield hub


@pytest.fixture
def plain_cli(hub, tmp_path):
    return Cli(tmp_path)


def pinned(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_record(path, survey_organisation("lab", Inventory(files=[])).inventory())
    return path


def test_the_shipped_pins_claim_no_scan():
    inventory = shipped_inventory()
    assert len({pin.name for pin in inventory.files}) == 79
    assert inventory.scanned_utc is None
    assert inventory.repos == {}
    assert not any(pin.verified for pin in inventory.files)


def test_the_store_hides_shipped_names_but_not_the_default(hub, plain_cli):
    assert plain_cli("models", "list").stdout.count("not yet") == 79
    files = export_files("SmolLM2-135M-Instruct", [8192])
    renamed = {path.replace("8da4w", "8da4w-gptq"): data for path, data in files.items()}
    for path in (path for path in renamed if path.endswith(".json")):
        renamed[path] = renamed[path].replace(b"8da4w-8k", b"8da4w-gptq-8k")
    hub.publish("lab/Smol", renamed | export_files("Npu", folder="mtk/mt6991"))
    path = pinned(inventory_path(plain_cli.store, "Lab"))
    listed = {model["name"]: model for model in plain_cli.json("models", "list")["models"]}
    assert len(listed) == 81
    assert listed[DEFAULT_MODEL]["repo"] == "lab/Smol"
    assert listed["default"]["inventory"] == "shipped"
    (row,) = plain_cli("models", "list", "NPU", "--backend", "MTK", "--inventory", path).stdout.strip().splitlines()[2:]
    assert "mtk (3 files)" in row


def test_an_inventory_is_read_as_editors_save_it_or_refused_by_name(tmp_path):
    path = tmp_path / "mine.json"
    text = shipped_inventory().model_dump_json(indent=2)
    path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert read_inventory(path) == shipped_inventory()
    path.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ExecubenchError, match=r"mine\.json.*Upgrade execubench"):
        read_inventory(path)


@pytest.mark.parametrize("name", ["", "../up", "lab/Tiny", "hf://lab", ".hidden"])
def test_an_organisations_name_stays_inside_the_store(tmp_path, name):
    with pytest.raises(ExecubenchError, match="not an organisation's name"):
        inventory_path(tmp_path, name)


@pytest.mark.parametrize(
    ("change", "state", "reason"),
    [
        ({PTE: export_files()[PTE].upper()}, "mismatch", f"{PTE} has sha256"),
        ({PTE: b"short"}, "mismatch", "has 5 bytes"),
        ({"tokenizer.json": b"[]"}, "mismatch", "tokenizer.json has sha256"),
        ({PTE: None}, "missing", f"has no {PTE}"),
    ],
)
def test_a_pin_whose_bytes_changed_is_found_out(hub, tmp_path, change, state, reason):
    commit = hub.publish(REPO, export_files())
    entries = entries_in(pinned(tmp_path / "lab.json"))
    hub.publish(REPO, {path: data for path, data in (export_files() | change).items() if data}, commit)
    (check,) = check_pins(entries)
    assert check.state == state
    assert reason in check.reason


def test_a_pin_is_unknown_if_its_files_are_gated_or_the_hub_is_busy(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_client, "time", SimpleNamespace(sleep=lambda _: None))
    hub.publish(REPO, export_files())
    hub.publish("lab/Zed", export_files("Zed"))
    entries = entries_in(pinned(tmp_path / "lab.json"))
    hub.before_request = lambda _, asked: asked.endswith(PTE) and hub.fail_next(1, 403)
    assert [check.state for check in check_pins(entries)] == ["unknown", "ok"]
    hub.fail_next(4)
    assert [check.state for check in check_pins(entries)] == ["unknown", "unknown"]


def test_pins_exits_by_what_it_found(hub, plain_cli):
    hub.publish(REPO, export_files(windows=(2048, 4096)))
    pinned(inventory_path(plain_cli.store, "lab"))
    hub.publish(REPO, export_files(program=b"a later export"))
    assert [pin["state"] for pin in plain_cli.json("models", "pins", "tiny")["pins"]] == ["ok", "ok"]
    assert not [asked for method, asked in hub.requests if method == "GET" and asked.endswith(".pte")]
    hub.refuse(REPO)
    assert "2 of 2 pins could not be checked" in plain_cli("models", "pins", "tiny", code=4).stderr
    assert f"{DEFAULT_MODEL}, " in plain_cli("models", "pins", code=2).stderr


def test_a_scan_is_a_flow_whose_names_can_be_run(hub, cli, prefect_api):
    tiny = {"program": TINY.read_bytes(), "tokenizer": TINY.with_name("tokenizer.json").read_bytes()}
    hub.publish(REPO, export_files(windows=[512], **tiny))
    hub.publish("lab/Zed", export_files("Zed"))
    hub.publish(
        "maker/Tiny", {"chat_template.jinja": TINY.with_name("chat_template.jinja").read_bytes()}, SOURCE_COMMIT
    )
    cli.env |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN}

    first = cli("models", "scan", "--org", "lab", "--json", "--debug")
    assert [each["name"] for each in json.loads(first.stdout)["added"]] == ["Tiny-8da4w-512", "Zed-8da4w-2k"]
    tasks = {run["name"] for run in prefect_api.last_task_runs(until="show_difference")}
    assert tasks == {"list lab", f"scan {REPO}", "scan lab/Zed", "save_inventory", "show_difference"}
    assert set(hub.authorizations) == {f"Bearer {TOKEN}"}
    assert TOKEN not in first.stdout + first.stderr + json.dumps(
        prefect_api.post("/logs/filter", sort="TIMESTAMP_DESC")
    )
    kept = [path for folder in (cli.store, cli.cache) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in kept if TOKEN.encode() in path.read_bytes()]

    origin = cli.json("host", "run", "tiny-8da4w-512", "--threads", 1)["model"]["origin"]
    assert origin.startswith(f"hf://{REPO}@")
    assert cli.json("run", "--model", "tiny-8da4w-512", "--workload", "smoke", "--dry-run")["jobs"]

    path = inventory_path(cli.store, "lab").rename(cli.folder / "mine.json")
    before = path.read_bytes()
    hub.delete("lab/Zed")
    assert "1 removed" in cli("models", "scan", "--org", "lab", "--out", path, code=3).stdout
    (artifact,) = prefect_api.post("/artifacts/latest/filter", artifacts={"key": {"any_": ["inventory-difference"]}})
    assert "| removed | Zed-8da4w-2k |" in artifact["data"]
    hub.publish("lab/Zed", export_files("Zed") | {"xnnpack/Zed-8da4w-2k.pte": b"other"})
    assert "Zed-8da4w-2k.pte has" in cli.json("models", "scan", "--org", "lab", "--out", path, code=2)["problems"][0]
    assert path.read_bytes() == before
