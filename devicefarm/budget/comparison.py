"""A comparison as paid work. Both arms have to share a unit, so it is never cut into shards."""

from execubench.devicefarm.budget.cost import USABLE_S, launch_seconds, row_seconds, run_opening_seconds
from execubench.devicefarm.budget.history import History
from execubench.devicefarm.budget.work import PaidUnit
from execubench.devicefarm.target import FarmTarget
from execubench.plans.compare.planning import PlannedComparison
from execubench.schemas.job import JobSpec
from execubench.store.base import Store


def paid_comparison(planned: PlannedComparison, store: Store) -> PaidUnit:
    """Allow a comparison time for every look, or as much as a run has if that covers the first."""
    assert isinstance(planned.target, FarmTarget)
    phone = planned.target.phone
    history = History(store)

    def seconds(spec: JobSpec) -> float:
        rates = history.rates(spec.model, phone)
        return launch_seconds(spec, rates) + sum(row_seconds(spec, spec.workloads[0], rates))

    arms = planned.spec.arms
    looks = planned.spec.design.critical_t
    models = list({arm.launch.model.sha256: arm.launch.model for arm in arms}.values())
    pair_s = sum(seconds(arm.launch) for arm in arms)
    once_s = sum(seconds(spec) for arm in arms for spec in arm.jobs if spec is not arm.launch)
    first_look_s = once_s + min(looks) * pair_s
    last_look_s = once_s + max(looks) * pair_s
    room_s = USABLE_S - run_opening_seconds(models) - 1
    return PaidUnit(planned, store, phone, max(min(last_look_s, room_s), first_look_s), models)
