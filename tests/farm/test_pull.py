"""The pull fails closed. R1 to R13 are failures that Device Farm's users have reported."""

import json
import shutil
import zipfile

import pytest

from execubench.common.hashing import sha256_file
from execubench.devicefarm import pull
from execubench.devicefarm.rehearsal.service import INSIDE
from execubench.engines.requests import failed
from execubench.errors import ExecubenchError
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from execubench.store.records import seal
from tests.stand_in.phone import APKS
from tests.support import TINY, cell_of, states
from tests.support.scripted_engine import ScriptedEngine
from tests.support.scripted_farm import campaign_for, carry_out, ledger_of, pull_by_hand, reconcile, write_plan

pytestmark = pytest.mark.usefixtures("prefect_here")


def only(records, pattern):
    (found,) = records.glob(pattern)
    return found


def reseal(records):
    (folder := only(records, "raw/*")).joinpath("manifest.json").unlink()
    seal(folder)
    note = json.loads((records / "delivery.json").read_text())
    note["manifests"] = {f"raw/{folder.name}": sha256_file(folder / "manifest.json")}
    (records / "delivery.json").write_text(json.dumps(note))


def leak(records):
    (only(records, "raw/*") / "probe/getprop.txt").write_text("[ro.serialno]: [R5CX9PLANTED7]\n")
    reseal(records)


def drop_requests(records):
    only(records, "raw/*/requests.jsonl").write_text("")
    reseal(records)


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda records: (records / "delivery.json").unlink(), "PASSED, but the archive has no delivery note"),
        (lambda records: only(records, "raw/*/samples.jsonl").unlink(), "samples.jsonl: is missing"),
        (lambda records: only(records, "raw/*/requests.jsonl").write_text("{}") and None, "changed after sealing"),
        (lambda records: shutil.rmtree(only(records, "raw/*")), "lacks its manifest"),
        (drop_requests, "has no request"),
        (leak, "holds a serial number"),
    ],
)
def test_passed_proves_nothing(farm, store, spoil, why):
    farm.host.afterwards = spoil
    (problem,) = carry_out(campaign_for(farm.site, store))
    assert why in problem
    assert "PLANTED" not in problem
    assert store.job_ids() == []
    assert why in only(store.root, "pulls/*.json").read_text()

    # The work is held until someone gives the run up, so that a broken pull does not pay twice.
    farm.host.afterwards = lambda records: None
    assert len(carry_out(campaign_for(farm.site, store))) == 1
    assert len(farm.runs) == 1
    reconcile(farm.site, store, give_up=[ledger_of(store)[0].name])
    assert carry_out(campaign_for(farm.site, store)) == []
    assert len(farm.runs) == 2


def add_member(name, mode=0o100644, size=1):
    def change(path):
        with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as file:
            (member := zipfile.ZipInfo(name)).external_attr = mode << 16
            file.writestr(member, bytes(size), zipfile.ZIP_DEFLATED)

    return change


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "cut short"),
        (lambda path: path.write_bytes(b"<Error>AccessDenied</Error>"), "cut short"),
        (add_member(f"{INSIDE}/execubench/../../../../escaped"), "no plain file"),
        (add_member("/tmp/escaped"), "no plain file"),
        (add_member("..\\escaped"), "no plain file"),
        (add_member(f"{INSIDE}/execubench/link", 0o120777), "no plain file"),
        (add_member(f"{INSIDE}/execubench/delivery.json/inside"), "clash"),
        (add_member(f"{INSIDE}/execubench/bomb", size=2**21), "which no job writes"),
        (lambda path: path.write_bytes(bytes(2**21)), "which no job writes"),
    ],
)
def test_an_odd_archive_gives_nothing(farm, store, tmp_path, monkeypatch, change, why):
    monkeypatch.setattr(pull, "MAX_BYTES", 2**20)
    carry_out(campaign_for(farm.site, store))
    change(farm.runs[0].archive)
    report = pull_by_hand(farm.site, farm.runs[0].arn, other := LocalStore(tmp_path / "other"))
    assert report.kept == []
    assert report.final is False
    assert why in report.missing["job 0"]
    assert [path.parent.name for path in other.root.rglob("*") if path.is_file()] == ["pulls"]
    assert not list(tmp_path.rglob("escaped"))


def test_an_expired_address_is_listed_again(farm, store):
    farm.on("GET", lambda act: (farm.addresses.clear(), act())[1])
    assert carry_out(campaign_for(farm.site, store)) == []
    assert farm.calls.count("ListArtifacts") == 2


def test_a_job_that_is_not_listed_is_missed(farm, store):
    farm.on("ListJobs", lambda act: {"jobs": []})
    (problem,) = carry_out(campaign_for(farm.site, store))
    assert "counts 1 jobs, and 0 are listed" in problem
    assert carry_out(campaign_for(farm.site, store)) == []
    assert len(store.job_ids()) == 1
    assert len(farm.runs) == 1


def test_r1_a_job_killed_at_its_timeout_keeps_its_rows_as_partial(cli, farm):
    def kill(records):
        folder = only(records, "raw/*")
        job = json.loads((folder / "job.json").read_text()) | {"state": "running", "ended": None, "rows_finished": 0}
        (folder / "job.json").write_text(json.dumps(job))
        lines = (folder / "requests.jsonl").read_text().splitlines(keepends=True)
        (folder / "requests.jsonl").write_text("".join(lines[:4]) + lines[4][:50])
        for name in (folder / "manifest.json", records / "delivery.json"):
            name.unlink()
        return "STOPPED"

    farm.host.afterwards = kill
    first = cli.json("run", plan := write_plan(cli, farm), code=2)
    kept = cell_of(first, "smoke")
    assert states(first) == ["failed"]
    assert kept["state"] == "partial"
    assert 0 < kept["rows_finished"] < 4
    assert "no delivery note" in cli("devicefarm", "pull", farm.runs[0].arn, "elsewhere", code=2).stderr

    farm.host.afterwards = lambda records: None
    second = cli.json("run", plan)
    (rest,) = (RawJob(cli.store / "raw" / job["job_id"]).job for job in second["jobs"] if job["state"] == "measured")
    assert rest.rows_finished == 6 - kept["rows_finished"]
    whole = cell_of(second, "smoke")
    assert whole["state"] == "measured"
    assert whole["rows_planned"] == 6
    assert whole["metrics"]["accuracy"]["n"] == 6
    cli("verify", second["results"])


def test_r10_r11_a_failed_run_is_pulled_and_both_results_are_given(cli, farm, store):
    farm.host.afterwards = lambda records: "FAILED"
    assert carry_out(campaign_for(farm.site, store)) == []
    cli.env |= farm.site.as_environment()
    report = cli.json("devicefarm", "pull", farm.runs[0].arn, "pulled")
    assert report["service_result"] == "FAILED"
    assert len(report["kept"]) == 1
    assert report["missing"] == {}
    cli("validate", "--runs", "pulled")


def test_r12_an_error_of_the_service_is_told_from_a_failure(farm, store):
    def boot_error(_task):
        raise ExecubenchError("Unable to acquire device")

    farm.lane._executor = boot_error
    (problem,) = carry_out(campaign_for(farm.site, store))
    assert "Device Farm had an error of its own" in problem
    assert "Unable to acquire device" in problem
    assert ledger_of(store)[0].state == "pulled"


def test_r13_a_job_without_results_fails_with_its_reason(cli, farm):
    def out_of_memory(_task):
        raise ExecubenchError("ExecuServe was killed for lack of memory.")

    farm.host.on_request = out_of_memory
    outcome = cli.json("run", write_plan(cli, farm), code=1)
    assert states(outcome) == ["failed"]
    assert "lack of memory" in outcome["jobs"][0]["reason"]
    assert states(cli.json("run", "farm.yaml", "--dry-run")) == ["planned"]


def test_a_long_job_whose_files_are_not_listed_yet_is_not_paid_for_again(farm, store):
    farm.host.afterwards = lambda records: "STOPPED"
    farm.on("ListJobs", lambda act: {"jobs": [act()["jobs"][0] | {"deviceMinutes": {"total": 150}}]}, times=4)
    farm.on("ListArtifacts", lambda act: {"artifacts": []}, times=4)
    assert len(carry_out(campaign_for(farm.site, store))) == 1
    assert carry_out(campaign_for(farm.site, store)) == []
    assert len(store.job_ids()) == 1
    assert len(farm.runs) == 1


def test_rows_that_fell_with_the_engine_and_half_done_questions_run_again(farm, store, monkeypatch):
    shapes = {"name": "long-context", "rows": 2}
    asked = []
    generate = ScriptedEngine.generate

    def fail_from_the_eleventh(engine, ask, timeout_s, clock):
        asked.append(ask)
        return (
            failed(ask, clock(), clock, "error", "gone") if len(asked) > 10 else generate(engine, ask, timeout_s, clock)
        )

    with monkeypatch.context() as patch:
        patch.setattr(ScriptedEngine, "generate", fail_from_the_eleventh)
        carry_out(campaign_for(farm.site, store, workloads=[shapes]))
    job = RawJob(store.raw(store.job_ids()[0])).job
    assert job.state == "failed"
    assert job.rows_finished == 9
    assert len(job.spec.workloads[0].rows) == 18
    (run,) = campaign_for(farm.site, store, workloads=[shapes]).preview().new
    assert run.claims[0].rows == [(9, 18)]


def test_a_paid_comparison_whose_evidence_is_lost_exits_2(cli, farm):
    farm.lane._executor = lambda task: "PASSED"
    cli.env |= farm.site.as_environment()
    arms = ["--a", APKS / "released.apk", "--b", APKS / "newer.apk", "--model", TINY]
    paid = ["--device", "farm:pixel-10", "--max-device-minutes", 200]
    (row,) = cli.json("compare", "run", *arms, *paid, code=2)["models"]
    assert row["evidence_lost"]
    assert "no delivery note" in row["reason"]
