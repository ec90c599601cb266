"""Kills the flow or drops a request at seeded points of a paid plan, resumes, and counts the harm."""

import subprocess
import sys

TRIALS = 200


def main() -> bool:
    return (
        subprocess.run(
            [sys.executable, "-m", "tests.farm_faults", str(TRIALS)], timeout=4 * 3600, check=False
        ).returncode
        == 0
    )
