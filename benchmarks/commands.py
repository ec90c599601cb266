"""The time of each command that needs no network, and of each call of the API, on a small and on a large input."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from execubench import api
from execubench.models.inventory.pins import DEFAULT
from execubench.models.locate import locate
from tests.support import TINY, free_port

from .stand_in import with_stand_in

PLAN = "models: model.pte\nworkloads: [{{name: speed, prompt_tokens: 32, steps: 16, rows: {rows}}}]\n"
# The large input is the default model, and a run of ten times as many requests.
ROWS = (2, 20)
REPLIES_FOR_EACH_ROW = 500
TIMEOUT_S = 1800
EXECUBENCH = (sys.executable, "-m", "execubench")
NO_AWS = {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none", "AWS_EC2_METADATA_DISABLED": "true"}
COMMANDS = (
    "inspect model.pte",
    "host run model.pte --max-tokens 16",
    "host compare model.pte --max-tokens 16",
    "run plan.yaml --dry-run",
    "run plan.yaml",
    "run plan.yaml --label again",
    "report latest",
    "verify latest",
    "trace latest p32-d16 decode_tps",
    "history",
    "validate --runs execubench-store",
    "publish latest --out site",
    "verify site",
    "compare results latest latest",
    "compare run --a model.pte --b model.pte --looks 4",
    "compare binaries model.pte model.pte",
    "grade questions.csv replies.jsonl",
    "task inventory model.pte",
    "task budget-gate plan.yaml",
    "task run-harness plan.yaml",
    "task summarise",
    "devicefarm rehearse plan.yaml",
)
WITH_A_JOB = ("task seal", "task parse", "task validate", "task grade")
IN_A_REHEARSAL = (
    "run plan.yaml --device farm:pixel-9 --max-device-minutes 100",
    "devicefarm reconcile",
    "devicefarm clean",
)
WITHOUT_A_MODEL = ("doctor", "models list", "devices table", "budget v1", "pilot check p1", "datasets stats")
ON_A_PHONE = ("devices probe", "run plan.yaml --device adb --engine builtin", "checkup", "devices clean")


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _command(line: str, **variables: str) -> float:
    def run() -> None:
        words = [*EXECUBENCH, *line.split()]
        env = os.environ | variables
        done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
        if done.returncode in (1, 2):  # A gate may say no.
            raise SystemExit(f"`{line}` failed: {done.stderr}")

    return _seconds(run)


@contextmanager
def _serving(line: str, last_words: str) -> Iterator[tuple[float, str]]:
    """Start a command that goes on until Ctrl-C. Yield its time until it is ready, and what it said."""
    started = time.perf_counter()
    with subprocess.Popen([*EXECUBENCH, *line.split()], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        said = ""
        while last_words not in said:
            if not (more := process.stdout.readline()):
                raise SystemExit(f"`{line}` ended: {said}")
            said += more
        try:
            yield time.perf_counter() - started, said
        finally:
            process.terminate()
            process.wait(TIMEOUT_S)


@contextmanager
def _folder_with(model: Path, rows: int) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for file in model.parent.glob("*"):
            if file.suffix != ".pte" and file.is_file():
                shutil.copy(file, ".")
        Path("model.pte").symlink_to(model)
        Path("plan.yaml").write_text(PLAN.format(rows=rows))
        numbers = range(rows * REPLIES_FOR_EACH_ROW)
        Path("questions.csv").write_text("id,question,answer\n" + "".join(f"{n},Say {n}.,{n}\n" for n in numbers))
        Path("replies.jsonl").write_text("".join(json.dumps({"id": n, "response": f"{n}!"}) + "\n" for n in numbers))
        yield


def _times() -> Iterator[tuple[str, float]]:
    yield from ((line, _command(line)) for line in COMMANDS)
    job = next(Path("execubench-store/raw").iterdir())
    yield from ((line, _command(f"{line} {job}")) for line in WITH_A_JOB)
    with _serving("host serve model.pte --port 0 --key k", "http://") as (seconds, said):
        yield "host serve, until ready", seconds
        yield "host check", _command(f"host check {re.findall(r'http://[0-9.:]+', said)[0]} --key k")
    with _serving("devicefarm serve", "POOL_ARN") as (seconds, said):
        yield "devicefarm serve, until ready", seconds
        site = dict(re.findall(r"export (\w+)=(.*)", said)) | NO_AWS
        yield from ((line, _command(line, **site)) for line in IN_A_REHEARSAL)
    yield "api.inspect", _seconds(lambda: api.inspect("model.pte"))
    yield "api.run, cached", _seconds(lambda: api.run("plan.yaml"))
    yield "api.load", _seconds(lambda: api.load("latest"))
    yield "api.compare, cached", _seconds(lambda: api.compare("model.pte", "model.pte", looks=4))


def main() -> bool:
    columns = []
    for model, rows in zip((TINY, locate(DEFAULT).pte), ROWS, strict=True):
        with _folder_with(model, rows):
            columns.append(dict(_times()))
    for name in columns[0]:
        print(f"  {name}: {columns[0][name]:.1f} s small, {columns[1][name]:.1f} s large")
    with _folder_with(TINY, ROWS[0]):
        for line in WITHOUT_A_MODEL:
            print(f"  {line}: {_command(line):.1f} s")
        with _serving(f"ui --port {free_port()} --scan-cron off", "http://") as (seconds, _):
            print(f"  ui, until ready: {seconds:.1f} s", flush=True)
    return with_stand_in(__name__)


if __name__ == "__main__":
    with _folder_with(TINY, ROWS[0]):
        for each in ON_A_PHONE:
            print(f"  {each}, on the stand-in phone: {_command(each):.1f} s")
