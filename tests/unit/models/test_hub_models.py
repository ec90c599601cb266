"""Models that are named by a Hub address or by the inventory, fetched from a loopback Hub."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from execubench.errors import ExecubenchError, UnavailableError
from execubench.hub.files import HubFile, NotInRepoError, fetch
from execubench.models import locate as locating
from execubench.models.inventory.pins import DEFAULT_MODEL, inventory_path, pin_named, read_inventory
from execubench.models.inventory.scan import save_survey, survey_organisation
from execubench.models.locate import locate
from execubench.models.resolve import resolve_model
from execubench.plans.assembly import tracks_of
from execubench.plans.load import load_plan
from execubench.plans.rows import choose_rows
from execubench.schemas.inventory import Inventory
from execubench.schemas.plan import ModelEntry, WorkloadEntry
from execubench.store.records import write_record
from tests.support import TINY
from tests.support.loopback_hub import SOURCE_COMMIT, LoopbackHub, export_files

NAME = "Tiny-8da4w-512"
REPO = "lab/Tiny"
PTE = "xnnpack/Tiny-8da4w-512.pte"
TEMPLATE = TINY.with_name("chat_template.jinja").read_text()
FILES = export_files(windows=[512], program=TINY.read_bytes(), tokenizer=TINY.with_name("tokenizer.json").read_bytes())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "cache"))
    with LoopbackHub() as hub:
        hub.commit = hub.publish(REPO, FILES)
        hub.publish("maker/Tiny", {"chat_template.jinja": TEMPLATE.encode()}, SOURCE_COMMIT)
        hub.publish("maker/Tiny", {"chat_template.jinja": b"a later template"})
        yield hub


@pytest.fixture
def store(hub, tmp_path):
    return scanned(tmp_path / "store")


@pytest.fixture(params=["name", "address"])
def spelling(request, hub):
    return NAME.upper() if request.param == "name" else f"hf://{REPO}@{hub.commit}/{PTE}"


@pytest.fixture
def resolve(runtime, store):
    return lambda spelling: resolve_model(ModelEntry(model=spelling), runtime.backends, store)


@pytest.fixture
def said(caplog):
    logger = logging.getLogger("execubench")
    logger.addHandler(caplog.handler)  # The command line switches propagation off.
    with caplog.at_level(logging.INFO, "execubench"):
        yield caplog
    logger.removeHandler(caplog.handler)


def scanned(store):
    assert save_survey(survey_organisation("lab", Inventory(files=[])), inventory_path(store, "lab"), True).written
    return store


def repin(store, **changes):
    path = inventory_path(store, "lab")
    write_record(path, Inventory(files=[read_inventory(path).files[0].model_copy(update=changes)]))


def test_the_template_comes_from_the_source_model_at_its_pinned_revision(hub, resolve, spelling, tiny):
    model = resolve(spelling)
    assert model.files.chat_template.source == TEMPLATE
    assert model.identity.sha256 == tiny.identity.sha256
    assert model.identity.origin == f"hf://{REPO}@{hub.commit}/{PTE}"


def test_a_template_in_the_sources_tokenizer_config_is_found(hub, resolve):
    hub.publish("maker/Tiny", {"tokenizer_config.json": json.dumps({"chat_template": "own"}).encode()}, SOURCE_COMMIT)
    assert resolve(NAME).files.chat_template.source == "own"


def test_a_sources_jinja_file_comes_before_its_tokenizer_config(hub, resolve):
    config = json.dumps({"chat_template": "older"}).encode()
    hub.publish("maker/Tiny", {"tokenizer_config.json": config, "chat_template.jinja": b"newer"}, SOURCE_COMMIT)
    assert resolve(NAME).files.chat_template.source == "newer"


def test_a_pin_without_a_source_finds_it_in_the_folders_index(resolve, store):
    repin(store, source_model=None, source_revision=None)
    assert resolve(NAME).files.chat_template.source == TEMPLATE


def test_a_local_copy_of_a_pinned_file_gets_its_template(resolve, tmp_path):
    (tmp_path / "copy.pte").write_bytes(FILES[PTE])
    (tmp_path / "tokenizer.json").write_bytes(FILES["tokenizer.json"])
    assert resolve(str(tmp_path / "copy.pte")).files.chat_template.source == TEMPLATE


def test_a_branch_is_recorded_as_its_commit_and_a_pin_ignores_later_pushes(hub, resolve):
    later = hub.publish(REPO, FILES | {"README.md": b"Changed."})
    assert resolve(f"hf://{REPO}/{PTE}").identity.origin == f"hf://{REPO}@{later}/{PTE}"
    assert resolve(NAME).identity.origin == f"hf://{REPO}@{hub.commit}/{PTE}"


def test_a_gated_source_is_no_model_without_a_template(hub, resolve, spelling):
    hub.refuse("maker/Tiny")
    with pytest.raises(UnavailableError, match="hf auth login"):
        choose_rows(WorkloadEntry(name="smoke"), resolve(spelling), 0, None)


@pytest.mark.parametrize(("status", "kind"), [(503, "TransientError"), (403, "UnavailableError")])
def test_a_failure_of_xets_storage_is_put_in_words(hub, status, kind):
    hub.xet_status = status
    code = f"""from execubench.hub.files import HubFile, fetch
try:
    fetch(HubFile({REPO!r}, {hub.commit!r}, {PTE!r}))
except Exception as error:
    print(type(error).__name__, error)"""
    quick = {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1", "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms"}
    variables = os.environ | quick | {"HF_HUB_DISABLE_XET": "0", "HF_XET_CACHE": os.environ["EXECUBENCH_CACHE"]}
    said = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True, timeout=120)
    assert any(path.startswith("/xet/SIGNED") for _, path in hub.requests)
    assert said.startswith(kind)
    assert "SIGNED" not in said


def test_the_shipped_plans_name_only_shipped_pins():
    names = {entry.model for name in ("v1", "p1") for _, track in tracks_of(load_plan(name)) for entry in track.models}
    assert [name for name in names if not (pin_named(name) or Path(name).is_file())] == []
    assert pin_named("LFM2.5-1.2B-Instruct@largest").window == 32768


def test_damaged_cached_copies_are_fetched_again(resolve, spelling, said, tmp_path):
    first = resolve(spelling)
    template = next(tmp_path.glob("cache/hub/models--maker--Tiny/snapshots/*/chat_template.jinja"))
    for path in (first.files.pte, first.files.tokenizer, template):
        path.resolve().chmod(0o644)
        path.write_bytes(path.read_bytes()[:-1] + b"#")
    assert resolve(spelling).identity == first.identity
    assert said.text.count("is damaged") >= 3


@pytest.mark.parametrize("key", ["sha256", "tokenizer_sha256"])
def test_a_wrong_pin_is_refused_and_not_fetched_twice(hub, resolve, store, key):
    repin(store, **{key: "0" * 64})
    for _ in range(2):
        hub.requests.clear()
        with pytest.raises(ExecubenchError, match="not the pinned 0000"):
            resolve(NAME)
    assert hub.requests == []


def test_a_warm_cache_needs_no_hub(hub, resolve, spelling, monkeypatch):
    online = resolve(spelling)
    hub.requests.clear()
    assert resolve(spelling).identity == online.identity
    assert hub.requests == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(spelling).identity == online.identity
    with pytest.raises(UnavailableError, match="found by its commit"):
        resolve(f"hf://{REPO}@main/{PTE}")


def test_a_missing_file_is_named(hub):
    with pytest.raises(NotInRepoError, match=r"no hf://lab/Tiny@main/none\.pte"):
        fetch(HubFile(REPO, "main", "none.pte"))


@pytest.mark.parametrize(
    ("folder", "name", "reason"),
    [("mtk/mt6991", "Npu-mtk-2k-mt6991", "one mtk export in 3 files"), ("vulkan", "Npu-vulkan-2k", "VulkanBackend")],
)
def test_an_export_that_cannot_run_is_refused_before_any_download(hub, store, folder, name, reason):
    hub.publish("lab/Npu", export_files("Npu", folder=folder))
    scanned(store)
    hub.requests.clear()
    with pytest.raises(ExecubenchError, match=reason):
        locate(name, store, ["XnnpackBackend"])
    assert hub.requests == []


def test_names_in_the_store_are_hinted_and_must_be_unambiguous(hub, store):
    with pytest.raises(ExecubenchError, match=f"Did you mean '{NAME}'"):
        locate("tiny-8da4w", store)
    hub.publish("lab/Fork", export_files(windows=[512]))
    with pytest.raises(ExecubenchError, match=r"different files.*hf://lab/Fork@.*hf://lab/Tiny@"):
        locate(NAME, scanned(store))


def test_the_default_stays_the_shipped_pin_and_says_when_it_falls_back(hub, store, said, monkeypatch):
    shipped = pin_named(DEFAULT_MODEL)
    exports = []
    commit = hub.publish(REPO, FILES | {shipped.file: FILES[PTE]})
    repin(store, file=shipped.file, revision=commit)
    assert locate(DEFAULT_MODEL, store).origin == f"hf://{REPO}@{commit}/{shipped.file}"

    monkeypatch.setattr(
        locating, "ensure_export", lambda source, recipe: exports.append((source, recipe.window)) or TINY
    )
    located = locate("default", store)
    source = f"hf://{shipped.source_model}@{shipped.source_revision}"
    assert hub.requests[-1][1].startswith(f"/{shipped.repo}/resolve/{shipped.revision}/")
    assert exports == [(source, 8192)]
    assert located.origin == f"local export of {source}"
    assert "Using a local export of HuggingFaceTB/SmolLM2-135M-Instruct instead. It is another file" in said.text
    with pytest.raises(UnavailableError):
        locate(DEFAULT_MODEL)


def test_with_no_network_a_fetch_fails_without_waiting(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _seconds: pytest.fail("it waited to try again"))
    with pytest.raises(UnavailableError, match="can't be reached"):
        fetch(HubFile("nobody/nothing", "0" * 40, "model.pte"))
