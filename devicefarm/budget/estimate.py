"""What a plan is likely to cost. It needs no model file, no dataset and no AWS call."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from execubench.devicefarm.budget import cost
from execubench.devicefarm.budget.history import History
from execubench.devices.farm import FarmPhone, farm_phones
from execubench.devices.registry import kind_of
from execubench.models.inventory.pins import pin_named
from execubench.plans.tracks import tracks_of
from execubench.schemas.plan import Plan, Track
from execubench.store.base import Store
from execubench.workloads.registry import find_workload, recorded_name

ASSUMPTIONS = (
    f"A generation takes {cost.GENERATION_S} s, or three times that on a mid-range phone, unless the store has "
    f"measured it. A job has {cost.USABLE_S / 60:g} usable minutes and {cost.RUN_OVERHEAD_MINUTES} of overhead; "
    f"{cost.RETRY_SHARE:.0%} is added for retries. Metered: ${cost.DOLLARS_PER_MINUTE} a minute. "
    f"Unmetered: ${cost.SLOT_DOLLARS} for a slot's month, kept busy."
)


@dataclass(frozen=True)
class _Estimate:
    """Of one model on one phone, in one track."""

    work_s: float
    runs: int
    measured: bool


def estimate(plan: Plan, store: Store) -> dict[str, Any]:
    history = History(store)

    @cache
    def name_of(model: str) -> str:
        pin = pin_named(model, store.root)
        return Path(pin.file).stem if pin else Path(model).name.removesuffix(".pte")

    @cache
    def measured_s(model: str, phone: FarmPhone) -> Mapping[str, float]:
        return history.generation_seconds(name_of(model), phone)

    tracks = [(track.name, _track_estimates(track, own, measured_s)) for track, own in tracks_of(plan)]
    total = _figures([each for _, estimates in tracks for each in estimates])
    listed = [{"name": name, **_figures(estimates)} for name, estimates in tracks]
    return {**total, "tracks": listed, "ceiling": plan.max_device_minutes, "assumptions": ASSUMPTIONS}


def _figures(estimates: Sequence[_Estimate]) -> dict[str, Any]:
    work_minutes = sum(each.work_s for each in estimates) / 60
    runs = sum(each.runs for each in estimates)
    minutes = cost.likely_minutes(work_minutes, runs)
    measured = sum(each.measured for each in estimates)
    rates = "measured" if measured == len(estimates) else f"{measured} of {len(estimates)} measured"
    return {
        "work_minutes": round(work_minutes, 1),
        "jobs": runs,
        "device_minutes": minutes,
        "metered_usd": round(minutes * cost.DOLLARS_PER_MINUTE, 2),
        "unmetered_usd": cost.SLOT_DOLLARS * math.ceil(minutes / cost.SLOT_MINUTES),
        "rates": rates if measured else "assumed",
    }


def _track_estimates(
    track: Track, plan: Plan, measured_s: Callable[[str, FarmPhone], Mapping[str, float]]
) -> list[_Estimate]:
    phones = [phone for name in plan.devices if kind_of(name) == "farm" for phone in farm_phones(name)]
    return [_estimate(track, plan, phone, measured_s(entry.model, phone)) for entry in plan.models for phone in phones]


def _estimate(track: Track, plan: Plan, phone: FarmPhone, measured_s: Mapping[str, float]) -> _Estimate:
    counts = [find_workload(entry.name).nominal_generations(entry) for entry in plan.workloads]
    assume = track.assume
    scale = assume.generations / sum(counts) if assume and assume.generations else 1
    assumed_s = 60 * assume.minutes / sum(counts) if assume and assume.minutes else cost.GENERATION_S
    names = [recorded_name(entry.name).partition(":")[0] for entry in plan.workloads]
    by_replicate = defaultdict[int, float](float)  # Each has runs of its own.
    for entry, name, count in zip(plan.workloads, names, counts, strict=True):
        for replicate in range(entry.replicates or plan.replicates):
            by_replicate[replicate] += scale * count * measured_s.get(name, assumed_s * phone.slowness)
    limit_s = 60 * (plan.protocol.killed_after_minutes or math.inf)
    seconds = [min(each, limit_s) for each in by_replicate.values()]
    return _Estimate(sum(seconds), sum(map(cost.runs_needed, seconds)), any(name in measured_s for name in names))
