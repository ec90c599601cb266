"""What planning a run and planning a comparison share: their steps, and their way to Device Farm."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from execubench.devices.registry import between_measurements, kind_of
from execubench.errors import TransientError
from execubench.plans.assembly import PlanningSteps, find_model
from execubench.plans.rows import AnyModel, choose_rows
from execubench.plans.targets import Destination, find_targets
from execubench.schemas.comparison import ComparePlan
from execubench.schemas.plan import ModelEntry, Plan
from execubench.store.base import Store

if TYPE_CHECKING:
    from execubench.devicefarm.runs.campaign import Campaign

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

RETRY_DELAYS_S = [2.0, 10.0]


def step(function: Callable[P, R]) -> Callable[P, R]:
    """Make a stage behave as its task would: it waits for any measurement here, and retries transient errors."""
    function = between_measurements()(function)

    def retried(*arguments: P.args, **keywords: P.kwargs) -> R:
        for delay_s in RETRY_DELAYS_S:
            try:
                return function(*arguments, **keywords)
            except TransientError as error:
                log.warning("%s", error)
            time.sleep(delay_s)
        return function(*arguments, **keywords)

    return retried


WITHOUT_PREFECT = PlanningSteps(step(find_targets), step(find_model), step(choose_rows))


@contextmanager
def campaign_for(
    plan: Plan | ComparePlan, work: Sequence[tuple[str, str]], store: Store, rehearse_on: str | None
) -> Iterator["Campaign | None"]:
    """Yield a campaign that has no work yet, or None if no device is paid for. Only a campaign imports `devicefarm`.

    ``work`` has each of the plan's devices with the name of each workload there.
    """
    if paid := [(device, workload) for device, workload in work if kind_of(device) == "farm"]:
        from execubench.devicefarm.runs.campaign import open_campaign

        with open_campaign(paid, plan.farm, plan.max_device_minutes, store, rehearse_on) as campaign:
            yield campaign
    else:
        if rehearse_on:
            log.warning("No device is a phone in Device Farm, so nothing is rehearsed")
        yield None


def in_campaign(steps: PlanningSteps, campaign: "Campaign | None") -> PlanningSteps:
    """Return steps that also find Device Farm's phones, and take each model's name as the campaign first did."""
    if campaign is None:
        return steps

    def targets(name: str, plan: Plan) -> Sequence[Destination]:
        return step(campaign.targets)(name, plan) if kind_of(name) == "farm" else steps.targets(name, plan)

    def model(entry: ModelEntry, backends: set[str] | None, store: Path, needs_file: bool, _: object) -> AnyModel:
        assert campaign.models
        return campaign.models.find(steps.model, entry, backends, store, needs_file)

    return replace(steps, targets=targets, model=model)
