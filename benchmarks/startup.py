"""How long `execubench --help` takes, beside an interpreter that does nothing."""

import subprocess
import sys
import time
from statistics import median

RUNS = 15
TARGET_S = 0.3


def _seconds(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, timeout=60)
    return time.perf_counter() - started


def main() -> bool:
    pairs = [(_seconds("-m", "execubench", "--help"), _seconds("-c", "pass")) for _ in range(RUNS)]
    ours, bare = (median(times) for times in zip(*pairs, strict=True))
    verdict = "met" if ours < TARGET_S else "MISSED"
    print(f"  --help: {ours:.3f} s, {ours / bare:.1f} times an empty interpreter; target {TARGET_S} s: {verdict}")
    return bool(ours < TARGET_S)
