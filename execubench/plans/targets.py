"""Where a plan measures: each of its devices, with the engine that runs there."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from execubench.devices.android.record import require_64_bit
from execubench.devices.base import Device
from execubench.devices.fit import fit
from execubench.devices.host import ANDROID_ONLY
from execubench.devices.lock import using
from execubench.devices.phones import Phone, phone_of
from execubench.devices.registry import open_device
from execubench.engines.base import Engine
from execubench.engines.binary import Binary
from execubench.engines.execuserve.build import find_installed, read_apk
from execubench.engines.execuserve.engine import ExecuServe
from execubench.engines.executor_runner import ExecutorRunner
from execubench.engines.host_server import HostServer
from execubench.engines.llama_main import LlamaMain
from execubench.errors import ExecubenchError
from execubench.files import MIB
from execubench.host.runtime import ensure_runtime, pinned_version
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import ModelIdentity, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.workload import WorkloadSpec

LLAMA_MAIN, EXECUTOR_RUNNER = "llama_main", "executor_runner"


class Destination(Protocol):
    """A device with its engine, at hand or in Device Farm."""

    @property
    def label(self) -> str:
        """As the grid shows it."""

    @property
    def device_id(self) -> str: ...

    @property
    def engine(self) -> Engine: ...

    @property
    def runtime(self) -> RuntimeIdentity: ...

    def using(self, engine: Engine, plan: Plan) -> Self: ...

    def misfit(self, model: ModelIdentity) -> str | None:
        """Why the model can't load there, if its file shows that."""


def serving(target: Destination, work: WorkloadSpec, plan: Plan) -> Destination:
    """With the engine for this kind of work."""
    engine = target.engine.serving(work)
    return target if engine is target.engine else target.using(engine, plan)


def misfit_on(phone: Phone, model: ModelIdentity) -> str | None:
    verdict = model.memory and fit(model.memory.peak_bytes, model.memory.lower_bound_bytes, phone)
    return verdict.reason if verdict and verdict.verdict == "does not fit" else None


@dataclass(frozen=True)
class Target:
    """A destination at hand."""

    name: str
    """As ``open_device`` takes it."""
    device: DeviceRecord
    engine: Engine
    runtime: RuntimeIdentity

    @property
    def label(self) -> str:
        return "host" if self.device.kind == "host" else self.device.id

    @property
    def device_id(self) -> str:
        return self.device.id

    def using(self, engine: Engine, plan: Plan) -> Self:
        return replace(self, engine=engine, runtime=engine.identity(plan.threads, plan.protocol))

    def misfit(self, model: ModelIdentity) -> str | None:
        if model.memory is None:
            return None
        if self.device.kind != "host":
            return misfit_on(phone_of(self.device), model)
        needed_mib, total_mib = model.memory.lower_bound_bytes // MIB, self.device.facts["memory_mib"].value
        too_large = isinstance(total_mib, int) and needed_mib > total_mib
        return f"It needs at least {needed_mib:,} MiB, and this machine has {total_mib:,}." if too_large else None


def find_targets(name: str, plan: Plan) -> list[Target]:
    """One for each runtime. This builds the environments that it needs, and changes nothing on a phone."""
    device = open_device(name)
    # A phone's probe is heavy enough to slow a job that is measuring there.
    with nullcontext() if device.name == "host" else using(device):
        record = device.probe()
        require_64_bit(record)
        engines = _host_engines(plan) if record.kind == "host" else [phone_engine(plan, device)]
    return [Target(device.name, record, each, each.identity(plan.threads, plan.protocol)) for each in engines]


def _host_engines(plan: Plan) -> list[Engine]:
    if plan.protocol.fixed_performance:
        raise ExecubenchError(ANDROID_ONLY)
    if plan.runner and plan.devices == ["host"]:
        return [_runner(plan.runner, plan)]
    return [HostServer(ensure_runtime(version)) for version in plan.runtimes or [pinned_version(None)]]


def phone_engine(plan: Plan, device: Device | None) -> Engine:
    """Without a device at hand, the plan has to bring the engine."""
    if plan.runner:
        return _runner(plan.runner, plan)
    build = read_apk(Path(plan.apk)) if plan.apk else find_installed(device) if device else None
    if build is None:
        raise ExecubenchError(
            "The phone has no engine to run models with. Install ExecuServe on it, or pass ExecuServe's APK with --apk "
            "or ExecuTorch's llama_main with --runner. docs/phones.md says where to get them."
        )
    if plan.apk_sha256 not in (None, build.sha256):
        raise ExecubenchError(
            f"This build of ExecuServe has the sha256 {build.sha256}, and the plan pins {plan.apk_sha256}. "
            "Pass the pinned APK, or change apk_sha256."
        )
    return ExecuServe.of(build, plan.runtimes, plan.require_contract, plan.reinstall)


def _runner(path: str, plan: Plan) -> Engine:
    if len(plan.runtimes) > 1:
        raise ExecubenchError("A runner binary has one ExecuTorch version. Name only that one with --runtime.")
    if plan.require_contract:
        raise ExecubenchError("A runner does not speak the benchmark contract. Take require_contract out.")
    given, version = Path(path).expanduser(), next(iter(plan.runtimes), None)
    folder = given if given.is_dir() else given.parent
    found = {
        name: Binary.read(folder / name, plan.runner_env)
        for name in (LLAMA_MAIN, EXECUTOR_RUNNER)
        if (folder / name).is_file()
    }
    if not given.is_dir():
        binary = Binary.read(given, plan.runner_env)
        is_tensor = EXECUTOR_RUNNER in given.name or (
            binary.has_flag("num_executions") and LLAMA_MAIN not in given.name
        )
        found[EXECUTOR_RUNNER if is_tensor else LLAMA_MAIN] = binary
    if not found:
        raise ExecubenchError(
            f"{folder} holds neither {LLAMA_MAIN} nor {EXECUTOR_RUNNER}. Give the program's own path."
        )
    if LLAMA_MAIN in found:
        return LlamaMain(found[LLAMA_MAIN], version, found.get(EXECUTOR_RUNNER))
    return ExecutorRunner(found[EXECUTOR_RUNNER], version)
