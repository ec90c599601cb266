"""How long it takes to do nothing: a `run` whose jobs are all cached, and the planning of the v1 grid."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from execubench.common.child import child

RUNS = 5
PRIVATE_S = 15
RUNNING_S = 5
PLANNING_S = 2
RUN = ["execubench", "run"]
BUDGET = ["execubench", "budget"]
EMPTY = [f"{__package__}.empty_flow"]


def main() -> bool:
    with tempfile.TemporaryDirectory() as store:
        os.environ["EXECUBENCH_STORE"] = store
        _seconds(RUN)
        planning_s = median(_seconds(BUDGET) for _ in range(RUNS))
        met = [_check("planning the v1 grid", planning_s, PLANNING_S), _cached("with a private server", PRIVATE_S)]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        arguments = ["ui", "--port", port, "--scan-cron", "off"]
        with child(Path(sys.executable), "execubench", arguments, stdout=subprocess.PIPE) as ui:
            assert ui.stdout and b"http" in ui.stdout.readline()
            time.sleep(10)  # Its worker is still starting.
            met.append(_cached("with a running server", RUNNING_S))
        del os.environ["EXECUBENCH_STORE"]
    return all(met)


def _cached(name: str, target_s: float) -> bool:
    ours, empty = map(median, zip(*((_seconds(RUN), _seconds(EMPTY)) for _ in range(RUNS)), strict=True))
    return _check(f"{name}, {ours / empty:.2f} times an empty flow's {empty:.1f} s", ours, target_s)


def _check(name: str, seconds: float, target_s: float) -> bool:
    print(f"  {name}: {seconds:.1f} s, target {target_s} s: {'met' if seconds < target_s else 'MISSED'}", flush=True)
    return seconds < target_s


def _seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True, timeout=3600)
    return time.perf_counter() - started
