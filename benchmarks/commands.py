"""The time of each command that needs no phone, and of each call of the API, on a small and on a large input."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from execubench import api
from execubench.models.inventory.pins import DEFAULT
from execubench.models.locate import locate

TINY = Path(__file__).parents[1] / "tests/fixtures/tiny_llm/tiny.pte"
PLAN = "models: {model}\nworkloads: [{{name: speed, prompt_tokens: 32, steps: 16, rows: {rows}}}]\n"
# The large input is the default model, and a run of ten times as many requests.
ROWS = (2, 20)
TIMEOUT_S = 1800
COMMANDS = (
    "inspect {model}",
    "host run {model} --max-tokens 16",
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
    "compare run --a {model} --b {model} --looks 4",
    "compare binaries {model} {model}",
)
WITHOUT_A_MODEL = ("doctor", "models list", "devices table", "budget v1", "pilot check p1")


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _command(line: str) -> float:
    def run() -> None:
        words = [sys.executable, "-m", "execubench", *line.split()]
        done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
        if done.returncode in (1, 2):  # A gate may say no.
            raise SystemExit(f"`{line}` failed: {done.stderr}")

    return _seconds(run)


def _times(model: Path, rows: int) -> dict[str, float]:
    for file in model.parent.glob("*"):
        if file.suffix != ".pte" and file.is_file():
            shutil.copy(file, ".")
    Path("model.pte").symlink_to(model)
    Path("plan.yaml").write_text(PLAN.format(model="model.pte", rows=rows))
    found = {line.format(model="MODEL"): _command(line.format(model="model.pte")) for line in COMMANDS}
    calls: dict[str, Callable[[], object]] = {
        "api.inspect": lambda: api.inspect("model.pte"),
        "api.run, cached": lambda: api.run("plan.yaml"),
        "api.load": lambda: api.load("latest"),
        "api.compare, cached": lambda: api.compare("model.pte", "model.pte", looks=4),
    }
    return found | {name: _seconds(call) for name, call in calls.items()}


def main() -> bool:
    start = Path.cwd()
    columns = []
    for model, rows in zip((TINY, locate(DEFAULT).pte), ROWS, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            columns.append(_times(model, rows))
            os.chdir(start)
    for name in columns[0]:
        print(f"  {name}: {columns[0][name]:.1f} s small, {columns[1][name]:.1f} s large")
    for line in WITHOUT_A_MODEL:
        print(f"  {line}: {_command(line):.1f} s")
    return True
