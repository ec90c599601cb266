"""Whether a model's memory fits a phone. docs/devices.md gives the grounds for each figure."""

import math
from dataclasses import dataclass
from typing import Literal

from execubench.common.files import MIB
from execubench.devices.phones import Phone

Verdict = Literal["fits", "tight", "does not fit", "unknown"]

# ExecuServe adds this much for itself, and refuses to load a model above this share of MemTotal.
APP_BYTES = 300 * MIB
BUDGET_PERCENT = 65
# The least share of MemTotal that was available on idle phones with up to so many GiB of it.
AVAILABLE_PERCENT = {4: 26, 6: 44, 8: 48, math.inf: 50}
# Samsung's and Xiaomi's memory guards have killed an app at this PSS. Other phones have run larger ones.
GUARD_BYTES = 6 * 10**9

FORMULA = (
    f"needed = peak + {APP_BYTES // MIB} MiB; budget = {BUDGET_PERCENT}% of MemTotal; "
    f"tight above min(an idle phone's available memory, {GUARD_BYTES / 10**9:g} GB), where that is "
    f"{min(AVAILABLE_PERCENT.values())} to {max(AVAILABLE_PERCENT.values())}% of MemTotal, by its size"
)


@dataclass(frozen=True)
class Fit:
    verdict: Verdict
    needed_bytes: int
    """With the app's own share. Only a lower bound where the peak is unknown."""
    budget_bytes: int | None
    """None where the phone's MemTotal is unknown."""
    tight_above_bytes: int | None
    formula: str
    reason: str


def fit(peak_bytes: int | None, lower_bound_bytes: int, phone: Phone) -> Fit:
    """Judge a predicted peak. A lower bound alone can rule a model out, but never in."""
    needed = max(peak_bytes or 0, lower_bound_bytes) + APP_BYTES
    if phone.mem_total_bytes is None:
        reason = f"The record of the {phone.name} has no MemTotal: build it again with a meminfo dump."
        return Fit("unknown", needed, None, None, FORMULA, reason)
    budget = phone.mem_total_bytes * BUDGET_PERCENT // 100
    available = next(percent for gib, percent in AVAILABLE_PERCENT.items() if phone.mem_total_bytes <= gib * 2**30)
    tight_above = min(phone.mem_total_bytes * available // 100, GUARD_BYTES)
    verdict, finding = _judge(needed, budget, tight_above, peak_known=peak_bytes is not None)
    amount = _mib(needed) if peak_bytes is not None else f"at least {_mib(needed)}"
    reason = (
        f"With {_mib(APP_BYTES)} for the app it needs {amount} of the {phone.name}'s {_mib(budget)} budget{finding}."
    )
    return Fit(verdict, needed, budget, tight_above, FORMULA, reason)


def _judge(needed: int, budget: int, tight_above: int, peak_known: bool) -> tuple[Verdict, str]:
    if needed > budget:
        return "does not fit", f", which is {BUDGET_PERCENT}% of MemTotal, the limit that ExecuServe sets for a load"
    if not peak_known:
        return "unknown", ", and only a run can show how much more"
    if needed > GUARD_BYTES:
        return "tight", f", and some makers' memory guards kill an app at {GUARD_BYTES / 10**9:g} GB"
    if needed > tight_above:
        return "tight", f", and an idle phone may have no more than {_mib(tight_above)} available"
    return "fits", ""


def _mib(size: int) -> str:
    return f"{size / MIB:,.0f} MiB"
