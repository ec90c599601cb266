"""Where a plan measures: each of its devices, with the engine that runs there."""

import platform
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from execubench.common.files import MIB
from execubench.devices.android.probe import require_64_bit
from execubench.devices.base import ANDROID_ONLY, Device
from execubench.devices.host import default_threads
from execubench.devices.phones import Phone, fit, phone_of
from execubench.devices.registry import open_device, using
from execubench.engines.base import Engine, Platform
from execubench.engines.qnn import NO_SPEED, chip_refusal, is_simulated, npu_of
from execubench.engines.registry import ON_A_PHONE, EngineChoice, choose_engines
from execubench.engines.wire.self_test import SelfTestError
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.models.resolve import PinnedModel, ResolvedModel
from execubench.options import Option
from execubench.pte.delegates import VULKAN, XNNPACK, QnnTarget
from execubench.pte.program import read_program
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import ModelIdentity, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.workload import WorkloadSpec

OWN_BUILD = "Do without that, or build the runner with the NDK, as docs/engines.md says."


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

    @property
    def blocker(self) -> str | None:
        """Why no minutes may be paid for it."""
        return None

    @property
    @abstractmethod
    def chip(self) -> str | None:
        """As in SM8650."""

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
    npu = npu_of(model.files)
    if target.choice is None or _other_chip(target, npu):
        return target
    backends = model.identity.backends
    choice = target.choice.for_model(backends, model.kernels, npu)
    if choice.fallbacks and (why := choice.engine.program_refusal(model.files, work)):
        possible = choice.fallbacks[0].possible_backends(choice.platform)
        if possible is None or set(backends) <= set(possible):
            choice = choice.without_first(why).for_model(backends, model.kernels, npu)
    engine = choice.engine.serving(work)
    return target if engine is target.engine else target.using(replace(choice, engine=engine), plan)


def _other_chip(target: Destination, npu: QnnTarget | None) -> str | None:
    if npu is None or not target.choice or target.choice.platform.architecture != "aarch64":
        return None
    return chip_refusal(npu, target.chip, is_paid=not isinstance(target, Target))


def backend_refusal(target: Destination, model: ModelIdentity, files: ModelFiles) -> str | None:
    if why := _other_chip(target, npu_of(files)):
        return why
    if lacking := target.engine.missing_backends(model.backends):
        advice = f" Try {Option.ENGINE.set_to('aar')}." if lacking == [VULKAN] else ""
        return f"The model needs {', '.join(lacking)}, which {target.runtime.engine} can't run here.{advice}"
    return None


def engine_refusal(target: Destination, files: ModelFiles, work: WorkloadSpec) -> str | None:
    """Say why the target's engine can't do this work with this model, if it can't."""
    engine = target.engine
    backends = [] if files.is_remote else read_program(files.pte).backends
    if why := _other_chip(target, npu_of(files)):
        return why
    gives_times = work.is_timed or work.chains_methods
    if gives_times and target.choice and is_simulated(backends, target.choice.platform.architecture):
        return NO_SPEED
    if work.scores_tokens and not engine.scores_tokens:
        return f"The workload needs log-probabilities, which {engine.name} does not give."
    if work.chains_methods and not engine.chains_methods:
        return f"The workload passes one method's output to another, which {engine.name} can't do. Use builtin."
    if work.pace and not engine.takes_turns:
        return f"{engine.name} can't run sustained work, which keeps a model busy for minutes. Use aar or builtin."
    if work.pace and not work.is_tensor and target.runtime.cache_mode == "off":
        return "A sustained conversation keeps its cache, and the protocol switches that off. Leave out cache_mode."
    if work.profiled_row and not work.is_tensor and not engine.profiles_llms:
        return f"{engine.name} gives no profile of an LLM. Use builtin, or leave out {Option.PROFILE}."
    if why := engine.program_refusal(files, work):
        advice = f"Use {Option.ENGINE.set_to('builtin')}." if set(backends) <= {XNNPACK} else OWN_BUILD
        return f"{why}. {advice}"
    return engine.refusal(work) or (None if work.is_tensor or files.is_remote else engine.model_refusal(files))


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

    @property
    def chip(self) -> str | None:
        return phone_of(self.device).soc if self.device.is_phone else None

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
    """Return a target for each runtime. This builds what the engines need, and may self-test one on a phone."""
    device = open_device(name)
    # A phone's probe is heavy enough to slow a job that is measuring there.
    with nullcontext() if device.name == "host" else using(device):
        record = device.probe()
    require_64_bit(record)
    if record.kind == "host":
        choices = host_engines(plan)
    else:
        with using(device):
            cpus = device.conditions(None).allowed_cpus
        threads = device.default_threads(cpus) if cpus else None
        choices = choose_engines(plan, Platform(device.system, device.architecture, device, threads))
        choices = [_after_self_test(each, device) for each in choices]
    return [
        Target(
            device.name, record.id, each.engine, each.engine.identity(plan.thread_count, plan.protocol), each, record
        )
        for each in choices
    ]


def _after_self_test(choice: EngineChoice, device: Device) -> EngineChoice:
    """Return the next choice if the preferred engine does not work on this phone."""
    if choice.engine.name != ON_A_PHONE[0] or not choice.fallbacks:
        return choice
    try:
        with using(device), tempfile.TemporaryDirectory() as folder:
            choice.engine.prepare(device, Path(folder, "log"))
    except SelfTestError as error:
        return choice.without_first(f"{choice.engine.name} failed its self-test: {error.cause.rstrip('.')}")
    return choice


def host_engines(plan: Plan, defaults: Sequence[str] = ()) -> list[EngineChoice]:
    """Choose the engines for this machine. In a plan that also has phones, its APK or runner is for those."""
    if plan.protocol.fixed_performance:
        raise ExecubenchError(ANDROID_ONLY)
    if plan.devices != ["host"] and (plan.apk or plan.apk_sha256 or plan.runner):
        unset = dict.fromkeys(("engine", "apk", "apk_sha256", "runner"))
        plan = plan.model_copy(update={**unset, "runner_env": {}, "reinstall": False})
    return choose_engines(plan, Platform(sys.platform, platform.machine(), default_threads=default_threads()), defaults)
