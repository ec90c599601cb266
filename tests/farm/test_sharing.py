"""Phones that compute alike share their quality scores."""

import json

import pytest

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.plans.sharing import AUDIT_ROWS
from execubench.schemas.plan import Plan
from execubench.store.raw import RawJob
from execubench.store.records import MANIFEST, seal
from execubench.verification.trace import trace
from tests.support.alterations import results_problems
from tests.support.scripted_farm import PLAN, ledger_of, write_plan

ROWS = 6
SLOW, FAST, OTHER = "galaxy-a56", "pixel-10", "galaxy-s25-ultra"


@pytest.fixture
def run(farm, store, prefect_here, runners, monkeypatch):
    from execubench.flows.benchmark import benchmark

    for name, value in farm.site.as_environment().items():
        monkeypatch.setenv(name, value)

    def run(*phones, dry_run=False, **changes):
        settings = {"apk": None, "share_quality": True, "devices": [f"farm:{phone}" for phone in phones]}
        return benchmark(Plan.model_validate(PLAN | settings | changes), store.address, dry_run=dry_run)

    return run


def smoke_cells(summary):
    """By phone."""
    cells = (cell for cell in summary.cells if cell.workload == "smoke")
    return {cell.device.removeprefix("rehearsal-").rpartition("-")[0]: cell for cell in cells}


def states_of(outcome):
    return {phone: cell.state for phone, cell in smoke_cells(outcome.summary).items()}


def test_a_class_runs_its_rows_once_on_its_cheapest_phone(run, farm, store):
    farm.host.log_probability = lambda name: -2.0 if OTHER in name else -1.0
    planned = run(SLOW, FAST, OTHER, dry_run=True)
    assert [job["workload"] for job in planned.jobs] == ["fingerprint"] * 3 + ["smoke"] + ["audit of smoke"] * 2
    outcome = run(SLOW, FAST, OTHER)

    assert states_of(outcome) == {FAST: "measured", SLOW: "derived", OTHER: "measured"}
    assert farm.host.rows.total() == 3 + 2 * ROWS + AUDIT_ROWS
    cells = smoke_cells(outcome.summary)
    shared = cells[SLOW]
    assert shared.shared_from.device == cells[FAST].device
    assert shared.shared_from.audited_rows == AUDIT_ROWS
    assert shared.metrics["accuracy"].value == cells[FAST].metrics["accuracy"].value
    assert shared.metrics["accuracy"].provenance == "derived"
    assert shared.metrics.keys() == {"accuracy", "truncated", "errors", "eligible"}
    assert results_problems(outcome.results) == []
    assert trace(outcome.results, shared.id, "accuracy")["shared_from"]["cell"] == cells[FAST].id
    assert [cell.state for cell in rebuild(merged_grid(store, []), store, None).cells].count("derived") == 1

    farm.calls.clear()
    assert states_of(run(SLOW, FAST, OTHER)) == states_of(outcome)
    assert farm.calls == []

    # Another fingerprint, with every hash made to fit.
    (job,) = (job for job in outcome.grid.jobs if job.workload == "fingerprint" and SLOW in job.device)
    requests = store.raw(job.job_id) / "requests.jsonl"
    requests.write_text(requests.read_text().replace('"log_probability":-1.0', '"log_probability":-1.5'))
    before = RawJob(requests.parent).manifest_sha256
    (requests.parent / MANIFEST).unlink()
    seal(requests.parent)
    summary = outcome.results / "summary.json"
    summary.write_text(summary.read_text().replace(before, RawJob(requests.parent).manifest_sha256))
    (outcome.results / MANIFEST).unlink()
    seal(outcome.results)
    assert any("summary.json: cells" in each for each in results_problems(outcome.results))


def test_one_differing_reply_splits_the_class_and_the_rest_waits_for_the_ceiling(run, farm, store):
    differing = []

    def reply(name, ask):
        if OTHER in name and not isinstance(ask.prompt, str):
            differing.append(json.dumps(ask.prompt))
        return "Lyon" if OTHER in name and json.dumps(ask.prompt) in differing[:1] else "Paris"

    farm.host.reply = reply
    # A run is metered next to nothing here, so this one makes the audit use up the ceiling.
    farm.on("GetRun", lambda act: metered(act(), 3), times=10**6)
    cut_short = run(FAST, OTHER, max_device_minutes=16)
    assert states_of(cut_short) == {FAST: "measured", OTHER: "not_run"}
    assert "ceiling" in smoke_cells(cut_short.summary)[OTHER].reason
    assert sum(each.minutes for each in ledger_of(store)) == 12

    outcome = run(FAST, OTHER, max_device_minutes=18)
    assert states_of(outcome) == {FAST: "measured", OTHER: "measured"}
    assert set(farm.host.rows.values()) == {1}
    assert results_problems(outcome.results) == []


def metered(answer, minutes):
    return {"run": answer["run"] | {"deviceMinutes": {"metered": minutes}}}


def test_a_smaller_suite_takes_the_scores_of_a_larger_and_a_lone_device_needs_no_fingerprint(run):
    tracks = [
        {"name": "few", "devices": f"farm:{OTHER}", "workloads": [{"name": "smoke", "rows": 4}]},
        {"name": "all"},
    ]
    planned = run(FAST, tracks=tracks, dry_run=True).jobs
    assert [(job["workload"], FAST in job["device"]) for job in planned[2:]] == [
        ("smoke", True),
        ("audit of smoke", False),
    ]
    assert [job["workload"] for job in run(FAST, dry_run=True).jobs] == ["smoke"]
    assert [job["workload"] for job in run(FAST, OTHER, share_quality=False, dry_run=True).jobs] == ["smoke"] * 2


def test_the_gate_alone_and_the_pilot_check_price_every_round_as_a_dry_run_does(plain_cli, farm, runners):
    def plan(ceiling):
        phones = [f"farm:{phone}" for phone in (SLOW, FAST, OTHER)]
        return write_plan(plain_cli, farm, apk=None, share_quality=True, devices=phones, max_device_minutes=ceiling)

    def gate(ceiling, code):
        done = plain_cli("task", "budget-gate", plan(ceiling), code=code)
        return json.loads(done.stdout), done.stderr

    dry = plain_cli.json("run", plan(None), "--dry-run")
    every_round = dry["device_minutes"]
    priced, _ = gate(every_round - 1, code=3)
    assert (priced["device_minutes"], priced["runs"]) == (every_round, 6)
    assert priced["device_minutes_if_no_class_holds"] == dry["device_minutes_if_no_class_holds"]
    gate(every_round, code=0)

    def ceiling_blockers(ceiling):
        return [
            each for each in plain_cli.json("pilot", "check", plan(ceiling), code=None)["blockers"] if "ceiling" in each
        ]

    assert f"--max-device-minutes {every_round:g}," in ceiling_blockers(every_round - 1)[0]
    assert ceiling_blockers(every_round) == []
    assert farm.calls == []
