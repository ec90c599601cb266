"""The whole flow, on a tiny real LLM, through a Prefect server."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow.parquet
import pytest

from execubench.store.raw import RawJob
from tests.support import TINY, Cli, cell_of, copy_of_tiny, states, summary_of
from tests.support.loopback_hub import LoopbackHub

SMOKE = ("--workload", "smoke", "--rows", "2", "--threads", "1")


@pytest.mark.integration
def test_a_run_measures_speed_memory_and_accuracy(measured):
    assert states(measured) == ["measured", "measured"]
    speed = cell_of(measured, "speed", "p128-d16")["metrics"]
    assert speed["prompt_tokens"]["value"] == 128
    assert speed["decode_steps"]["value"] == 16
    assert speed["kept"]["value"] == 1
    assert speed["decode_tps"]["n"] == 5
    assert speed["prefill_tps"]["value"] == pytest.approx(128_000 / speed["ttft_ms"]["value"])
    assert speed["ttft_ms"]["value"] < speed["e2e_ms"]["value"]
    assert 0 < speed["model_memory_mib"]["value"] < speed["peak_rss_mib"]["value"]
    assert speed["predicted_memory_mib"]["value"] == pytest.approx(speed["model_memory_mib"]["value"], abs=16)
    assert speed["thermal_status"]["reason"] == "this system reports no thermal status"
    accuracy = cell_of(measured, "smoke")["metrics"]["accuracy"]
    # The tiny model was taught four wrong answers.
    assert accuracy["value"] == 0.8
    assert accuracy["n"] == 20
    assert [round(accuracy["interval"][end], 3) for end in ("low", "high")] == [0.584, 0.919]


@pytest.mark.integration
def test_what_could_not_run_says_why(measured):
    assert cell_of(measured, "speed", "p4096-d16")["state"] == "not_applicable"
    gsm8k = cell_of(measured, "gsm8k")
    assert gsm8k["state"] == "not_run"
    assert "--data-dir DIR with the file at DIR/gsm8k/test.jsonl" in gsm8k["reason"]


@pytest.mark.integration
def test_a_job_follows_the_protocol(measured):
    speed, smoke = (RawJob(Path(job["raw"])) for job in measured["jobs"])
    assert [request.phase for request in speed.requests[:4]] == ["warmup"] * 3 + ["measure"]
    assert [request.bucket for request in speed.requests[3:7]] == ["p32-d16", "p128-d16", "p128-d16", "p32-d16"]
    assert len(speed.job.cooldowns) == 1 + 5
    assert {request.cached_tokens for request in smoke.requests if request.step == 0} == {0}
    assert [request.cached_tokens > 0 for request in smoke.requests if request.step == 1] == [True] * 4
    assert str(TINY.parent) not in (smoke.folder / "job.json").read_text()


@pytest.mark.integration
def test_the_tables_hold_the_summarys_numbers(measured):
    results = Path(measured["results"])
    wanted = cell_of(measured, "speed", "p32-d16")
    with (results / "cells.csv").open() as file:
        tables = [list(csv.DictReader(file)), pyarrow.parquet.read_table(results / "cells.parquet").to_pylist()]
    for rows in tables:
        (row,) = (row for row in rows if (row["cell"], row["metric"]) == (wanted["id"], "decode_tps"))
        assert float(row["value"]) == wanted["metrics"]["decode_tps"]["value"]
    assert "80.0% [58.4%, 91.9%]" in (results / "report.html").read_text()


@pytest.mark.integration
def test_a_second_run_loads_nothing_and_one_that_measures_shows_cached_jobs_in_prefect(cli, prefect_api):
    first = cli.json("run", "--model", TINY, *SMOKE)
    before = sorted((path, path.stat().st_mtime_ns) for path in cli.store.glob("raw/**/*"))
    second = cli("run", "--model", TINY, *SMOKE)
    assert "Jobs: 1 cached" in second.stdout
    assert f"{cell_of(first, 'smoke')['metrics']['accuracy']['value']:.1%} [" in second.stdout
    assert sorted((path, path.stat().st_mtime_ns) for path in cli.store.glob("raw/**/*")) == before
    cli("run", "--model", TINY, *SMOKE, "--replicates", 2)
    runs = [(run["name"].split()[0], run["state_name"]) for run in prefect_api.last_task_runs()]
    assert sorted(state for name, state in runs if name == "smoke") == ["Cached", "Completed"]
    assert {"seal", "parse", "validate", "grade", "summarise", "report"} <= dict(runs).keys()


@pytest.mark.integration
def test_the_store_alone_is_enough_for_a_hit_and_altered_evidence_is_none(cli, measured):
    with Path(measured["jobs"][1]["raw"], "server.log").open("a") as log:
        log.write("x")
    shutil.rmtree(cli.store / "tables")
    again = cli.json("run", "plan.yaml")
    assert states(again) == ["cached", "measured"]
    assert again["jobs"][1]["raw"] != measured["jobs"][1]["raw"]
    cli("verify", again["results"])


@pytest.mark.integration
def test_fresh_adds_a_replicate_without_counting_rows_twice(cli, measured):
    fresh = cli.json("run", "plan.yaml", "--fresh")
    assert [(job["state"], job["replicate"]) for job in fresh["jobs"]] == [("measured", 2)] * 2
    speed = cell_of(fresh, "speed", "p32-d16")
    smoke = cell_of(fresh, "smoke")
    assert len(speed["jobs"]) == 2
    assert speed["metrics"]["decode_tps"]["n"] == 10
    assert smoke["metrics"]["accuracy"]["interval"] == cell_of(measured, "smoke")["metrics"]["accuracy"]["interval"]


@pytest.mark.integration
def test_one_changed_byte_measures_anew_and_a_new_name_does_not(cli, measured):
    renamed = copy_of_tiny(cli.folder / "a", "renamed")
    changed = copy_of_tiny(cli.folder / "b", "renamed", lambda data: data[:-1] + bytes([data[-1] ^ 1]))
    planned = cli.json("run", "plan.yaml", "--workload", "smoke", "--model", renamed, "--model", changed, "--dry-run")
    assert states(planned) == ["cached", "planned"]
    assert planned["jobs"][0]["model"] != planned["jobs"][1]["model"]
    assert planned["results"] is None


def test_a_busy_hub_is_retried_and_a_refusing_one_is_not(cli):
    with LoopbackHub() as hub:
        hub.publish("maker/tiny", {path.name: path.read_bytes() for path in TINY.parent.iterdir()})
        hub.refuse("maker/closed")
        hub.fail_next(1)
        cli.env["HF_ENDPOINT"] = hub.url
        models = ("--model", "hf://maker/tiny@main/tiny.pte", "--model", "hf://maker/closed@main/x.pte")
        outcome = cli.json("run", *models, *SMOKE, code=1)
    assert states(outcome) == ["measured", "failed"]
    assert hub.requests[0] == hub.requests[1]
    assert sum("maker/closed" in path for _, path in hub.requests) == 1


def test_without_a_template_only_raw_prompts_run(cli):
    model = copy_of_tiny(cli.folder / "=cmd", "=<script>x", leave_out=["chat_template.jinja", "tokenizer_config.json"])
    (cli.folder / "plan.yaml").write_text("models: x\nworkloads: [{name: speed, prompt_tokens: 32, steps: 4}, smoke]")
    outcome = cli.json("run", "plan.yaml", "--model", model, "--rows", "1", "--threads", "1")
    assert states(outcome) == ["measured", "not_applicable"]
    assert "--chat-template" in cell_of(outcome, "smoke")["reason"]
    results = Path(outcome["results"])
    assert "<script>" not in (results / "report.html").read_text()
    assert ",'=<script>x," in (results / "cells.csv").read_text()


def test_gsm8k_long_context_and_the_contract_run_through_the_flow(cli):
    (cli.folder / "data/gsm8k").mkdir(parents=True)
    rows = [{"question": "How many?", "answer": "#### 3"}, {"question": "very " * 3000, "answer": "#### 4"}]
    (cli.folder / "data/gsm8k/test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    workloads = [f"--workload={name}" for name in ("gsm8k", "long-context:keys", "contract")]
    outcome = cli.json("run", "--model", TINY, *workloads, "--rows", "2", "--threads", "1", "--data-dir", "data")
    gsm8k = cell_of(outcome, "gsm8k")
    assert [row["row"] for row in gsm8k["ineligible"]] == ["1"]
    assert [gsm8k["metrics"][name]["value"] for name in ("accuracy", "missing_marker", "eligible")] == [0, 1, 0.5]
    assert 1800 < cell_of(outcome, "long-context", "keys-90")["metrics"]["prompt_tokens"]["by_job"].popitem()[1] <= 1843
    checks = [cell["metrics"]["passed"]["value"] for cell in summary_of(outcome)["cells"] if cell["kind"] == "check"]
    assert checks == [1] * 9
    cli("verify", "latest")


@pytest.mark.integration
def test_a_private_server_stops_quietly_with_its_history_whole(tmp_path):
    cli = Cli(tmp_path, "http://127.0.0.1:9/api")
    cli.env |= {"HTTP_PROXY": "http://127.0.0.1:9", "NO_PROXY": "", "no_proxy": ""}
    done = cli("run", "--model", TINY, *SMOKE, forked=False)
    assert done.stderr.splitlines() == [
        "Engine on host: builtin, ExecuTorch 1.5.1 (the default)",
        "Warning: The configured Prefect server does not answer, so a private one is used",
        "Starting a private Prefect server",
        "[1/1] smoke of tiny on host, replicate 1: measuring 2 rows",
    ]
    with closing(sqlite3.connect(cli.cache / "prefect/prefect.db")) as database:
        assert database.execute("select state_type, count(*) from task_run group by 1").fetchall() == [("COMPLETED", 7)]
