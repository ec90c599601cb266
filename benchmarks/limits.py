"""How long it takes to refuse each of the tests' oversized inputs, and how much memory."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

from execubench.common.files import MIB

MAX_SECONDS = 5
MAX_MIB = 500
TIMEOUT_S = 120


def main() -> bool:
    is_met = True
    for name, write in import_module("tests.support.oversized").CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            arguments, words = write(Path(folder))
            seconds, peak_mib, said = _measure(list(map(str, arguments)), folder)
        is_met &= words in said and seconds < MAX_SECONDS and peak_mib < MAX_MIB
        print(f"  {name}: {seconds:.1f} s, {peak_mib:.0f} MiB" + ("" if words in said else f", but it said {said!r}"))
    return is_met


def _measure(arguments: list[str], folder: str) -> tuple[float, float, str]:
    """Return a command's time, the highest memory of all its processes together, and its errors."""
    command = [sys.executable, "-m", "execubench", *arguments]
    started = time.monotonic()
    peak = 0
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and time.monotonic() - started < TIMEOUT_S:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.02)
        seconds = time.monotonic() - started
        with suppress(psutil.NoSuchProcess):
            process.kill()
        return seconds, peak / MIB, process.communicate()[1]
