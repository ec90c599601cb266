"""What a plan is likely to cost. It needs no model file, no dataset and no AWS call."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from execubench.devicefarm.budget import cost
from execubench.devicefarm.budget.cost import History
from execubench.devices.phones import DOLLARS_PER_MINUTE, FarmPhone, farm_phones
from execubench.devices.registry import kind_of
from execubench.models.inventory.pins import pin_named
from execubench.plans.assembly import tracks_of
from execubench.plans.sharing import AUDIT_ROWS
from execubench.schemas.plan import Plan, WorkloadEntry
from execubench.schemas.protocol import Procedure
from execubench.store.base import Store, one_listing
from execubench.workloads import fingerprint
from execubench.workloads.registry import find_workload, recorded_name

ASSUMPTIONS = (
    f"A generation takes {cost.GENERATION_S} s, or three times that on a mid-range phone, unless the store has "
    f"measured it. A job has {cost.USABLE_S / 60:g} usable minutes and {cost.RUN_OVERHEAD_MINUTES} of overhead; "
    f"{cost.RETRY_SHARE:.0%} is added for retries. Unmetered: ${cost.SLOT_DOLLARS} for a slot's month, kept busy."
)
METERED = f" Metered: ${DOLLARS_PER_MINUTE} a minute."
SHARING_ASSUMPTIONS = (
    "The total assumes that all phones have one fingerprint for each model, which no real phone has shown yet: "
    "`execubench run p1 --track fingerprints` tests that. The quickest phone then runs the quality rows, and each "
    f"other repeats {AUDIT_ROWS} rows of each workload in a job of its own. A fingerprint counts as "
    f"{fingerprint.REQUESTS} generations, and joins a job of its model's other work if there is one. A local device "
    "is not counted on. A phone with a fingerprint of its own shares no scores, and runs all its rows."
)
FINGERPRINTS = "fingerprints"


@dataclass(frozen=True)
class _Work:
    """One replicate of one workload, of one model on one phone."""

    track: int
    """Its place among the plan's tracks."""
    plan: Plan
    model: str
    phone: FarmPhone
    entry: WorkloadEntry
    replicate: int
    seconds: float
    measured: bool
    needs_a_run: bool = True
    """False for work that joins another track's run."""

    @property
    def is_shareable(self) -> bool:
        workload = find_workload(self.entry.name)
        is_single = (self.entry.replicates or self.plan.replicates) == 1
        return workload.scores_answers and workload.modality == "text" and is_single


def estimate(plan: Plan, store: Store) -> dict[str, Any]:
    names = [track.name for track, _ in tracks_of(plan)]
    with one_listing():
        works = list(_works(plan, store))
    assumptions = ASSUMPTIONS + (METERED if plan.farm.billing == "metered" else "")
    about: dict[str, Any] = {"ceiling": plan.max_device_minutes, "assumptions": assumptions}
    if plan.share_quality:
        works += _fingerprints(works, track=len(names))
        names.append(FINGERPRINTS)
        about |= {"assumptions": f"{assumptions} {SHARING_ASSUMPTIONS}", "if_no_class_holds": _figures(works)}
        works = list(_shared(works))
    tracks = [
        {"name": name, **_figures([each for each in works if each.track == track])} for track, name in enumerate(names)
    ]
    return {**_figures(works), "tracks": tracks, **about}


def _works(plan: Plan, store: Store) -> Iterator[_Work]:
    history = cache(History(store).generation_seconds)

    @cache
    def name_of(model: str) -> str:
        pin = pin_named(model, store.root)
        return Path(pin.file).stem if pin else Path(model).name.removesuffix(".pte")

    for number, (track, own) in enumerate(tracks_of(plan)):
        counts = [find_workload(entry.name).nominal_generations(entry) for entry in own.workloads]
        assume = track.assume
        scale = assume.generations / sum(counts) if assume and assume.generations else 1
        assumed_s = 60 * assume.minutes / sum(counts) if assume and assume.minutes else cost.GENERATION_S
        phones = [phone for name in own.devices if kind_of(name) == "farm" for phone in farm_phones(name)]
        for model, phone in ((entry.model, phone) for entry in own.models for phone in phones):
            measured_s = history(name_of(model), phone)
            for entry, count in zip(own.workloads, counts, strict=True):
                name = recorded_name(entry.name).partition(":")[0]
                seconds = scale * count * measured_s.get(name, assumed_s * phone.slowness)
                if fixed_s := find_workload(entry.name).fixed_seconds(entry):
                    seconds = cost.sustained_seconds(fixed_s)
                for replicate in range(entry.replicates or own.replicates):
                    yield _Work(number, own, model, phone, entry, replicate, seconds, name in measured_s)


def _fingerprints(works: Sequence[_Work], track: int) -> list[_Work]:
    """Return a fingerprint for each model on each phone that may share with another."""
    members = defaultdict[str, dict[FarmPhone, _Work]](dict)
    for work in (each for each in works if each.is_shareable):
        members[work.model].setdefault(work.phone, work)
    with_other_work = {(work.model, work.phone) for work in works if not work.is_shareable}
    return [
        replace(
            work,
            track=track,
            entry=WorkloadEntry(name=fingerprint.NAME),
            seconds=fingerprint.REQUESTS * cost.GENERATION_S * phone.slowness,
            measured=False,
            needs_a_run=(model, phone) not in with_other_work,
        )
        for model, phones in members.items()
        for phone, work in phones.items()
        if len(phones) > 1
    ]


def _shared(works: Sequence[_Work]) -> Iterator[_Work]:
    """Yield the work as it is if all phones form one class."""
    yield from (work for work in works if not work.is_shareable)
    sources = defaultdict[str, list[_Work]](list)
    shareable = (work for work in works if work.is_shareable)
    for work in sorted(shareable, key=lambda each: (each.phone.slowness, -_rows(each))):
        if any(_covers(source, work) for source in sources[work.model]):
            yield replace(work, seconds=work.seconds * min(AUDIT_ROWS / _rows(work), 1))
        else:
            sources[work.model].append(work)
            yield work


def _rows(work: _Work) -> int:
    return find_workload(work.entry.name).nominal_rows(work.entry)


def _procedure(work: _Work) -> dict[str, Any]:
    return work.plan.protocol.differences(Procedure)


def _covers(source: _Work, work: _Work) -> bool:
    """Say whether another phone's work has all of this one's rows. A smaller suite is the start of a larger."""
    if source.phone == work.phone or _procedure(source) != _procedure(work):
        return False
    theirs, own = (each.entry.model_dump(exclude={"name", "rows"}) for each in (source, work))
    has_the_part = source.entry.name in (work.entry.name, work.entry.name.partition(":")[0])
    return theirs == own and has_the_part and (source.entry.rows or math.inf) >= (work.entry.rows or math.inf)


def _figures(works: Sequence[_Work]) -> dict[str, Any]:
    by_run = defaultdict(list)
    by_cell = defaultdict[object, bool](bool)
    for work in works:
        by_run[work.track, work.model, work.phone, work.replicate].append(work)
        by_cell[work.track, work.model, work.phone] |= work.measured
    work_s = 0.0
    runs = 0
    for group in by_run.values():
        limit_s = 60 * (group[0].plan.protocol.killed_after_minutes or math.inf)
        seconds = min(sum(each.seconds for each in group), limit_s)
        work_s += seconds
        runs += cost.runs_needed(seconds) if group[0].needs_a_run else 0
    minutes = cost.likely_minutes(work_s / 60, runs)
    measured = sum(by_cell.values())
    is_metered = all(work.plan.farm.billing == "metered" for work in works)
    rates = "measured" if measured == len(by_cell) else f"{measured} of {len(by_cell)} measured"
    return {
        "work_minutes": round(work_s / 60, 1),
        "jobs": runs,
        "device_minutes": minutes,
        "metered_usd": round(minutes * DOLLARS_PER_MINUTE, 2) if is_metered else None,
        "unmetered_usd": cost.SLOT_DOLLARS * math.ceil(minutes / cost.SLOT_MINUTES),
        "rates": rates if measured else "assumed",
    }
