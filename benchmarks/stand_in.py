"""Runs a benchmark in the namespace of the tests' stand-in phone."""

import subprocess
import sys

TIMEOUT_S = 4 * 3600


def with_stand_in(module: str) -> bool:
    command = [sys.executable, "-m", "tests.stand_in", sys.executable, "-m", module]
    return subprocess.run(command, timeout=TIMEOUT_S, check=False).returncode == 0
