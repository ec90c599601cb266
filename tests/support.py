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
from importlib.metadata import version
from pathlib import Path

import httpx2
from filelock import FileLock

from execubench.environments.child import child
from execubench.files import replacing
from execubench.flows.settings import NO_ANALYTICS, NO_IDLE_SERVICES
from execubench.locations import cache_dir

TINY = Path(__file__).parent / "fixtures/tiny_llm/tiny.pte"
SMALL_PLAN = f"""
models: [{json.dumps(str(TINY))}]
threads: 1
workloads:
  - {{name: speed, prompt_tokens: [32, 128, 4096], steps: [16], rows: 5}}
  - smoke
  - gsm8k
"""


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


class Cli:
    """Runs in a folder of its own, with an empty cache but for the environments, which take a minute to build."""

    def __init__(self, folder, api_url=None):
        self.folder, self.store, self.cache = folder, folder / "execubench-store", folder / "cache"
        self.prefix = []
        self.cache.mkdir(exist_ok=True)
        for slow in ("environments", "test-host"):
            if not (self.cache / slow).exists():
                (self.cache / slow).symlink_to(cache_dir(slow))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        self.env = inherited | {"EXECUBENCH_CACHE": str(self.cache), "PREFECT_PROFILES_PATH": str(folder / "none.toml")}
        if api_url:
            self.env["PREFECT_API_URL"] = api_url

    @contextmanager
    def start(self, *arguments):
        command, pipe = [*self.prefix, sys.executable, "-m", "execubench", *map(str, arguments)], subprocess.PIPE
        with subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=pipe, stderr=pipe, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def __call__(self, *arguments, code=0):
        with self.start(*arguments) as process:
            out, err = process.communicate(timeout=900)
        assert process.returncode == code, out + err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(arguments, code, out, err)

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
    path = cache_dir("test-prefect") / f"{version('prefect')}.db"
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
    if migrated:
        with_database(home)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    api = PrefectApi(f"http://127.0.0.1:{port}/api")
    private = {"PREFECT_HOME": str(home), "PREFECT_PROFILES_PATH": str(home / "profiles.toml")}
    private |= NO_IDLE_SERVICES
    arguments = ["server", "start", "--host", "127.0.0.1", "--port", str(port), "--no-ui"]

    def healthy():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{api.url}/health").is_success

    with child(
        Path(sys.executable),
        "execubench.flows.prefect_main",
        arguments,
        env=NO_ANALYTICS | private | {"PREFECT_API_URL": api.url},
    ):
        wait_for(healthy, 180)
        yield api
