"""Estimates, shards and the gate. None of them may need AWS."""

import json
import multiprocessing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget import cost
from execubench.devicefarm.budget.cost import History
from execubench.devicefarm.budget.estimate import estimate
from execubench.devicefarm.budget.reservation import positions, ranges, require_within
from execubench.devicefarm.runs.steps import farm_session
from execubench.errors import ExecubenchError, GateError
from execubench.plans.load import checked_plan, load_plan
from execubench.schemas.farm import Shard
from execubench.schemas.plan import Plan
from execubench.store.opening import LocalStore
from tests.stand_in.phone import APKS
from tests.support import TINY, Cli, states
from tests.support.scripted_farm import PLAN, campaign_for, carry_out, ledger_of, write_plan

pytestmark = pytest.mark.usefixtures("prefect_here")


def test_the_v1_grid_comes_to_its_published_estimate(tmp_path):
    found = Cli(tmp_path).json("budget")
    assert found["device_minutes"] == 116_566
    assert found["jobs"] == 1006
    assert round(found["metered_usd"], -2) == 19_800
    by_track = [(each["work_minutes"], each["jobs"]) for each in found["tracks"]]
    assert by_track == [(67_200, 576), (15_600, 160), (4560, 176), (450, 30), (1280, 64)]


def test_the_lean_grid_has_the_same_work_for_a_quarter_of_the_minutes(store):
    lean = load_plan("v1-lean")
    full = load_plan("v1")
    assert lean.model_copy(update={"share_quality": False, "farm": full.farm}) == full
    found = estimate(checked_plan(lean), store)
    assert found["device_minutes"] == 28_072
    assert found["if_no_class_holds"]["device_minutes"] == 117_276


def test_pilot_check_lists_every_blocker_and_passes_a_sound_plan(tmp_path, farm):
    cli = Cli(tmp_path)
    found = cli.json("pilot", "check", "data/pilot/p1.yaml", "--apk", APKS / "newer.apk", code=3)
    for word in (
        "project",
        "apk_sha256",
        "contract",
        "not verified",
        "Qwen3-1.7B@8k",
        "tokenizer.json is not in the cache",
    ):
        assert any(word in each for each in found["blockers"]), word
    assert found["device_minutes"] < found["ceiling"] == 1100
    sha256 = next(each for each in found["blockers"] if "apk_sha256" in each).split()[-1]
    cli("pilot", "check", write_plan(cli, farm, apk=str(APKS / "newer.apk"), apk_sha256=sha256))
    assert farm.calls == []


@pytest.mark.parametrize(("ceiling", "code"), [(None, 3), (0, 3), (5.9, 3), ("nan", 1), ("inf", 1), (-1, 1)])
def test_no_call_is_made_without_a_ceiling_that_holds(cli, farm, ceiling, code):
    flags = [] if ceiling is None else [f"--max-device-minutes={ceiling}"]
    said = cli("run", write_plan(cli, farm, max_device_minutes=None), *flags, code=code).stderr
    assert "--max-device-minutes" in said
    assert farm.calls == []


def test_a_dry_run_shows_the_worst_case_with_no_project(cli, farm):
    plan = write_plan(cli, farm, devices="farm:tier-a", max_device_minutes=None)
    del cli.env["EXECUBENCH_PROJECT_ARN"]
    outcome = cli.json("run", plan, "--dry-run")
    assert states(outcome) == ["planned"] * 4
    assert outcome["device_minutes"] == 24
    assert farm.calls == []


def test_what_earlier_attempts_used_counts_towards_the_ceiling(farm, store):
    carry_out(campaign_for(farm.site, store, max_device_minutes=6))
    with pytest.raises(GateError, match="used or reserved before"):
        carry_out(campaign_for(farm.site, store, fresh=True, max_device_minutes=6))


def race(site, root, phone, ready, outcomes):
    """Both processes pass the gate's preview before either reserves."""
    campaign = campaign_for(site, LocalStore(root), devices=[phone], max_device_minutes=6, farm={"campaign": "shared"})
    require_within(campaign.preview(), campaign.ceiling)
    with farm_session(site, campaign.store) as session:
        ready.wait(60)
        try:
            outcomes.put(len(campaign.reserve(session, approved_minutes=6).runs))
        except GateError:
            outcomes.put(0)
        ready.wait(60)


def test_of_two_processes_racing_for_the_last_minutes_one_gets_them(farm, store):
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(2)
    outcomes = context.Queue()
    racers = [
        context.Process(target=race, args=[farm.site, store.root, phone, ready, outcomes])
        for phone in ("farm:pixel-10", "farm:s25-ultra")
    ]
    for each in racers:
        each.start()
    assert sorted(outcomes.get(timeout=120) for _ in racers) == [0, 1]
    for each in racers:
        each.join(60)


def test_nothing_is_reserved_beyond_what_was_approved(farm, store):
    campaign = campaign_for(farm.site, store, replicates=2)
    with farm_session(farm.site, store) as session:
        with pytest.raises(GateError, match="grown since it was approved"):
            campaign.reserve(session, approved_minutes=6)
        assert ledger_of(store) == []


def test_long_work_is_cut_between_rows_into_jobs_that_fit(store):
    work = [{"name": "speed", "rows": 200}, "smoke"]
    campaign = campaign_for(Site(), store, workloads=work, devices=["farm:galaxy-a56"])
    runs = campaign.preview().new
    speed = campaign.works[0]
    assert len(runs) > 1
    work_s = sum(sum(piece.values()) for work in campaign.works for piece in work.pieces)
    assert len(runs) == cost.runs_needed(work_s), "the gate packs as the estimate counts"
    assert [run.timeout_minutes for run in runs[:-1]] == [150] * (len(runs) - 1)
    shards = [positions(shard) for run in runs for shard in run.claims if shard.work == speed.unit.key]
    assert sorted(at for shard in shards for at in shard) == list(range(200 * 6))
    assert all(any(piece.keys() <= shard for shard in shards) for piece in speed.pieces)
    seconds = {at: each for piece in speed.pieces for at, each in piece.items()}
    assert max(sum(seconds[at] for at in shard) for shard in shards) <= 120 * 60


def test_a_cell_with_a_shard_missing_is_partial(cli, farm, store, monkeypatch):
    monkeypatch.setattr(cost, "MAX_DECODE", 0.11)
    carry_out(campaign_for(farm.site, store, workloads=["smoke"], max_device_minutes=1000))
    first, *others = store.job_ids()
    assert others

    def cell():
        (found,) = json.loads(
            (cli.folder / cli.json("report", "--store", store.root)["results"] / "summary.json").read_text()
        )["cells"]
        return found["state"], found["rows_planned"]

    assert cell() == ("measured", 20)
    store.raw(first).rename(cli.folder / "away")
    assert cell() == ("partial", 20)


def test_r8_the_way_of_a_large_model_is_in_the_timeout(store):
    campaign = campaign_for(Site(), store)
    (work,) = campaign.works
    campaign = replace(
        campaign, works=[replace(work, models=[work.models[0].model_copy(update={"bytes": 10 * 2**30})])]
    )
    assert campaign.preview().new[0].timeout_minutes > 10 * 1024 / 25 / 60 + 10 * 1024 / 12 / 60


def test_measured_rates_replace_assumed_ones_but_a_rehearsals_never_do(farm, store):
    plan = checked_plan(Plan.model_validate(PLAN))
    carry_out(campaign_for(farm.site, store))
    assumed = estimate(plan, store)
    assert assumed["rates"] == "assumed"
    assert assumed["work_minutes"] == 2

    folder = store.raw(store.job_ids()[0])
    job = (folder / "job.json").read_text().replace("rehearsal-pixel", "farm-pixel").replace('"stand-in"', '"phone"')
    (folder / "job.json").write_text(job)
    requests = [
        json.loads(line) | {"prefill_tps": 7, "decode_tps": 3, "decode_steps": 9}
        for line in (folder / "requests.jsonl").read_text().splitlines()
    ]
    (folder / "requests.jsonl").write_text("".join(json.dumps(each) + "\n" for each in requests))
    measured = estimate(plan, store)
    assert measured["rates"] == "measured"
    assert measured["work_minutes"] < 1
    (work,) = campaign_for(Site(), store).works
    found = History(store).rates(work.models[0], work.phone)
    assert (found.prefill_tps, found.decode_tps) == pytest.approx((7, 3))


def test_a_row_that_no_job_could_hold_is_refused(store, monkeypatch):
    monkeypatch.setattr(cost, "MAX_DECODE", 0.001)
    campaign = campaign_for(Site(), store, protocol={"request_timeout_s": 86_400})
    with pytest.raises(ExecubenchError, match="which no job has"):
        campaign.preview()


def test_tracks_inherit_from_their_plan_and_flags_replace_both(cli):
    tracks = [{"name": "a"}, {"name": "b", "workloads": ["speed"], "protocol": {"sample_period_ms": None}}]
    (cli.folder / "t.yaml").write_text(json.dumps({"models": str(TINY), "workloads": "smoke", "tracks": tracks}))

    def workloads(*flags):
        return [job["workload"] for job in cli.json("run", "t.yaml", "--dry-run", *flags)["jobs"]]

    assert workloads() == ["smoke", "speed"]
    assert workloads("--track", "B") == ["speed"]
    assert workloads("--workload", "smoke") == ["smoke", "smoke"]


def test_a_tracks_default_value_survives_the_flows_parameters(store):
    from execubench.flows.benchmark import benchmark

    tracks = [{"name": "treated"}, {"name": "control", "protocol": {"cooldown": "each"}}]
    outcome = benchmark(Plan.model_validate(PLAN | {"tracks": tracks}), store.address, dry_run=True)
    assert len(outcome.jobs) == 2


@given(st.sets(st.integers(0, 60)))
def test_ranges_hold_exactly_their_positions(chosen):
    assert positions(Shard(folder="raw/a", work="0" * 64, replicate=1, rows=ranges(sorted(chosen)))) == chosen
