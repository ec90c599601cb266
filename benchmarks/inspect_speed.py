"""`execubench inspect` beside ExecuTorch's deserializer, as whole processes, on files of 100 and 650 MB."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from execubench.common.files import MIB
from execubench.environments import ensure_runtime

from .models import SMOL_135M, compact

RUNS = 5
TARGET_RATIO = 20
TARGET_MIB = 80
NOISE_MIB = 1
DESERIALIZE = """
import sys
from executorch.exir._serialize._program import deserialize_pte_binary
print(deserialize_pte_binary(open(sys.argv[1], "rb").read()).program.execution_plan[0].non_const_buffer_sizes)
"""
# A child's peak starts at its parent's size, so a small process stands between it and this one.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, timeout=300)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Cost:
    seconds: float
    mib: float


def _cost(*command: str | Path) -> Cost:
    done = subprocess.run([sys.executable, "-S", "-c", MEASURE, *command], check=True, capture_output=True, timeout=330)
    seconds, rss = map(float, done.stdout.split())
    return Cost(seconds, rss * RSS_UNIT / MIB)


def _inspect(pte: Path) -> Cost:
    return _cost(sys.executable, "-m", "execubench", "inspect", pte)


def _typical(costs: list[Cost]) -> Cost:
    return Cost(median(cost.seconds for cost in costs), max(cost.mib for cost in costs))


def _verdict(text: str, met: bool) -> bool:
    print(f"  {text}: {'met' if met else 'MISSED'}")
    return met


def main() -> bool:
    small = compact(SMOL_135M, "8da4w", 8192)
    large = compact(SMOL_135M, "fp32", 2048)
    python = ensure_runtime().python
    rounds = [(_inspect(small), _cost(python, "-I", "-c", DESERIALIZE, small), _inspect(large)) for _ in range(RUNS)]
    ours, theirs, ours_large = (_typical(list(costs)) for costs in zip(*rounds, strict=True))
    for name, pte, cost in (("inspect", small, ours), ("deserializer", small, theirs), ("inspect", large, ours_large)):
        print(f"  {name}, {pte.stat().st_size / 1e6:.0f} MB: {cost.seconds:.2f} s, {cost.mib:.1f} MiB")
    ratio = theirs.seconds / ours.seconds
    more = ours_large.mib - ours.mib
    met = [
        _verdict(f"{ratio:.0f} times faster; target {TARGET_RATIO}", ratio >= TARGET_RATIO),
        _verdict(f"{ours.mib:.1f} MiB; target under {TARGET_MIB}", ours.mib < TARGET_MIB),
        _verdict(f"{more:+.1f} MiB for the larger file; target none, within {NOISE_MIB}", more <= NOISE_MIB),
    ]
    return all(met)
