"""The command line as a user runs it, and a Prefect server to look into."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import certifi
import httpx2
import pytest
from filelock import FileLock

from execubench.common.child import child
from execubench.common.files import replacing
from execubench.common.locations import cache_dir
from execubench.flows.serving.settings import NO_ANALYTICS, NO_IDLE_SERVICES
from tests.support.forked_cli import ForkedCommand
from tests.support.tiers import refuse_if_quick

ROOT = Path(__file__).parents[2]
MEDIA = ROOT / "tests/fixtures/media"
BUILDS = ROOT / "build/tests"
KEPT_IN_CACHE = ("environments", "test-host")
FIXTURES = ROOT / "tests/fixtures"
TINY = FIXTURES / "tiny_llm/tiny.pte"
PROGRAMS = FIXTURES / "runner"
WHISPER = FIXTURES / "whisper/whisper.pte"
EXPORTS = FIXTURES / "exporters"
SMALL, EXTERNAL, VULKAN = (FIXTURES / f"pte/1.5.1/{name}.pte" for name in ("shared", "external", "vulkan"))
SMALL_PLAN = f"""
models: [{json.dumps(str(TINY))}]
threads: 1
workloads:
  - {{name: speed, prompt_tokens: [32, 128, 4096], steps: [16], rows: 5}}
  - smoke
  - gsm8k
"""

# By default a server writes each event twice, in transactions of its own. That is a third of the tests' processor time.
FEWER_WRITES = {
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}


def skip(reason):
    (pytest.fail if os.environ.get("EXECUBENCH_TEST_NO_SKIP") else pytest.skip)(reason)


def wait_for(condition, timeout_s=120, every_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every_s)
    return found


def copy_of_tiny(folder, name="tiny", change=lambda data: data, leave_out=()):
    shutil.copytree(TINY.parent, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tiny.*", *leave_out))
    (folder / f"{name}.pte").write_bytes(change(TINY.read_bytes()))
    return folder / f"{name}.pte"


def summary_of(outcome):
    return json.loads(Path(outcome["results"], "summary.json").read_text())


def cell_of(outcome, workload, bucket=None):
    (cell,) = (c for c in summary_of(outcome)["cells"] if c["workload"] == workload and bucket in (None, c["bucket"]))
    return cell


def states(outcome):
    return [job["state"] for job in outcome["jobs"]]


@cache
def one_certificate():
    """The servers speak plain HTTP, and each of Prefect's clients would take 60 ms to read all certificates."""
    path = BUILDS / "certificate.pem"
    BUILDS.mkdir(parents=True, exist_ok=True)
    first, end, _ = certifi.contents().partition("-----END CERTIFICATE-----")
    with replacing(path) as draft:
        draft.write_text(first + end)
    return path


class Cli:
    """Runs in a folder of its own, with an empty cache but for the environments, which take minutes to build."""

    def __init__(self, folder, api_url=None):
        self.folder = folder
        self.store = folder / "execubench-store"
        self.cache = folder / "cache"
        self.prefix = []
        self.mounts = None
        """The mount namespace that a forked command enters."""
        self.cache.mkdir(exist_ok=True)
        for slow in KEPT_IN_CACHE:
            if not (self.cache / slow).exists():
                (self.cache / slow).symlink_to(cache_dir(slow))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        self.env = inherited | {"EXECUBENCH_CACHE": str(self.cache), "PREFECT_PROFILES_PATH": str(folder / "none.toml")}
        self.env["PREFECT_API_SSL_CERT_FILE"] = str(one_certificate())
        if api_url:
            self.env["PREFECT_API_URL"] = api_url

    @contextmanager
    def start(self, *arguments, forked=True):
        words = list(map(str, arguments))
        if forked and not self.prefix:
            process = ForkedCommand(words, self.folder, self.env, self.mounts)
        else:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [*self.prefix, sys.executable, "-m", "execubench", *words]
            process = subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes)
        with process:
            try:
                yield process
            finally:
                process.kill()
        if (self.cache / "prefect").exists():
            refuse_if_quick("a private Prefect server")

    def __call__(self, *arguments, code=0, forked=True):
        with self.start(*arguments, forked=forked) as process:
            out, err = process.communicate(timeout=900)
        done = subprocess.CompletedProcess(arguments, process.returncode, out, err)
        assert code in (None, done.returncode), done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)


@dataclass
class PrefectApi:
    url: str

    def post(self, route, **body):
        def answered():  # 503 says that its database is busy.
            answer = httpx2.post(self.url + route, json=body, timeout=60)
            return answer.status_code != 503 and [answer]

        return wait_for(answered, every_s=0.5)[0].raise_for_status().json()

    def last_task_runs(self, until="report"):
        """Of the newest flow run. They arrive as events, some time after the flow has ended."""
        (flow_run,) = self.post("/flow_runs/filter", sort="START_TIME_DESC", limit=1)

        def arrived():
            runs = self.post("/task_runs/filter", flow_runs={"id": {"any_": [flow_run["id"]]}})
            return runs if any(run["name"] == until and run["state_type"] == "COMPLETED" for run in runs) else None

        return wait_for(arrived)


def migrated_database():
    """An empty one of Prefect's. Making it takes most of a server's first start, so it is made once."""
    path = BUILDS / f"prefect-{version('prefect')}.db"
    with FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory() as home:
        if not path.exists():
            with running_prefect(Path(home), migrated=False):
                pass
            with closing(sqlite3.connect(Path(home, "prefect.db"))) as made, replacing(path) as draft:
                made.execute("vacuum into ?", [str(draft)])
    return path


def with_database(home):
    home.mkdir(parents=True, exist_ok=True)
    shutil.copy(migrated_database(), home / "prefect.db")


@contextmanager
def running_prefect(home, migrated=True):
    refuse_if_quick("a Prefect server")
    if migrated:
        with_database(home)
    port = free_port()
    api = PrefectApi(f"http://127.0.0.1:{port}/api")
    private = {"PREFECT_HOME": str(home), "PREFECT_PROFILES_PATH": str(home / "profiles.toml")}
    private |= NO_IDLE_SERVICES | FEWER_WRITES
    arguments = ["server", "start", "--host", "127.0.0.1", "--port", str(port), "--no-ui"]

    def healthy():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{api.url}/health").is_success

    with child(
        Path(sys.executable),
        "execubench.flows.serving.prefect_main",
        arguments,
        env=NO_ANALYTICS | private | {"PREFECT_API_URL": api.url},
    ):
        wait_for(healthy, 180)
        yield api


def recordings(folder):
    """Copy the tiny Whisper's sounds, each with transformers' text as its transcript. Return the texts by file."""
    texts = json.loads(WHISPER.with_name("texts.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        shutil.copy(WHISPER.with_name(name), folder)
        (folder / name).with_suffix(".txt").write_text(text)
    return texts


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
