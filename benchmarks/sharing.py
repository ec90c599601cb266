"""Rehearses `share_quality` with three emulated Arm phones, of which one goes wrong, and this machine."""

import subprocess
import sys

from .stand_in import TIMEOUT_S


def main() -> bool:
    command = [sys.executable, "-m", "tests.support.rehearsed_sharing"]
    return subprocess.run(command, timeout=TIMEOUT_S, check=False).returncode == 0
