"""How soon and how well `compare run` decides with its defaults: the default model against itself, and a deeper one."""

import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from execubench import api
from execubench.common.locations import cache_dir
from execubench.models.export import ensure_export
from execubench.schemas.comparison import ComparisonRow
from execubench.schemas.export_report import Recipe

from .models import EXPORT_TIMEOUT_S, SMOL_135M, checkpoint_of, compact, run_in_runtime

COMPARISONS = 20
MIN_UNCHANGED = 18
MAX_REQUESTS = 160
MIN_SLOWER = 19
MAX_BIAS = 0.02
WINDOW = 8192
# On top of 30, and of a last matrix that is worth eight more in decode.
ADDED_LAYERS = 4
# One comparison in whole requests follows so many in short turns, so that both meet the same machine.
WHOLE_EVERY = 4
WHOLE_REQUESTS = {"turn_steps": 64, "looks": 4}


@dataclass(frozen=True)
class Timed:
    row: ComparisonRow
    seconds: float
    exit_code: int


def main() -> bool:
    base = compact(SMOL_135M, "8da4w", WINDOW)
    deeper = _deeper()
    same, heavier, whole = [], [], []
    for number in range(COMPARISONS):
        same.append(_compared(base, base))
        heavier.append(_compared(base, deeper))
        if number % WHOLE_EVERY == 0:
            whole.append(_compared(base, deeper, **WHOLE_REQUESTS))
    request_s = median(each.row.a.median_ms or 0 for each in whole if each.row.a) / 1000
    requests = median(each.seconds for each in same) / request_s
    print(f"  a whole request: {request_s:.3f} s")
    print(f"  against itself: {_tally(same)}, which is {requests:.0f} whole requests (target: {MAX_REQUESTS})")
    print(f"  against {ADDED_LAYERS} more layers: {_tally(heavier)}")
    for stage in ("prefill", "decode", "time"):
        ratios = [_ratio(each, stage) for each in (heavier, whole)]
        print(f"  {stage}: {ratios[0]:.3f} in short turns, {ratios[1]:.3f} in whole requests")
    bias = abs(_ratio(heavier, "time") / _ratio(whole, "time") - 1)
    unchanged = sum(each.row.verdict == "unchanged" and not each.exit_code for each in same)
    is_never_worse = all(gate.verdict != "worse" for each in same for gate in each.row.gates)
    is_found = sum(each.row.verdict == "slower" for each in heavier) >= MIN_SLOWER and bias <= MAX_BIAS
    return unchanged >= MIN_UNCHANGED and is_never_worse and requests <= MAX_REQUESTS and is_found


def _deeper() -> Path:
    """Export the default model with more layers. It gives the same answers, for about a tenth more work."""
    folder = cache_dir("benchmarks", f"SmolLM2-135M-and-{ADDED_LAYERS}-layers")
    if not (folder / "model.safetensors").exists():
        arguments = (str(ADDED_LAYERS), checkpoint_of(SMOL_135M), folder)
        run_in_runtime("deeper_checkpoint", *arguments, timeout_s=EXPORT_TIMEOUT_S)
    return ensure_export(str(folder), Recipe(window=WINDOW))


def _compared(a: Path, b: Path, **flags: Any) -> Timed:
    """Time all that a user waits for: planning, Prefect, the scores, the launches and the report."""
    with tempfile.TemporaryDirectory() as store:
        started = time.monotonic()
        result = api.compare(a, b, store=store, **flags)
        timed = Timed(result.results.models[0], time.monotonic() - started, result.exit_code)
    print(f"    {timed.row.verdict} after {timed.row.pairs} pairs and {timed.seconds:.1f} s", flush=True)
    return timed


def _tally(found: list[Timed]) -> str:
    verdicts = Counter(f"{each.row.verdict} with exit code {each.exit_code}" for each in found)
    pairs = median(each.row.pairs or 0 for each in found)
    return f"{dict(verdicts)}; a median of {pairs:g} pairs and {median(each.seconds for each in found):.1f} s"


def _ratio(found: list[Timed], stage: str) -> float:
    ratios = (each.row.stages.get(stage, each.row.ratio) for each in found)
    return geometric_mean(each.value for each in ratios if each)
