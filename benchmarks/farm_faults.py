"""Kills the flow or drops a request at seeded points of a paid plan, resumes, and counts the harm."""

import subprocess
import sys

TRIALS = 500


def main() -> bool:
    code = f"from tests.support.farm_faults import main; main({TRIALS})"
    return subprocess.run([sys.executable, "-c", code], timeout=4 * 3600, check=False).returncode == 0
