"""What changes while a campaign goes on: the Hub, uploads, addresses, the queue and the store."""

import logging
import time
from datetime import UTC, datetime, timedelta

import pytest

from execubench.devicefarm.budget.estimate import estimate
from execubench.devicefarm.budget.ledger import LedgerFile, live_workers
from execubench.devicefarm.package import model_addresses
from execubench.devicefarm.rehearsal.service import ServiceError
from execubench.devicefarm.runs import dispatch
from execubench.devicefarm.runs.steps import age_s, farm_session
from execubench.errors import EvidenceError, GateError
from execubench.models.inventory.pins import inventory_path
from execubench.models.inventory.scan import previous_inventory, save_survey, survey_organisation
from execubench.pipeline.benchmark import planned_run
from execubench.schemas.plan import Plan
from execubench.store.opening import LocalStore
from execubench.store.workers import this_worker
from tests.support import TINY
from tests.support.loopback_hub import SOURCE_COMMIT, LoopbackHub, export_files
from tests.support.scripted_farm import PLAN, campaign_for, carry_out, fail, ledger_of

pytestmark = pytest.mark.integration

TWO_PHONES = ["farm:pixel-10", "farm:s25-ultra"]
ONE_BY_ONE = {"devices": TWO_PHONES, "farm": {"concurrency": 1}}
REPO = "lab/Tiny-ExecuTorch"
DAY_S = 24 * 3600


@pytest.fixture
def hub(tmp_path, store, monkeypatch, tiny, farm):
    """A Hub with one scanned export. `export(recipe, padding)` replaces it, and scans again."""
    for module in ("hub.files", "models.resolve"):
        monkeypatch.setattr(f"execubench.{module}.cache_dir", lambda *parts: tmp_path)
    monkeypatch.setattr("execubench.harness.remote.download_model", lambda file: None)
    monkeypatch.chdir(tmp_path)
    for name, value in farm.site.as_environment().items():
        monkeypatch.setenv(name, value)

    def export(recipe="Tiny", padding=b""):
        files = {"program": TINY.read_bytes() + padding, "tokenizer": TINY.with_name("tokenizer.json").read_bytes()}
        hub.publish(REPO, export_files(recipe, [tiny.identity.window], **files))
        source = {name: TINY.with_name(name).read_bytes() for name in ("chat_template.jinja", "tokenizer_config.json")}
        hub.publish(f"maker/{recipe}", source, SOURCE_COMMIT)
        path = inventory_path(store.root, "lab")
        assert save_survey(survey_organisation("lab", previous_inventory(path)), path).written
        return previous_inventory(path).files[0]

    with LoopbackHub() as hub:
        hub.export = export
        hub.first = export()
        yield hub


def book(store, model, **changes):
    """Plan as a run does, carry the paid work out, and return the model's sha256 with the problems."""
    with planned_run(Plan.model_validate(PLAN | ONE_BY_ONE | {"models": [model]} | changes), store) as planned:
        (sha256,) = {work.models[0].sha256 for work in planned.campaign.works}
        return sha256, carry_out(planned.campaign)


def refuse_the_second_run(farm):
    farm.on("ScheduleRun", fail(ServiceError("ArgumentException", "Not now.")))
    farm.on("ScheduleRun", lambda act: act())


@pytest.mark.parametrize(
    ("spelling", "recipe", "campaign"),
    [
        ("Tiny@2k", "Tiny", "v1"),
        ("Tiny@2k", "Tiny-gptq", None),
        ("Tiny-8da4w-2k", "Tiny-gptq", None),
        (f"hf://{REPO}@main/xnnpack/Tiny-8da4w-2k.pte", "Tiny", None),
    ],
)
@pytest.mark.slow
def test_a_campaign_that_is_resumed_after_a_scan_books_nothing_twice(
    hub, farm, store, prefect_here, caplog, spelling, recipe, campaign
):
    settings = {"farm": {"concurrency": 1, "campaign": campaign}}
    refuse_the_second_run(farm)
    assert len(book(store, spelling, **settings)[1]) == 1
    newer = hub.export(recipe, padding=bytes(16))

    with caplog.at_level(logging.WARNING):
        assert book(store, spelling, max_device_minutes=50, **settings) == (hub.first.sha256, [])
    assert len(farm.runs) == 2
    assert set(farm.host.rows.values()) == {1}
    assert newer.address in caplog.text


def test_another_campaign_or_other_work_gets_the_newer_export(hub, farm, store, prefect_here):
    pixel = {"devices": TWO_PHONES[:1]}
    assert book(store, "Tiny@2k", **pixel)[0] == hub.first.sha256
    newer = hub.export(padding=bytes(16))
    for changes, sha256 in [
        (pixel | {"farm": {"campaign": "next"}}, newer.sha256),
        ({"devices": TWO_PHONES[1:]}, newer.sha256),
        ({"devices": TWO_PHONES, "label": "more"}, hub.first.sha256),
    ]:
        with planned_run(Plan.model_validate(PLAN | {"models": ["Tiny@2k"]} | changes), store) as planned:
            assert {work.models[0].sha256 for work in planned.campaign.works} == {sha256}


def test_of_two_first_reservations_with_other_bytes_only_one_is_made(hub, farm, store):
    plan = Plan.model_validate(PLAN | {"models": ["Tiny@2k"]})
    with planned_run(plan, store) as first, farm_session(farm.site, store) as session:
        hub.export(padding=bytes(16))
        with planned_run(plan, store) as second:
            first.campaign.reserve(session, 100)
            with pytest.raises(GateError, match="another export"):
                second.campaign.reserve(session, 100)
        assert len(ledger_of(store)) == 1


def test_each_runs_address_is_proved_and_a_closed_repository_is_not_paid_for(hub, farm, store, prefect_here):
    farm.on("ScheduleRun", lambda act: (hub.refuse(REPO, 401), act())[1])
    (problem,) = book(store, "Tiny@2k")[1]
    assert REPO in problem
    assert len(farm.runs) == 1


@pytest.mark.parametrize("days", [29, 31])
def test_uploads_that_would_expire_are_renewed(farm, store, prefect_here, days):
    def let_time_pass(act):
        answer = act()
        for upload in farm.uploads.values():
            upload["created"] -= days * DAY_S
        return answer

    farm.on("ScheduleRun", let_time_pass)
    assert carry_out(campaign_for(farm.site, store, **ONE_BY_ONE)) == []
    first, second = (run.request for run in farm.runs)
    assert first["appArn"] != second["appArn"]
    assert first["test"]["testPackageArn"] != second["test"]["testPackageArn"]


def test_a_request_that_waited_for_its_place_is_checked_again(farm, store, prefect_here, monkeypatch):
    monkeypatch.setattr(dispatch, "FRESH_S", 0)
    campaign = campaign_for(farm.site, store)
    with farm_session(farm.site, store) as session:
        (run,) = campaign.reserve(session, 100).runs
        waiting = run.upload()
        farm.uploads.clear()
        run.schedule(waiting)
        assert farm.runs[0].request["appArn"] != waiting.request["appArn"]


def test_an_address_is_signed_anew_before_it_would_expire_in_the_queue(farm, store, s3_bucket, monkeypatch):
    monkeypatch.setattr(model_addresses, "PRESIGNED_FOR", timedelta(hours=3))
    campaign = campaign_for(farm.site, store, farm={"model_bucket": f"s3://{s3_bucket}"})
    with farm_session(farm.site, store) as session:
        (run,) = campaign.reserve(session, 100).runs
        first = run.upload()
        assert run.upload().start_by == first.start_by
        monkeypatch.setattr(model_addresses, "SPARE", timedelta(hours=1))
        assert run.upload().start_by > first.start_by


def test_a_run_whose_address_expires_in_the_queue_is_stopped_at_no_cost(farm, store):
    farm.lane.add = lambda run: farm.lane.runs.update({run.arn: run})  # It never gets its turn.
    with farm_session(farm.site, store) as session:
        (run,) = campaign_for(farm.site, store).reserve(session, 100).runs
        run.schedule(dispatch.Dispatch(run.upload().request, datetime.now(UTC) + timedelta(minutes=5)))
        run.wait()
    assert "address expired" in ledger_of(store)[0].stopped_because
    assert ledger_of(store)[0].minutes == 0


def test_unmetered_runs_keep_to_the_accounts_slots(farm, store, prefect_here):
    going = []
    farm.on("ScheduleRun", lambda act: (going.append(sum(r.status != "COMPLETED" for r in farm.runs)), act())[1], 99)
    assert carry_out(campaign_for(farm.site, store, replicates=3, farm={"billing": "unmetered"})) == []
    assert going == [0, 0, 0]


def test_time_behind_our_own_runs_does_not_count_as_queueing(farm, store, prefect_here, monkeypatch):
    monkeypatch.setattr("execubench.devicefarm.runs.farm_run.age_s", lambda run: 60 * age_s(run))
    farm.host.on_request = lambda task: time.sleep(0.3 * (task is farm.runs[0].task))
    assert carry_out(campaign_for(farm.site, store, devices=TWO_PHONES, farm={"max_queue_minutes": 1})) == []
    assert "StopRun" not in farm.calls


def test_unmetered_work_is_quoted_no_price_by_the_minute(farm, store):
    unmetered = {"farm": {"billing": "unmetered"}, "max_device_minutes": 1}
    with pytest.raises(GateError, match="unmetered") as refused:
        campaign_for(farm.site, store, **unmetered).gate()
    assert "$" not in str(refused.value)
    found = estimate(Plan.model_validate(PLAN | unmetered), store)
    assert found["metered_usd"] is None
    assert "a minute" not in found["assumptions"]


@pytest.mark.parametrize("reply_lost", [False, True])
def test_runs_are_stopped_even_if_the_ledger_cannot_be_read(farm, store, prefect_here, reply_lost):
    def break_the_ledger(act):
        answer = act()
        (store.root / LedgerFile(store, True).name).write_text("{")
        if reply_lost:
            raise ConnectionError
        return answer

    farm.hold()
    farm.on("ScheduleRun", break_the_ledger)
    with pytest.raises(EvidenceError, match="ledger"):
        carry_out(campaign_for(farm.site, store))
    assert farm.runs[0].task.stop.is_set()


def test_a_heartbeat_leaves_the_ledger_as_it_is_and_keeps_a_far_worker_alive(farm, store):
    with farm_session(farm.site, store) as session:
        ledger_file = session.steps.ledger_file
        silent = this_worker().model_copy(update={"machine": "far", "seen": datetime.now(UTC) - timedelta(hours=1)})
        ledger_file.update(lambda ledger: ledger.workers.update(far=silent))
        assert "far" not in live_workers(ledger_file.read())
        before = store.read_document(ledger_file.name)
        session.beat()
        LedgerFile(LocalStore(store.root), True).beat("far")
        assert store.read_document(ledger_file.name) == before
        assert "far" in live_workers(ledger_file.read())
