"""The whole flow over real adb, against the stand-in phone."""

import json
from pathlib import Path

import pytest

from execubench.common.hashing import sha256_file
from execubench.store.raw import RawJob
from tests.stand_in.phone import LLAMA_MAIN, RUNNERS
from tests.support import SMALL, cell_of, copy_of_tiny, states
from tests.support.local_runs import cells_of
from tests.support.phone_plans import CONTRACT, RELEASED, SPEED, assert_nothing_names_the_phone, plan


def raw_of(outcome, workload):
    (job,) = (job for job in outcome["jobs"] if job["workload"] == workload)
    return RawJob(Path(job["raw"]))


def measured(raw):
    lines = (raw.folder / "requests.jsonl").read_text().splitlines()
    return [request for request in map(json.loads, lines) if request["phase"] == "measure"]


@pytest.mark.parametrize(
    ("engine", "timing_source"), [(CONTRACT, "native_monotonic"), (RELEASED, "execuserve_wall_clock")]
)
def test_execuserve_is_measured_in_both_dialects(phone_cli, phone, engine, timing_source):
    model = copy_of_tiny(phone_cli.folder / "my models", 'it\'s $(touch ran) "tiny"')
    arguments = ["run", plan(phone_cli, SPEED, "smoke", model=model), *engine, "--device", f"adb:{phone.serial}"]
    done = phone_cli(*arguments, "--fixed-performance", "--json", "--debug")
    outcome = json.loads(done.stdout)

    assert states(outcome) == ["measured", "measured"]
    phone_cli("verify", outcome["results"])
    job = raw_of(outcome, "smoke").job
    assert job.device.kind == "stand-in"
    assert job.device.model == "Stand-in for Acme One"
    assert job.runtime.timing_source == timing_source
    assert job.runtime.engine_sha256 == sha256_file(engine[1])
    assert any("ExecuServe" in each for each in job.caveats) == (engine is RELEASED)
    assert job.conditions.screen == "on"
    assert job.performance_mode.before == job.performance_mode.after != job.performance_mode.during

    requests = measured(raw_of(outcome, "smoke"))
    assert {request["status"] for request in requests} == {"ok"}
    assert {request["step"] for request in requests} == {0, 1}
    assert all((request["cached_tokens"] > 0) == (request["step"] == 1) for request in requests)
    assert "Paris" in next(request["reply"] for request in requests if request["row"] == "capital-france")
    metrics = cell_of(outcome, "smoke")["metrics"]
    assert metrics["peak_rss_mib"]["value"] > 20
    assert metrics["model_memory_mib"]["value"] > 0
    assert metrics["skin_c"]["value"] == 33
    assert metrics["pss_mib"]["value"] > 20

    assert phone.leftovers() == []
    assert len(phone.state("installs").split()) == 1
    assert not list(phone.root.rglob("ran"))
    assert_nothing_names_the_phone(phone_cli, phone, done.stdout, done.stderr)
    assert states(phone_cli.json(*arguments, "--fixed-performance")) == ["cached", "cached"]


def test_llama_mains_output_gives_a_reply_and_speeds(phone_cli, phone):
    (phone_cli.folder / "rows.jsonl").write_text('{"prompt": "What is the capital of France?", "answer": "Paris"}\n')
    arguments = ["run", plan(phone_cli, SPEED | {"rows": 1}, "rows.jsonl", "contract", warmups=0)]
    outcome = phone_cli.json(*arguments, "--runner", LLAMA_MAIN)

    assert states(outcome) == ["measured", "measured", "not_applicable"]
    phone_cli("verify", outcome["results"])
    (timed,), (asked,) = (measured(RawJob(Path(job["raw"]))) for job in outcome["jobs"][:2])
    assert timed["prompt_tokens"] == 32
    assert timed["runtime"]["timing_source"] == "runner_wall_clock"
    assert timed["decode_steps"] == timed["engine_stats"]["runner_stats"]["generated_tokens"] > 0
    assert asked["finish_reason"] == "stop"
    assert "Paris" in asked["reply"]
    assert "<|" not in asked["reply"]
    assert phone.leftovers() == []
    assert_nothing_names_the_phone(phone_cli, phone)


def test_a_killed_executor_runner_is_said_to_be_killed(phone, store, tmp_path):
    (tmp_path / "executor_runner").write_text("#!/bin/sh\nkill -9 $$\n")
    (cell,) = cells_of(store, SMALL, ["tensor"], devices="adb", runner=str(tmp_path / "executor_runner"))
    assert "was killed (SIGKILL" in cell.reason


def test_what_colours_a_phones_numbers_is_recorded(phone, store):
    phone.power(wakefulness="Asleep", powered=False)
    for file in phone.root.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_max_freq"):
        file.unlink()
    engine = {"runner": str(RUNNERS / "executor_runner"), "runner_env": {"STAND_IN_TRACER": "1"}}
    (cell,) = cells_of(store, SMALL, [{"name": "tensor", "rows": 1}], devices="adb", **engine)
    for words in ("times include tracing", "on battery with its screen off", "clock_capped can't be raised"):
        assert any(words in each for each in cell.caveats), words
    assert "ceiling_khz" in store.raw_job(cell.jobs[0]).job.missing_sensors
