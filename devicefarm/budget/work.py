"""Units of work with their price: the seconds that each of their rows needs on its phone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from execubench.devicefarm.budget import cost
from execubench.devicefarm.budget.history import History
from execubench.devices.farm import FarmPhone
from execubench.plans.compare.planning import PlannedComparison
from execubench.plans.jobs import PaidJob
from execubench.plans.units import WorkUnit
from execubench.schemas.job import JobSpec, ModelIdentity


@dataclass(frozen=True, eq=False)
class PricedUnit:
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
