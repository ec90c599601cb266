"""Planning and booking from a model's pin, with no download of the model to this machine."""

import re
import zipfile

import pytest
from huggingface_hub import constants

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.runs.campaign import Campaign
from execubench.devicefarm.target import farm_targets
from execubench.harness.assignments import RunInstructions
from execubench.models.inventory.pins import inventory_path
from execubench.models.inventory.scan import save_survey, survey_organisation
from execubench.pipeline.pilot import blockers
from execubench.plans.assembly import PlanningSteps, assemble, find_model
from execubench.plans.load import checked_plan
from execubench.schemas.inventory import Inventory
from execubench.schemas.plan import Plan
from tests.support import TINY
from tests.support.loopback_hub import SOURCE_COMMIT, LoopbackHub, export_files
from tests.support.scripted_farm import PLAN, carry_out

SPEED = {"name": "speed", "prompt_tokens": [32], "steps": [4], "rows": 1}


@pytest.fixture
def hub(tmp_path, store, monkeypatch, tiny):
    for module in ("hub.files", "models.resolve"):
        monkeypatch.setattr(f"execubench.{module}.cache_dir", lambda *parts: tmp_path)
    tokenizer = TINY.with_name("tokenizer.json").read_bytes()
    with LoopbackHub() as hub:
        hub.publish(
            "lab/Tiny", export_files("Tiny", [tiny.identity.window], program=TINY.read_bytes(), tokenizer=tokenizer)
        )
        source = {name: TINY.with_name(name).read_bytes() for name in ("chat_template.jinja", "tokenizer_config.json")}
        hub.publish("maker/Tiny", source, SOURCE_COMMIT)
        save_survey(survey_organisation("lab", Inventory(files=[])), inventory_path(store.root, "lab"), True)
        (hub.name,) = (
            pin.name for pin in Inventory.model_validate_json(inventory_path(store.root, "lab").read_text()).files
        )
        yield hub


def plan_of(hub, *workloads):
    return checked_plan(Plan.model_validate(PLAN | {"models": [hub.name], "workloads": workloads}))


def assembled(plan, store, site=None, **steps):
    steps = PlanningSteps(lambda name, track: farm_targets(name, track, site or Site()), **steps)
    return assemble(plan, store, False, None, steps)


def test_a_pin_gives_the_jobs_that_the_file_gives(hub, store, tmp_path):
    plan = plan_of(hub, SPEED, "smoke")
    from_pin = assembled(plan, store).paid_groups
    assert list(tmp_path.rglob("*.pte")) == []
    from_file = assembled(plan, store, model=lambda *given: find_model(*given[:3], needs_file=True)).paid_groups
    assert len(from_pin) == 2
    assert [each.spec for each in from_pin] == [each.spec for each in from_file]


def test_a_pinned_model_is_booked_by_its_address(hub, store, farm, prefect_here, tmp_path, monkeypatch):
    plan = plan_of(hub, "smoke")
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setattr("execubench.harness.remote.download_model", lambda file: None)
    jobs = assembled(plan, store, farm.site).paid_jobs
    assert carry_out(Campaign(farm.site, store, [], plan.farm, 100).of(jobs)) == []
    with zipfile.ZipFile(farm.runs[0].task.package) as package:
        order = RunInstructions.model_validate_json(package.read(re.search(r"orders/\S+", farm.runs[0].task.spec)[0]))
    (download,) = order.downloads
    assert download.url.startswith(f"{hub.url}/lab/Tiny/resolve/")
    assert download.path == order.assignments[0].setups[0].files.pte
    assert list(tmp_path.rglob("*.pte")) == []


def test_a_model_that_is_not_here_is_not_booked_with_no_hub(hub, store, farm, prefect_here, monkeypatch):
    plan = plan_of(hub, "smoke")
    assembled(plan, store)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    jobs = assembled(plan, store, farm.site).paid_jobs
    assert len(carry_out(Campaign(farm.site, store, [], plan.farm, 100).of(jobs))) == 1
    assert farm.runs == []


def test_a_gated_template_is_a_blocker_and_changes_no_key_of_speed(hub, store):
    plan = plan_of(hub, SPEED, "smoke")
    hub.refuse("maker/Tiny", 401)
    gated = assembled(plan, store)
    (gap,) = gated.finish()[0].gaps
    assert gap.state == "not_run"
    assert "hf auth login" in gap.reason
    assert gap.reason in blockers(plan, Site(), store, None)
    hub.refuse("maker/Tiny", None)
    assert assembled(plan, store).paid_groups[0].key == gated.paid_groups[0].key


def test_the_pilot_is_planned_with_no_hub_and_an_empty_cache(cli):
    cli.env["HF_HUB_OFFLINE"] = "1"
    outcome = cli.json("run", "p1", "--dry-run", code=1)
    # No AAR can be fetched here either, and only that runs Vulkan.
    assert {job["model"] for job in outcome["jobs"] if job["state"] != "planned"} == {"vulkan.pte"}
    assert outcome["not_run"] == []
    assert 0 < outcome["device_minutes"] < 1100
    assert any("tokenizer.json is not in the cache" in each for each in outcome["blockers"])
    assert any("chat template of Qwen/Qwen3-1.7B" in each for each in outcome["blockers"])
