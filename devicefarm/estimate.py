"""What a plan is likely to cost. It needs no model file, no dataset and no AWS call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from execubench.devicefarm.booking import DOLLARS_PER_MINUTE
from execubench.devicefarm.rates import jobs_on
from execubench.devicefarm.sharding import USABLE_S
from execubench.devices.farm import FarmPhone, farm_phones
from execubench.devices.names import kind_of
from execubench.models.inventory import pin_named
from execubench.plans.tracks import tracks_of
from execubench.schemas.plan import Plan, Track
from execubench.store.local import Store
from execubench.workloads.registry import find_workload, recorded_name

GENERATION_S, OVERHEAD_MINUTES, RETRY_SHARE = 15, 8, 0.2
SLOT_DOLLARS, SLOT_MINUTES = 250, 30 * 24 * 60
ASSUMPTIONS = (
    f"A generation takes {GENERATION_S} s, or three times that on a mid-range phone, unless the store has measured it. "
    f"A job has {USABLE_S / 60:g} usable minutes and {OVERHEAD_MINUTES} of overhead; {RETRY_SHARE:.0%} is added for "
    f"retries. Metered: ${DOLLARS_PER_MINUTE} a minute. Unmetered: ${SLOT_DOLLARS} for a slot's month, kept busy."
)


@dataclass(frozen=True)
class _Cell:
    work_minutes: float
    jobs: int
    measured: bool


def estimate(plan: Plan, store: Store) -> dict[str, Any]:
    times = _MeasuredTimes(store)
    tracks = [(track.name, _cells(track, own, times)) for track, own in tracks_of(plan)]
    total = _figures([cell for _, cells in tracks for cell in cells])
    listed = [{"name": name, **_figures(cells)} for name, cells in tracks]
    return {**total, "tracks": listed, "ceiling": plan.max_device_minutes, "assumptions": ASSUMPTIONS}


def _figures(cells: Sequence[_Cell]) -> dict[str, Any]:
    work, jobs = sum(cell.work_minutes for cell in cells), sum(cell.jobs for cell in cells)
    minutes = math.ceil(round((work + jobs * OVERHEAD_MINUTES) * (1 + RETRY_SHARE), 6))
    measured = sum(cell.measured for cell in cells)
    return {
        "work_minutes": round(work, 1),
        "jobs": jobs,
        "device_minutes": minutes,
        "metered_usd": round(minutes * DOLLARS_PER_MINUTE, 2),
        "unmetered_usd": SLOT_DOLLARS * math.ceil(minutes / SLOT_MINUTES),
        "rates": "assumed"
        if not measured
        else "measured"
        if measured == len(cells)
        else f"{measured} of {len(cells)} measured",
    }


def _cells(track: Track, plan: Plan, times: "_MeasuredTimes") -> list[_Cell]:
    phones = [phone for name in plan.devices if kind_of(name) == "farm" for phone in farm_phones(name)]
    return [_cell(track, plan, phone, times.of(entry.model, phone)) for entry in plan.models for phone in phones]


def _cell(track: Track, plan: Plan, phone: FarmPhone, measured: dict[str, float]) -> _Cell:
    counts = [find_workload(entry.name).nominal_generations(entry) for entry in plan.workloads]
    generations = track.assume and track.assume.generations
    scale = generations / sum(counts) if generations else 1
    assumed_s = 60 * track.assume.minutes / sum(counts) if track.assume and track.assume.minutes else GENERATION_S
    names = [recorded_name(entry.name).partition(":")[0] for entry in plan.workloads]
    minutes = [
        scale * n * measured.get(name, assumed_s * phone.slowness) / 60 for name, n in zip(names, counts, strict=True)
    ]
    replicates = [entry.replicates or plan.replicates for entry in plan.workloads]
    # Each replicate has runs of its own.
    rounds = [
        sum(m for m, r in zip(minutes, replicates, strict=True) if r > number) for number in range(max(replicates))
    ]
    rounds = [min(each, plan.protocol.killed_after_minutes or each) for each in rounds]
    jobs = sum(math.ceil(round(60 * each / USABLE_S, 6)) for each in rounds)
    return _Cell(sum(rounds), jobs, any(name in measured for name in names))


class _MeasuredTimes:
    def __init__(self, store: Store) -> None:
        self._store, self.of, self._name = store, cache(self._of), cache(self._name_of)

    def _of(self, model: str, phone: FarmPhone) -> dict[str, float]:
        """Seconds for each generation, by workload. Loading and cooling are in them."""
        totals: dict[str, list[float]] = {}
        for raw in jobs_on(phone, self._name(model), self._store):
            job, (work, *_) = raw.job, raw.job.spec.workloads
            if job.ended and job.spec.model.name.casefold() == self._name(model).casefold():
                total = totals.setdefault(work.name, [0, 0])
                total[0] += (job.ended - job.started).total_seconds()
                total[1] += sum(request.phase == "measure" for request in raw.requests)
        return {name: seconds / count for name, (seconds, count) in totals.items() if count}

    def _name_of(self, model: str) -> str:
        pin = pin_named(model, self._store.root)
        return Path(pin.file).stem if pin else Path(model).name.removesuffix(".pte")
