"""A phone in Device Farm as a plan's destination. Finding one takes no AWS call."""

from collections.abc import Sequence
from dataclasses import dataclass

from execubench.devicefarm.aws.site import Site
from execubench.devices.phones import FarmPhone, farm_phones
from execubench.engines.base import Platform
from execubench.engines.registry import HERE, ON_A_PHONE, EngineChoice, choose_engines
from execubench.environments import runtime_pins
from execubench.options import Option
from execubench.plans.targets import Destination, host_engines, misfit_on
from execubench.schemas.job import ModelIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol

FARM_PLATFORM = Platform("android", "aarch64")


@dataclass(frozen=True)
class FarmTarget(Destination):
    phone: FarmPhone
    is_rehearsal: bool

    @property
    def chip(self) -> str | None:
        return self.phone.known.soc if self.phone.known else None

    @property
    def blocker(self) -> str | None:
        if self.is_rehearsal or not (self.choice and self.choice.blocker):
            return None
        return f"{self.choice.blocker}. Or pay for another engine, with {Option.ENGINE.set_to(self.engine.name)}."

    @property
    def relative_cost(self) -> int:
        return self.phone.slowness

    def misfit(self, model: ModelIdentity) -> str | None:
        return misfit_on(self.phone.known, model) if self.phone.known else None


def farm_targets(name: str, plan: Plan, site: Site, defaults: Sequence[str] = ON_A_PHONE) -> list[FarmTarget]:
    targets = []
    for choice in _rehearsal_engines(plan) if site.on_host else choose_engines(plan, FARM_PLATFORM, defaults):
        runtime = choice.engine.identity(plan.thread_count, plan.protocol)
        for phone in farm_phones(name):
            device_id = phone.device_id(site.rehearsal)
            targets.append(FarmTarget(phone.spelling, device_id, choice.engine, runtime, choice, phone, site.rehearsal))
    return targets


def _rehearsal_engines(plan: Plan) -> list[EngineChoice]:
    """Choose for this machine, where it plays the phones. An APK or a runner is checked, and then replaced."""
    if plan.aar:
        choose_engines(plan, FARM_PLATFORM)  # It must have the phones' libraries too.
    if plan.apk or plan.runner:
        (named,) = choose_engines(plan, FARM_PLATFORM)
        version = named.engine.identity(None, plan.protocol).executorch
        plan = plan.model_copy(update={"runtimes": [version] if version in runtime_pins().versions else []})
    return host_engines(plan.model_copy(update={"protocol": Protocol()}), [ON_A_PHONE[0], *HERE])
