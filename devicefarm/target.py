"""A phone in Device Farm as a plan's destination. Finding one takes no AWS call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from execubench.devicefarm.site import Site
from execubench.devices.farm import FarmPhone, farm_phones
from execubench.devices.names import kind_of
from execubench.engines.base import Engine
from execubench.engines.host_server import HostServer
from execubench.errors import ExecubenchError
from execubench.host.runtime import ensure_runtime, runtime_pins
from execubench.plans.targets import Destination, find_targets, misfit_on, phone_engine
from execubench.schemas.job import ModelIdentity, RuntimeIdentity
from execubench.schemas.plan import Plan


@dataclass(frozen=True)
class FarmTarget:
    phone: FarmPhone
    device_id: str
    engine: Engine
    runtime: RuntimeIdentity

    @property
    def label(self) -> str:
        return self.device_id

    def using(self, engine: Engine, plan: Plan) -> Self:
        return replace(self, engine=engine, runtime=engine.identity(plan.threads, plan.protocol))

    def misfit(self, model: ModelIdentity) -> str | None:
        return misfit_on(self.phone.known, model) if self.phone.known else None


def any_targets(name: str, plan: Plan, site: Site) -> Sequence[Destination]:
    return farm_targets(name, plan, site) if kind_of(name) == "farm" else find_targets(name, plan)


def farm_targets(name: str, plan: Plan, site: Site) -> list[FarmTarget]:
    if not (plan.apk or plan.runner or site.on_host):
        raise ExecubenchError(
            "A phone in Device Farm has no engine. Pass ExecuServe's APK with --apk, or llama_main with --runner; "
            "docs/phones.md says where to get them."
        )
    engine = phone_engine(plan, None) if plan.apk or plan.runner else None
    if site.on_host or engine is None:
        # An Android program can't run here, so the host server takes its place once it has been checked.
        version = engine.identity(None, plan.protocol).executorch if engine else next(iter(plan.runtimes), None)
        engine = HostServer(ensure_runtime(version if version in runtime_pins().versions else None))
    runtime = engine.identity(plan.threads, plan.protocol)
    return [FarmTarget(phone, phone.device_id(site.rehearsal), engine, runtime) for phone in farm_phones(name)]
