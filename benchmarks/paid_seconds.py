"""The paid seconds that execubench's own work takes on a test host, in a rehearsal on the built-in engine."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .stand_in import with_stand_in

TARGET_S = 15
TINY = Path(__file__).parents[1] / "tests/fixtures/tiny_llm/tiny.pte"


def main() -> bool:
    from execubench.devicefarm.package.libraries import libraries_zip
    from execubench.devicefarm.rehearsal.host import find_python

    # The stand-in's namespace has no network.
    libraries_zip(native=find_python() is None, simulators=False)
    return with_stand_in(__name__)


def _measure() -> bool:
    with tempfile.TemporaryDirectory() as store:
        work = ["--model", str(TINY), "--workload", "smoke", "--rows", "3", "--store", store, "--debug"]
        command = [sys.executable, "-m", "execubench", "devicefarm", "rehearse", "--on", "adb", *work]
        said = subprocess.run(command, capture_output=True, text=True, timeout=1800, check=True).stderr
        (report,) = Path(store, "pulls").glob("*.json")
        seconds = {"unpacking": float(re.findall(r"Unpacked the test package in ([\d.]+) s", said)[0])}
        seconds |= json.loads(report.read_text())["own_seconds"]
    parts = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())
    total = sum(seconds.values())
    print(f"  {total:.1f} s a job ({parts}), target {TARGET_S} s: {'met' if total < TARGET_S else 'MISSED'}")
    return total < TARGET_S


if __name__ == "__main__":
    raise SystemExit(not _measure())
