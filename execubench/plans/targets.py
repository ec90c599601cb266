"""Where a plan measures: each of its devices, with the engine that runs there."""

import platform
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Self

from execubench.common.files import MIB
from execubench.devices.android.probe import require_64_bit
from execubench.devices.base import ANDROID_ONLY
from execubench.devices.host import default_threads
from execubench.devices.phones import Phone, fit, phone_of
from execubench.devices.registry import open_device, using
from execubench.engines.base import Engine, Platform
from execubench.engines.registry import EngineChoice, choose_engines
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.models.resolve import PinnedModel, ResolvedModel
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import ModelIdentity, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.workload import WorkloadSpec


@dataclass(frozen=True)
class Destination(ABC):
    """A device with its engine, local or in Device Farm."""

    name: str
    """As a plan spells it."""
    device_id: str
    engine: Engine
    runtime: RuntimeIdentity
    choice: EngineChoice | None
    """Why it has this engine, and which could take its place."""

    @property
    def label(self) -> str:
        """As the grid shows it."""
        return "host" if self.name == "host" else self.device_id

    @property
    def relative_cost(self) -> int:
        """What the same work costs here, against other destinations. 0 if nothing."""
        return 0

    def using(self, choice: EngineChoice, plan: Plan) -> Self:
        runtime = choice.engine.identity(plan.thread_count, plan.protocol)
        return replace(self, engine=choice.engine, runtime=runtime, choice=choice)

    @abstractmethod
    def misfit(self, model: ModelIdentity) -> str | None:
        """Say why the model can't load there, if its file shows that."""


def possible_backends(targets: Sequence[Destination]) -> set[str] | None:
    """Return the backends that some target may be able to run. None if only a run can tell."""
    offered = [target.choice.backends if target.choice else target.engine.backends for target in targets]
    return None if None in offered else {backend for each in offered for backend in each or ()}


def serving(target: Destination, model: ResolvedModel | PinnedModel, work: WorkloadSpec, plan: Plan) -> Destination:
    """Return the target with the engine for this model and this kind of work."""
    if target.choice is None:
        return target
    choice = target.choice.for_model(model.identity.backends, model.kernels)
    engine = choice.engine.serving(work)
    return target if engine is target.engine else target.using(replace(choice, engine=engine), plan)


def engine_refusal(target: Destination, files: ModelFiles, work: WorkloadSpec) -> str | None:
    """Say why the target's engine can't do this work with this model, if it can't."""
    engine = target.engine
    if work.scores_tokens and not engine.scores_tokens:
        return f"The workload needs log-probabilities, which {engine.name} does not give."
    if work.chains_methods and not engine.chains_methods:
        return f"The workload passes one method's output to another, which {engine.name} can't do. Use builtin."
    if work.profiled_row and not work.is_tensor and not engine.profiles_llms:
        return f"{engine.name} gives no profile of an LLM. Use builtin, or leave out --profile."
    if (why := engine.refusal(work)) or files.is_remote:
        return why
    return engine.program_refusal(files, work) or (None if work.is_tensor else engine.model_refusal(files))


def engine_line(target: Destination) -> str:
    """Say which engine the target has, and why."""
    where = target.label if isinstance(target, Target) else "Device Farm's phones"
    reason = f" ({target.choice.reason})" if target.choice else ""
    return f"Engine on {where}: {target.engine.name}, ExecuTorch {target.runtime.executorch}{reason}"


def misfit_on(phone: Phone, model: ModelIdentity) -> str | None:
    verdict = model.memory and fit(model.memory.peak_bytes, model.memory.lower_bound_bytes, phone)
    return verdict.reason if verdict and verdict.verdict == "does not fit" else None


@dataclass(frozen=True)
class Target(Destination):
    """A device that this machine reaches by itself."""

    device: DeviceRecord

    def misfit(self, model: ModelIdentity) -> str | None:
        if model.memory is None:
            return None
        if self.device.is_phone:
            return misfit_on(phone_of(self.device), model)
        needed_mib = model.memory.lower_bound_bytes // MIB
        total = self.device.facts.get("memory_mib")
        total_mib = total and total.value
        too_large = isinstance(total_mib, int) and needed_mib > total_mib
        return f"It needs at least {needed_mib:,} MiB, and this machine has {total_mib:,}." if too_large else None


def find_targets(name: str, plan: Plan) -> list[Target]:
    """Return a target for each runtime. This builds what the engines need, and changes nothing on a phone."""
    device = open_device(name)
    # A phone's probe is heavy enough to slow a job that is measuring there.
    with nullcontext() if device.name == "host" else using(device):
        record = device.probe()
    require_64_bit(record)
    if record.kind == "host":
        choices = host_engines(plan)
    else:
        choices = choose_engines(plan, Platform(device.system, device.architecture, device))
    return [
        Target(
            device.name, record.id, each.engine, each.engine.identity(plan.thread_count, plan.protocol), each, record
        )
        for each in choices
    ]


def host_engines(plan: Plan) -> list[EngineChoice]:
    """Choose the engines for this machine. In a plan that also has phones, its APK or runner is for those."""
    if plan.protocol.fixed_performance:
        raise ExecubenchError(ANDROID_ONLY)
    if plan.devices != ["host"] and (plan.apk or plan.apk_sha256 or plan.runner):
        unset = dict.fromkeys(("engine", "apk", "apk_sha256", "runner"))
        plan = plan.model_copy(update={**unset, "runner_env": {}, "reinstall": False})
    return choose_engines(plan, Platform(sys.platform, platform.machine(), default_threads=default_threads()))
