"""How often real comparisons decide, and how often wrongly, in both designs. The designs alternate."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from execubench.compare.arms import arm_plan
from execubench.compare.planning import PlannedComparison, plan_sweep
from execubench.devices.host import Host
from execubench.harness.pairs import launches_in, run_comparison
from execubench.harness.ratios import decide, log_ratios, paired_times
from execubench.models.resolve import resolve_model
from execubench.plans.targets import find_targets
from execubench.schemas.comparison import ComparePlan

from .models import convolutions

DESIGNS = ("turns", "launches")
MARGIN = 0.02
SAME = 100
HEAVIER = 30
MIN_UNCHANGED = 90
MAX_FALSE = 2
MIN_FOUND = 29


@dataclass
class Tally:
    verdicts: Counter[str] = field(default_factory=Counter)
    logs: list[float] = field(default_factory=list)
    seconds: float = 0

    def add(self, planned: PlannedComparison) -> None:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "comparison")
            run_comparison(planned.spec, folder, planned.setups, Host())
            pairs = paired_times(launches_in(folder, "a"), launches_in(folder, "b"))
        self.seconds += time.monotonic() - started
        self.verdicts[decide(pairs, planned.spec.design).verdict] += 1
        self.logs += log_ratios(pairs)

    def __str__(self) -> str:
        count = self.verdicts.total()
        return (
            f"{dict(self.verdicts)}; {len(self.logs) / count:.1f} pairs and {self.seconds / count:.1f} s each; "
            f"ratio {math.exp(fmean(self.logs)):.3f}; standard deviation of a pair's log ratio {stdev(self.logs):.3f}"
        )


def main() -> bool:
    base = convolutions(10)
    same = tallies("itself", partial(planned_comparison, base, base, threads=1), SAME)
    heavier = tallies("a tenth more work", partial(planned_comparison, base, convolutions(11), threads=1), HEAVIER)
    print(f"  targets in turns: {MIN_UNCHANGED} unchanged, at most {MAX_FALSE} false, and {MIN_FOUND} slower")
    is_right = same["unchanged"] >= MIN_UNCHANGED and same["faster"] + same["slower"] <= MAX_FALSE
    return is_right and heavier["slower"] >= MIN_FOUND


def tallies(against: str, plan: Callable[..., PlannedComparison], count: int) -> Counter[str]:
    """Print the figures of so many comparisons in each design, and return the verdicts of those in turns."""
    planned = {design: plan(design=design) for design in DESIGNS}
    found = {design: Tally() for design in DESIGNS}
    for _ in range(count):
        for design in DESIGNS:
            found[design].add(planned[design])
    for design, tally in found.items():
        print(f"  {count} against {against}, {design}: {tally}", flush=True)
    return found["turns"].verdicts


def planned_comparison(a: Path, b: Path, **settings: Any) -> PlannedComparison:
    arms = {"a": {"model": str(a)}, "b": {"model": str(b)}}
    plan = ComparePlan.model_validate({**arms, "models": str(a), "margin": MARGIN, "workloads": [], **settings})
    (target,) = find_targets("host", arm_plan(plan, plan.a))
    (planned,) = plan_sweep(plan, [(target, target)], lambda entry: resolve_model(entry, None), None)
    assert isinstance(planned, PlannedComparison), planned
    return planned
