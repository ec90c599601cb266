"""How often real comparisons decide, and how often wrongly, on a small net with a narrow margin."""

import math
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from execubench.compare.arms import arm_plan
from execubench.compare.planning import PlannedComparison, plan_sweep
from execubench.devices.host import Host
from execubench.harness.pairs import launches_in, run_comparison
from execubench.harness.ratios import decide, log_ratios, paired_times
from execubench.models.resolve import resolve_model
from execubench.plans.targets import find_targets
from execubench.schemas.comparison import ComparePlan

from .models import convolutions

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
    same = tally("itself", planned_comparison(base, base), SAME)
    heavier = tally("a tenth more work", planned_comparison(base, convolutions(11)), HEAVIER)
    print(f"  targets: {MIN_UNCHANGED} unchanged, at most {MAX_FALSE} false, and {MIN_FOUND} slower")
    is_right = same["unchanged"] >= MIN_UNCHANGED and same["faster"] + same["slower"] <= MAX_FALSE
    return is_right and heavier["slower"] >= MIN_FOUND


def tally(against: str, planned: PlannedComparison, count: int) -> Counter[str]:
    """Print the figures of so many comparisons, and return their verdicts."""
    found = Tally()
    for _ in range(count):
        found.add(planned)
    print(f"  {count} against {against}: {found}", flush=True)
    return found.verdicts


def planned_comparison(a: Path, b: Path) -> PlannedComparison:
    arms = {"a": {"model": str(a)}, "b": {"model": str(b)}}
    plan = ComparePlan.model_validate({**arms, "models": str(a), "margin": MARGIN, "threads": 1})
    (target,) = find_targets("host", arm_plan(plan, plan.a))
    (planned,) = plan_sweep(plan, [(target, target)], lambda entry: resolve_model(entry, None), None)
    assert isinstance(planned, PlannedComparison), planned
    return planned
