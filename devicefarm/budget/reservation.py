"""The runs that missing work needs, packed to fit Device Farm's time limit, and their worst case against a ceiling."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from execubench.common.text import slug
from execubench.compare.planning import PlannedComparison
from execubench.devicefarm.budget import cost
from execubench.devicefarm.budget.cost import (
    OVERRUN_MINUTES,
    History,
    run_opening_seconds,
    runs_needed,
    timeout_minutes,
)
from execubench.devices.phones import FarmPhone, price
from execubench.errors import ExecubenchError, GateError
from execubench.options import Option
from execubench.plans.jobs import PaidJob
from execubench.plans.units import WorkUnit
from execubench.schemas.farm import PaidRun, Shard
from execubench.schemas.job import JobSpec, ModelIdentity


@dataclass(frozen=True, eq=False)
class PricedUnit:
    """A unit of work with the seconds that each of its rows needs on its phone."""

    unit: WorkUnit
    phone: FarmPhone
    pieces: Sequence[dict[int, float]]
    """The seconds of each row by its position, in groups that should stay in one run."""
    models: Sequence[ModelIdentity] = ()
    launch_seconds: float = 0
    """Paid again in each run that takes a part of it."""
    killed_after_minutes: int | None = None


def priced(unit: WorkUnit, phone: FarmPhone, history: History) -> PricedUnit:
    if isinstance(unit, PaidJob):
        return _priced_job(unit, phone, history)
    if isinstance(unit, PlannedComparison):
        return _priced_comparison(unit, phone, history)
    return PricedUnit(unit, phone, [{0: cost.PROBE_S}])


def _priced_job(job: PaidJob, phone: FarmPhone, history: History) -> PricedUnit:
    spec = job.group.spec
    work = job.group.work
    rates = history.rates(spec.model, phone)
    timed = enumerate(cost.row_seconds(spec, work, rates))
    pieces = [dict(rows) for _, rows in groupby(timed, lambda each: work.rows[each[0]].id)]
    launch_s = cost.launch_seconds(spec, rates)
    return PricedUnit(job, phone, pieces, [spec.model], launch_s, spec.protocol.killed_after_minutes)


def _priced_comparison(planned: PlannedComparison, phone: FarmPhone, history: History) -> PricedUnit:
    """Allow a comparison time for every look, or as much as a run has if that covers the first.

    Both arms have to share a phone, so it is one piece.
    """

    def seconds(spec: JobSpec) -> float:
        rates = history.rates(spec.model, phone)
        return cost.launch_seconds(spec, rates) + sum(cost.row_seconds(spec, spec.workloads[0], rates))

    arms = planned.spec.arms
    looks = planned.spec.design.critical_t
    models = list({arm.launch.model.sha256: arm.launch.model for arm in arms}.values())
    pair_s = sum(seconds(arm.launch) for arm in arms)
    once_s = sum(seconds(spec) for arm in arms for spec in arm.jobs if spec is not arm.launch)
    first_look_s = once_s + min(looks) * pair_s
    last_look_s = once_s + max(looks) * pair_s
    room_s = cost.USABLE_S - cost.run_opening_seconds(models) - 1
    return PricedUnit(planned, phone, [{0: max(min(last_look_s, room_s), first_look_s)}], models)


@dataclass(frozen=True)
class Reservation:
    new: list[PaidRun]
    attached: list[PaidRun]
    """Open runs that already hold some of the work."""
    committed_minutes: float
    """Used or reserved by earlier attempts at this work, and by the rest of its campaign."""
    is_metered: bool

    @property
    def runs(self) -> list[PaidRun]:
        return self.attached + self.new

    @property
    def new_minutes(self) -> float:
        return sum(run.reserved_minutes for run in self.new)

    @property
    def unsent_minutes(self) -> float:
        """The most that going on can add to the bill."""
        return sum(run.reserved_minutes for run in self.runs if run.state == "reserved")


def checked_ceiling(ceiling: float | None) -> float | None:
    if ceiling is not None and not (math.isfinite(ceiling) and ceiling >= 0):
        raise ExecubenchError(f"Give {Option.MAX_DEVICE_MINUTES} a number of 0 or more, not {ceiling}.")
    return ceiling


def require_within(reservation: Reservation, ceiling: float | None) -> None:
    total = reservation.committed_minutes + reservation.new_minutes
    if not reservation.unsent_minutes or (checked_ceiling(ceiling) is not None and total <= (ceiling or 0)):
        return
    earlier = (
        f", on top of {reservation.committed_minutes:,.1f} used or reserved before"
        if reservation.committed_minutes
        else ""
    )
    limit = "No ceiling is set" if ceiling is None else f"The ceiling is {ceiling:,g}"
    cost = price(reservation.new_minutes, reservation.is_metered)
    raise GateError(
        f"This can use {reservation.new_minutes:,g} paid device minutes ({cost})"
        f"{earlier}. {limit}. Allow it with {Option.MAX_DEVICE_MINUTES.set_to(math.ceil(total))}, "
        "or make the plan smaller."
    )


@dataclass
class _RunDraft:
    seconds: float
    rows: dict[PricedUnit, list[int]] = field(default_factory=lambda: defaultdict(list))


def new_runs(missing: Mapping[PricedUnit, set[int]], project_arn: str, campaign: str | None) -> list[PaidRun]:
    """Pack the missing rows into new runs.

    A run has one phone, one model and one replicate, so the model travels once and replicates get other units.
    """
    groups: dict[object, list[PricedUnit]] = defaultdict(list)
    for work in filter(missing.get, missing):
        alone = work.unit.key if work.killed_after_minutes else None
        groups[tuple(model.sha256 for model in work.models), work.phone, work.unit.replicate, alone].append(work)
    # One model after another, so that each package is uploaded once and used while it is fresh.
    ordered = sorted(groups.values(), key=lambda works: [model.name for model in works[0].models])
    return [_run(draft, project_arn, campaign) for works in ordered for draft in _drafts(works, missing)]


def _drafts(works: Sequence[PricedUnit], missing: Mapping[PricedUnit, set[int]]) -> Iterator[_RunDraft]:
    opening = run_opening_seconds(works[0].models)
    draft = _RunDraft(opening)
    for work in works:
        for piece in work.pieces:
            if not (rows := [at for at in piece if at in missing[work]]):
                continue
            seconds = sum(piece[at] for at in rows)
            if runs_needed(opening + work.launch_seconds + seconds) > 1:
                raise ExecubenchError(
                    f"One row is expected to take {seconds / 60:.0f} minutes on the {work.phone.name}, which no job "
                    "has. Lower its max_tokens or its minutes, or choose a faster phone."
                )
            if runs_needed(draft.seconds + seconds + work.launch_seconds) > 1 and not work.killed_after_minutes:
                yield draft
                draft = _RunDraft(opening)
            draft.seconds += seconds + (0 if work in draft.rows else work.launch_seconds)
            draft.rows[work] += rows
    yield draft


def _run(draft: _RunDraft, project_arn: str, campaign: str | None) -> PaidRun:
    first = next(iter(draft.rows))
    timeout = first.killed_after_minutes or timeout_minutes(draft.seconds)
    subject = slug(first.models[0].name) if first.models else "probe"
    return PaidRun(
        name=f"execubench-{subject}-{first.phone.slug}-{secrets.token_hex(6)}",
        state="reserved",
        project_arn=project_arn,
        device=first.phone.spelling,
        campaign=campaign,
        claims=[
            Shard(folder=work.unit.new_folder(), work=work.unit.key, replicate=work.unit.replicate, rows=ranges(rows))
            for work, rows in draft.rows.items()
        ],
        timeout_minutes=timeout,
        reserved_minutes=timeout + OVERRUN_MINUTES,
    )


def ranges(ascending: Iterable[int]) -> list[tuple[int, int]]:
    runs = (list(run) for _, run in groupby(enumerate(ascending), lambda each: each[1] - each[0]))
    return [(run[0][1], run[-1][1] + 1) for run in runs]


def positions(shard: Shard) -> set[int]:
    return {at for start, stop in shard.rows for at in range(start, stop)}
