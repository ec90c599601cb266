"""What the machine can do to a run. A killed export is among the exporter's tests."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from execubench import environments
from execubench.common.hashing import sha256_file
from execubench.environments import ensure_environment, environment_of
from tests.support import TINY, Cli, skip, states, wait_for
from tests.support.loopback_hub import LoopbackHub
from tests.support.quality import serving

SMOKE = ("run", "--model", TINY, "--workload", "smoke", "--threads", "1")


@pytest.fixture
def disk(cli):
    """The store lies on a small disk of its own, which only the command sees. Gives a shell there."""
    cli.store.mkdir()
    script = 'mount -t tmpfs -o size=4m disk "$0" && echo mounted && read _'
    command = ["unshare", "--mount", "sh", "-c", script, cli.store]
    pipe = subprocess.PIPE
    if sys.platform != "linux":
        skip("mounting a small disk needs Linux")
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as holder:
        if not holder.stdout.readline():
            skip("mounting a small disk needs root")
        cli.mounts = Path(f"/proc/{holder.pid}/ns/mnt")
        shell = ["nsenter", f"--mount={cli.mounts}", "sh", "-ec"]
        yield lambda script: subprocess.run([*shell, script, cli.store], check=True, timeout=60)


def test_a_full_disk_is_said_and_loses_nothing_sealed(cli, disk):
    first = cli.json(*SMOKE)
    disk('cat /dev/zero > "$0/filler" 2> /dev/null || truncate -s -40K "$0/filler"')
    said = cli(*SMOKE, "--fresh", code=1).stderr
    assert "No space left on device" in said
    assert "Unexpected" not in said
    disk('rm "$0/filler"')
    cli("verify", first["results"])
    assert states(cli.json(*SMOKE, "--fresh")) == ["measured"]
    cli("verify", "latest")


def test_a_read_only_store_can_be_verified_and_refuses_a_run_before_it_measures(cli, disk):
    cli(*SMOKE)
    disk('mount -o remount,ro "$0"')
    cli("verify", "latest")
    cli("trace", "latest", "smoke", "accuracy")
    said = cli(*SMOKE, "--fresh", code=1).stderr
    assert "Read-only file system" in said
    assert "measuring" not in said


@pytest.mark.slow
def test_two_runs_at_once_on_one_store_and_one_new_cache_measure_each_job_once(tmp_path):
    cli = Cli(tmp_path)
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda _: cli.json(*SMOKE, "--replicates", "2"), range(2)))
    assert sorted(state for each in outcomes for state in states(each)) == ["cached"] * 2 + ["measured"] * 2
    assert len(list(cli.store.glob("raw/*"))) == 2
    cli("verify", outcomes[1]["results"])


@pytest.mark.slow
def test_a_build_that_is_killed_takes_uv_with_it_and_starts_over(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path))
    code = "from execubench.environments import *; ensure_environment('bootstrap')"
    over = threading.Event()
    with serving(lambda path: (over.wait(60), (404, {}, b""))[1]) as (index, asked):
        stalling = Cli(tmp_path).env | {
            "EXECUBENCH_CACHE": str(tmp_path),
            "UV_DEFAULT_INDEX": index,
            "UV_NO_CACHE": "1",
        }
        with subprocess.Popen([sys.executable, "-c", code], env=stalling) as build:
            wait_for(lambda: asked)
            family = psutil.Process(build.pid).children(recursive=True)
            assert "uv" in [each.name() for each in family]
            build.kill()
        try:
            wait_for(lambda: not [each for each in family if each.is_running() and each.status() != "zombie"], 20)
        finally:
            over.set()
    assert not environment_of("bootstrap").is_complete
    subprocess.run([ensure_environment("bootstrap").python, "-c", "import uv"], check=True, timeout=60)


def test_a_download_that_is_killed_is_made_again(plain_cli):
    address = "hf://maker/tiny@main/tiny.pte"
    begun = threading.Event()
    over = threading.Event()

    def stall(method, path):
        if (method, Path(path).name) == ("GET", "tiny.pte") and not begun.is_set():
            begun.set()
            over.wait(60)

    with LoopbackHub() as hub:
        hub.publish("maker/tiny", {path.name: path.read_bytes() for path in TINY.parent.iterdir()})
        hub.before_request = stall
        plain_cli.env["HF_ENDPOINT"] = hub.url
        with plain_cli.start("task", "inventory", address):
            assert begun.wait(120)
        over.set()
        assert json.loads(plain_cli("task", "inventory", address).stdout)["sha256"] == sha256_file(TINY)


def test_garbage_in_the_cache_and_the_tables_changes_no_result(cli):
    first = cli.json(*SMOKE)
    cli(*SMOKE)
    spoiled = [path for folder in (cli.cache, cli.store / "tables") for path in folder.rglob("*") if path.is_file()]
    spoiled = [path for path in spoiled if "environments" not in path.parts and "test-host" not in path.parts]
    assert first["jobs"][0]["job_id"] in {path.parent.name for path in spoiled}
    for path in spoiled:
        path.write_bytes(b"\xff{ garbage")
    assert states(cli.json(*SMOKE)) == ["cached"]
    cli("verify", "latest")


@pytest.mark.slow
def test_a_damaged_prefect_database_names_the_folder_to_delete(tmp_path):
    (home := (cli := Cli(tmp_path)).cache / "prefect").mkdir()
    (home / "prefect.db").write_bytes(b"garbage" * 1000)
    assert f"Deleting {home} resets it" in cli(*SMOKE, code=1).stderr


@pytest.mark.slow
def test_an_environment_that_lost_its_facts_is_built_again(tmp_path, monkeypatch):
    def finish(environment):
        (environment.folder / "runtime.json").write_text('{"executorch": "1", "torch": "2", "backends": []}')

    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path))
    facts = ensure_environment("bootstrap", finish=finish).folder / "runtime.json"
    facts.write_text("{")
    ensure_environment("bootstrap", finish=finish, is_intact=environments._has_facts)
    assert json.loads(facts.read_text())["torch"] == "2"
