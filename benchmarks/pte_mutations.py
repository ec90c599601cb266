"""Damaged copies of valid files must each give a result or a clear error, quickly and in little memory."""

import json
import random
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from execubench.common.files import MIB
from execubench.errors import ExecubenchError
from execubench.inspection.describe import describe
from execubench.inspection.facts import inspect_file

CASES = 10_000
TARGET_S = 1
TARGET_MIB = 16
FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
EXTREMES = (0, 1, 4, 2**15, 2**16 - 1, 2**20, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1, 2**63 - 1, 2**64 - 1)


@dataclass(frozen=True)
class Outcome:
    kind: str
    """``result``, ``error``, or what was raised instead."""
    seconds: float
    allocated_bytes: int


def mutate(data: bytes, rng: random.Random) -> bytes:
    """Cut the file, or change it in up to eight places, mostly near its start, where the tables are."""
    if rng.random() < 0.15:
        return data[: rng.randrange(rng.choice((64, len(data))))]
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 8))):
        at = rng.randrange(min(rng.choice((64, 2048, len(data) // 4, len(data))), len(data)))
        match rng.randrange(4):
            case 0:
                changed[at] ^= 1 << rng.randrange(8)
            case 1:
                changed[at] = rng.randrange(256)
            case 2:
                value = rng.choice(EXTREMES)
                word = value.to_bytes(8 if value >> 32 else 4, "little")
                changed[at - at % 4 : at - at % 4 + len(word)] = word
            case 3:
                start = rng.randrange(len(data))
                piece = data[start : start + rng.randrange(1, 64)]
                changed[at : at + len(piece)] = piece
    return bytes(changed)


def outcomes(cases: int, seed: int) -> Iterator[Outcome]:
    rng = random.Random(seed)
    originals = [path.read_bytes() for path in sorted(FIXTURES.rglob("*.pt[ed]"))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "damaged.pte")
        for case in range(cases):
            path.write_bytes(mutate(originals[case % len(originals)], rng))
            tracemalloc.start()
            started = time.perf_counter()
            kind = _attempt(path)
            seconds = time.perf_counter() - started
            (_, allocated) = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            yield Outcome(kind, seconds, allocated)


def _attempt(path: Path) -> str:
    try:
        found = inspect_file(str(path))
        json.dumps(found, allow_nan=False)
        describe(found)
    except ExecubenchError:
        return "error"
    except Exception as error:  # noqa: BLE001 (these are what is being counted)
        return repr(error)
    parts = found["bytes"].values()
    return "result" if min(parts) >= 0 and sum(parts) == path.stat().st_size else "bytes that don't add up"


def main() -> bool:
    found = list(outcomes(CASES, seed=0))
    kinds = [outcome.kind for outcome in found]
    crashes = [kind for kind in kinds if kind not in ("result", "error")]
    slowest = max(each.seconds for each in found)
    largest = max(each.allocated_bytes for each in found) / MIB
    met = not crashes and slowest < TARGET_S and largest < TARGET_MIB
    print(f"  {CASES:,} cases: {kinds.count('result'):,} results, {kinds.count('error'):,} clear errors")
    print(
        f"  {len(crashes)} crashes, slowest {slowest:.2f} s, most allocated {largest:.1f} MiB; "
        f"target 0, {TARGET_S} s and {TARGET_MIB} MiB: {'met' if met else 'MISSED'}"
    )
    for crash in sorted(set(crashes)):
        print(f"    {crash}")
    return met
