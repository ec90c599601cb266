"""Broken files, a killed runner and Ctrl-C."""

import json
import signal
from pathlib import Path

import psutil
import pytest

from execubench.store.raw import RawJob
from tests.support import TINY, Cli, cell_of, copy_of_tiny, states, wait_for, with_database

LONG_PLAN = f"""
models: [{json.dumps(str(TINY))}]
threads: 1
workloads: [{{name: speed, prompt_tokens: 32, steps: 1500, rows: 500}}, {{name: smoke, rows: 2}}]
"""


def test_bad_models_fail_in_words_and_the_good_one_is_measured(cli, runtime):
    bad = {
        "cut": lambda data: data[: len(data) // 2],
        "alien": lambda data: data.replace(b"XnnpackBackend", b"MissingBackend"),
        "kernel": lambda data: data.replace(b"llama::custom_sdpa", b"llama::absent_sdpa"),
    }
    models = [copy_of_tiny(cli.folder, name, change) for name, change in bad.items()]
    flags = [f"--model={model}" for model in (*models, TINY)]
    outcome = cli.json("run", *flags, "--workload", "smoke", "--rows", "2", "--threads", "1", code=1)
    jobs = {job["model"].removesuffix(".pte"): job for job in outcome["jobs"]}
    assert jobs.pop("tiny")["state"] == "measured"
    assert {job["state"] for job in jobs.values()} == {"failed"}
    assert "truncated" in jobs["cut"]["reason"]
    assert "0x23 (InvalidProgram)" in jobs["cut"]["reason"]
    assert "MissingBackend" in jobs["alien"]["reason"]
    assert "0x20 (NotFound)" in jobs["alien"]["reason"]
    assert "0x14 (OperatorMissing)" in jobs["kernel"]["reason"], "the Python worker was tried in builtin's place"
    cli("verify", outcome["results"])


@pytest.mark.integration
def test_a_wrong_tokenizer_is_refused(plain_cli):
    tokenizer = json.loads(TINY.with_name("tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"word{n}": 1000 + n for n in range(500)}
    (plain_cli.folder / "other.json").write_text(json.dumps(tokenizer))
    assert (
        "other.json is the wrong tokenizer for tiny.pte" in plain_cli("host", "run", TINY, "other.json", code=1).stderr
    )
    (plain_cli.folder / "other.json").write_text("{}")
    assert "other.json is not a tokenizer.json" in plain_cli("host", "run", TINY, "other.json", code=1).stderr


def measuring(cli, process):
    """Wait until some requests are finished, and give every process that the run has started."""
    wait_for(lambda: any(path.read_text().count("\n") >= 6 for path in cli.store.glob("raw/*/requests.jsonl")))
    return psutil.Process(process.pid).children(recursive=True)


def test_a_killed_runner_keeps_finished_requests_and_the_next_job_runs(cli):
    (cli.folder / "plan.yaml").write_text(LONG_PLAN)
    with cli.start("run", "plan.yaml", "--json") as process:
        (server,) = (each for each in measuring(cli, process) if "./runner" in each.cmdline())
        server.kill()
        out, err = process.communicate(timeout=300)
    assert process.returncode == 1
    assert "The runner was killed" in err
    assert "Traceback" not in err
    outcome = json.loads(out)
    assert states(outcome) == ["failed", "measured"]
    *kept, last = RawJob(Path(outcome["jobs"][0]["raw"])).requests
    assert len(kept) >= 6
    assert {request.status for request in kept} == {"ok"}
    assert "SIGKILL" in last.error
    cell = cell_of(outcome, "speed")
    assert cell["state"] == "partial"
    assert cell["metrics"]["decode_tps"]["n"] == len(kept) - 3
    cli("verify", outcome["results"])
    assert states(cli.json("run", "plan.yaml", "--dry-run")) == ["planned", "cached"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda how: how.name)
def test_no_process_outlives_a_stopped_run(tmp_path, how):
    cli = Cli(tmp_path)
    with_database(cli.cache / "prefect")
    (cli.folder / "plan.yaml").write_text(LONG_PLAN)
    with cli.start("run", "plan.yaml") as process:
        children = measuring(cli, process)
        process.send_signal(how)
        _, err = process.communicate(timeout=120)
    assert len(children) >= 2, "the private Prefect server and the runner"

    def all_gone():
        return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children)

    (folder,) = cli.store.glob("raw/*")
    assert len(RawJob(folder).requests) >= 6
    if how == signal.SIGKILL:
        wait_for(all_gone, 30)
        assert "never sealed" in cli("validate", "--runs", folder, code=2).stderr
        return
    assert all_gone()
    assert process.returncode == 130
    assert err.endswith("Interrupted.\n")
    assert "Traceback" not in err
    assert RawJob(folder).job.state == "interrupted"
    assert cell_of(cli.json("report"), "speed")["state"] == "partial"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "--workload", "sped"], "Did you mean 'speed'?"),
        (["run", "--rows", "0"], "--rows: "),
        (["run", "--max-device-minutes", "nan"], "--max-device-minutes: "),
        (["run", "--runtime", "9.9"], "1.5.1"),
        (["run", "--no-such-flag"], "--no-such-flag"),
        (["run", "model.pte"], "--model"),
        (["verify", "nowhere"], "no results"),
        (["report"], "execubench run"),
    ],
)
def test_bad_input_exits_1_and_names_the_next_step(tmp_path, arguments, said):
    assert said in Cli(tmp_path)(*arguments, code=1).stderr
