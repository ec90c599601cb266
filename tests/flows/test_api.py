"""`execubench.api`, and the page of the manual that shows it."""

import inspect
import json
import logging
import os
import re
import subprocess
import sys

import pytest

from execubench import api
from execubench.cli import execubench
from execubench.errors import EvidenceError, ExecubenchError
from execubench.plans.load import load_plan
from tests.support import ROOT, SMALL, TINY, Cli, copy_of_tiny, with_database

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
COMMANDS = {
    api.run: execubench.commands["run"],
    api.compare: execubench.commands["compare"].commands["run"],
    api.inspect: execubench.commands["inspect"],
}
NOTEBOOK = """
import asyncio, json, logging, sys
from concurrent.futures import ThreadPoolExecutor

async def kernel():
    loop, names = asyncio.get_running_loop(), {}
    for cell in json.loads(sys.argv[1]):
        exec(cell, names)
    assert names["result"].ranking["model"].to_pylist() == ["new"]
    assert any(names["decode"]["value"].to_pylist())
    again = lambda: names["api"].run(model="exports/new.pte", workload="smoke", rows=1)
    assert [job["state"] for job in ThreadPoolExecutor().submit(again).result().as_json()["jobs"]] == ["measured"]
    assert asyncio.get_running_loop() is loop and logging.getLogger().handlers == []

asyncio.run(kernel())
"""


@pytest.mark.parametrize("function", COMMANDS)
def test_the_keywords_are_the_commands_flags(function):
    flags = {each.opts[0].strip("-").replace("-", "_") for each in COMMANDS[function].params}
    rehearsal = {"rehearse_on"} if function is api.run else set()
    assert set(inspect.signature(function).parameters) == flags - {"json", "format", "debug", "details"} | rehearsal


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"model": []}, "model is empty"),
        ({"workload": "smok"}, "Did you mean 'smoke'"),
        ({"rows": 0}, "--rows: "),
        ({"min_score": "most"}, "--min-score: "),
        ({"tokenizer": "none.json"}, "--tokenizer: none.json does not exist"),
        ({"data_dir": "none"}, "--data-dir: none is no folder"),
        ({"store": TINY}, "is a file"),
        ({"model": "mistyped.pte"}, "mistyped.pte"),
    ],
)
def test_bad_input_raises(keywords, said, tmp_path):
    with pytest.raises(ExecubenchError, match=said):
        api.run(**{"model": TINY, "store": tmp_path} | keywords)
    assert list(tmp_path.iterdir()) == [], "a refusal must not become the store's `latest`"


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"margin": 5}, "--margin: write it as 5% or 0.05"),
        ({"decode_margin": "400%"}, "--decode-margin: a margin of time must be under 100%"),
        ({"memory_margin": "nan"}, "--memory-margin: write it as 5%"),
        ({"tolerance": -1}, "--tolerance: write it as 0.001"),
        ({"b": "mistyped.pte"}, "mistyped.pte does not exist"),
        ({"looks": [4, 7]}, "looks must be rising even numbers"),
    ],
)
def test_a_bad_comparison_raises(keywords, said, tmp_path):
    with pytest.raises(ExecubenchError, match=said):
        api.compare(**{"a": SMALL, "b": SMALL, "store": tmp_path} | keywords)


@pytest.mark.integration
def test_inspect_gives_what_the_command_prints(plain_cli):
    found = api.inspect(TINY, window=512, device="pixel-10", store=plain_cli.store)
    flags = ("inspect", TINY, "--window", 512, "--device", "pixel-10")
    assert found.as_json() == plain_cli.json(*flags)
    assert f"{found}\n" == plain_cli(*flags).stdout


@pytest.mark.integration
def test_a_stored_run_gives_tables_and_the_commands_json_and_prints_nothing(cli, measured, capfd, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_STORE", str(cli.store))
    monkeypatch.setattr(logging.getLogger("execubench"), "handlers", [])
    loaded = api.load()
    assert loaded.as_json() == measured | {"device_minutes": None, "used_device_minutes": None}
    assert loaded.ranking.to_pylist() == measured["ranking"] != []

    missed = api.run(load_plan(str(cli.folder / "plan.yaml")), min_decode_tps=1e9, enforce_limits=True)
    assert (missed.exit_code, missed.ranking["meets_limits"].to_pylist()) == (3, [False])
    assert "misses the limit" in repr(missed)
    assert missed.cells.drop_columns("run") == loaded.cells.drop_columns("run")
    assert api.load().exit_code == 3
    twice = api.run(cli.folder / "plan.yaml", model=[TINY, copy_of_tiny(cli.folder / "a", "copy")], dry_run=True)
    assert (twice.cells.num_rows, twice.folder) == (0, None)
    assert twice.warnings == ["copy is the same file as tiny, and is reported under that name"]
    with pytest.raises(ExecubenchError, match=r"plan\.yaml"):
        api.run(model=cli.folder / "plan.yaml")
    assert tuple(capfd.readouterr()) == ("", "")

    (loaded.folder / "summary.json").write_text("{}")
    with pytest.raises(EvidenceError, match=r"summary\.json"):
        api.load(loaded.folder)


@pytest.mark.integration
def test_a_cached_run_and_a_refusal_load_no_prefect_and_leave_no_variable(cli, measured):
    script = """if True:
        import contextlib, os, sys
        from execubench import api
        from execubench.errors import ExecubenchError

        with contextlib.suppress(ExecubenchError):
            api.run(model="mistyped.pte", project_arn="arn:aws:devicefarm:us-west-2:111122223333:project:a")
        assert api.run("plan.yaml").exit_code == 0
        print(sorted({"prefect", "boto3", "scipy"} & set(sys.modules)), repr(os.environ["EXECUBENCH_PROJECT_ARN"]))
    """
    assert subprocess.check_output([sys.executable, "-c", script], cwd=cli.folder, env=cli.env) == b"[] ''\n"


@pytest.mark.slow
def test_the_notebook_runs_quietly_in_an_event_loop_and_on_any_thread(tmp_path, runners):
    cli = Cli(tmp_path)
    with_database(cli.cache / "prefect")
    copy_of_tiny(tmp_path / "exports", "new")
    command = [sys.executable, "-c", NOTEBOOK, json.dumps(EXAMPLES[:-1])]
    done = subprocess.run(command, cwd=tmp_path, env=cli.env, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.slow
def test_the_guard_passes_a_sound_export_and_stops_one_with_a_broken_template(cli):
    # Only so that a busy machine gives a verdict on time.
    guard = EXAMPLES[-1].replace('margin="10%"', 'margin="95%", looks=[4, 8, 12], prompt_tokens=16, steps=8')
    (cli.folder / "test_export.py").write_text(guard)
    env = {name: value for name, value in cli.env.items() if not name.startswith("PYTEST_")}

    def outcome():
        command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider", "test_export.py"]
        return subprocess.run(command, cwd=cli.folder, env=env, capture_output=True, text=True, check=False).stdout

    copy_of_tiny(cli.folder / "released", "model")
    new = copy_of_tiny(cli.folder / "exports", "new")
    assert "2 passed" in outcome()
    new.with_name("chat_template.jinja").write_text("{{ messages[0]['content'][:3] }}")
    assert "2 failed" in outcome()
    compared = api.load(store=cli.store)
    assert compared.exit_code == 3
    assert compared.models["ratio_low"][0].as_py() <= compared.models["ratio"][0].as_py()
    assert "worse" in compared.gates["verdict"].to_pylist()
