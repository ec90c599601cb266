"""How often real comparisons are wrong: a build against itself, and against an export that does a fifth more work."""

import math
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean, median, stdev

from execubench.compare.launches import launches_in, paired_times
from execubench.compare.paired import decide, log_ratios
from execubench.compare.planning import Planned, arm_plan, plan_sweep
from execubench.devices.host import Host
from execubench.harness.comparison import run_comparison
from execubench.models.resolve import resolve_model
from execubench.plans.targets import find_targets
from execubench.schemas.comparison import Arm, ComparePlan
from execubench.schemas.plan import ModelEntry

from .models import convolutions

SAME, HEAVIER = 100, 30
MAX_FALSE, MIN_FOUND = 0.05, 0.8


def main() -> bool:
    base = convolutions(10)
    same, heavier = _tally("itself", base, base, SAME), _tally("a fifth more work", base, convolutions(12), HEAVIER)
    false, found = (same["faster"] + same["slower"]) / SAME, heavier["slower"] / HEAVIER
    print(f"  false verdicts {false:.0%}, target {MAX_FALSE:.0%}; slowdowns found {found:.0%}, target {MIN_FOUND:.0%}")
    return false <= MAX_FALSE and found >= MIN_FOUND


def _planned(a: Path, b: Path) -> Planned:
    arms = [Arm(runtime="1.6.0", model=str(each)) for each in (a, b)]
    plan = ComparePlan(a=arms[0], b=arms[1], models=[ModelEntry(model=str(a))], threads=1)
    (target,) = find_targets("host", arm_plan(plan, plan.a))
    (planned,) = plan_sweep(plan, [(target, target)], lambda entry: resolve_model(entry, None), None)
    assert isinstance(planned, Planned), planned
    return planned


def _tally(against: str, a: Path, b: Path, count: int) -> Counter[str]:
    planned, verdicts, logs, used = _planned(a, b), Counter[str](), [], []
    plain = {"the first pair": Counter[str](), "the pooled medians": Counter[str]()}
    for _ in range(count):
        with tempfile.TemporaryDirectory() as scratch:
            run_comparison(planned.spec, folder := Path(scratch, "comparison"), planned.kits, Host())
            pairs = paired_times(launches_in(folder, "a"), launches_in(folder, "b"))
        verdicts[decide(pairs, planned.spec.design).verdict] += 1
        logs += log_ratios(pairs)
        used.append(len(pairs))
        for tally, (x, y) in zip(plain.values(), [pairs[0], map(median, zip(*pairs, strict=True))], strict=True):
            tally["slower" if y / x > 1.05 else "faster" if y / x < 1 / 1.05 else "unchanged"] += 1
    print(f"  {count} against {against}: {dict(verdicts)}, in {fmean(used):.1f} pairs on average")
    print(f"    ratio {math.exp(fmean(logs)):.3f}; standard deviation of a pair's log ratio {stdev(logs):.3f}")
    for name, tally in plain.items():
        print(f"    a plain 5% threshold on {name}: {dict(tally)}", flush=True)
    return verdicts
