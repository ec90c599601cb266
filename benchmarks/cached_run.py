"""What a user waits for besides the model, as ratios to `report latest`, which only reads a run and draws a page."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from execubench.plans.load import DEFAULT_PLAN, load_plan
from execubench.store.raw import RawJob

RUNS = 5
COMPARE = "compare run --a default --b threads=1 --margin 90% --looks 4 --executions 2 --steps 16 --rows 2"
# Each command, the exit codes that it may end with, and the most that its ratio may be.
TARGETS = {
    "a cached run": ("run", (0,), 3),
    "a cached comparison": (COMPARE, (0, 3, 4), 3),
    "a mistyped path": ("run --model mistyped.pte", (1,), 2),
    "an unknown workload": ("run --workload smok", (1,), 2),
    "a mistyped arm": ("compare run --a default --b mistyped.pte", (1,), 2),
    "planning the v1 grid": ("budget", (0,), 3),
}
OUTSIDE_REQUESTS = 12


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        reported, store = Path(folder, "reported"), Path(folder, "store")
        for command, codes, _ in TARGETS.values():
            _timed(command, store, codes)
        _timed("run", reported)

        def check(name: str, seconds: Callable[[], float], target: float, runs: int = RUNS) -> bool:
            pairs = [(seconds(), _seconds("report latest", reported)) for _ in range(runs)]
            ours, report = map(median, zip(*pairs, strict=True))
            is_met = bool(ours <= target * report)
            figures = f"{ours:.2f} s, {ours / report:.1f} times the report's {report:.2f} s"
            print(f"  {name}: {figures}; target {target}: {'met' if is_met else 'MISSED'}", flush=True)
            return is_met

        met = [
            check(name, partial(_seconds, command, store, codes), target)
            for name, (command, codes, target) in TARGETS.items()
        ]
        met.append(check("five replicates, outside their requests", _outside_requests, OUTSIDE_REQUESTS, runs=3))
    return all(met)


def _seconds(command: str, store: Path, codes: tuple[int, ...] = (0,)) -> float:
    return _timed(command, store, codes)[0]


def _outside_requests() -> float:
    """Measure the default plan's speed jobs into an empty store, on a private server."""
    plan = load_plan(DEFAULT_PLAN)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "speed.json")
        file.write_text(
            plan.model_copy(update={"workloads": plan.workloads[:1]}).model_dump_json(exclude_defaults=True)
        )
        seconds, printed = _timed(f"run {file} --json", Path(folder, "store"))
        requests = [each for job in json.loads(printed)["jobs"] for each in RawJob(Path(job["raw"])).requests]
    return seconds - sum(each.ended_ns - each.started_ns for each in requests) / 1e9


def _timed(command: str, store: Path, codes: tuple[int, ...] = (0,)) -> tuple[float, str]:
    # A job that other processes disturbed would otherwise be measured again, and not be cached.
    env = os.environ | {"EXECUBENCH_STORE": str(store), "EXECUBENCH_REUSE_CONTENDED": "1"}
    started = time.perf_counter()
    words = [sys.executable, "-m", "execubench", *command.split()]
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=3600, check=False)
    if done.returncode not in codes:
        sys.exit(f"`execubench {command}` exited with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - started, done.stdout
