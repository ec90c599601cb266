"""How long it takes to do nothing: a `run` whose jobs are all cached, and the planning of the v1 grid."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from execubench.environments.child import child

RUNS = 3
PRIVATE_S, RUNNING_S, PLANNING_S = 15, 5, 2


def main() -> bool:
    with tempfile.TemporaryDirectory() as store:
        os.environ["EXECUBENCH_STORE"] = store
        _seconds("run")
        met = [_check("planning the v1 grid", "budget", PLANNING_S), _check("with a private server", "run", PRIVATE_S)]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        arguments = ["ui", "--port", port, "--scan-cron", "off"]
        with child(Path(sys.executable), "execubench", arguments, stdout=subprocess.PIPE) as ui:
            assert ui.stdout and b"http" in ui.stdout.readline()
            time.sleep(10)  # Its worker is still starting.
            met.append(_check("with a running server", "run", RUNNING_S))
        del os.environ["EXECUBENCH_STORE"]
    return all(met)


def _check(name: str, command: str, target_s: float) -> bool:
    seconds = median(_seconds(command) for _ in range(RUNS))
    print(f"  {name}: {seconds:.1f} s, target {target_s} s: {'met' if seconds < target_s else 'MISSED'}", flush=True)
    return seconds < target_s


def _seconds(command: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "execubench", command], check=True, capture_output=True, timeout=3600)
    return time.perf_counter() - started
