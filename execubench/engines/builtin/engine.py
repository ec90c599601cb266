"""The built-in engine: execubench's runner on the libraries of ExecuTorch's Linux wheel."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from execubench.devices.base import Device, command
from execubench.engines.base import Platform
from execubench.engines.builtin.build import ensure_runner, libraries_sha256, plugin_names, runner_pins
from execubench.engines.builtin.simulator import ARCHITECTURE, SYSTEM_LOADER, ensure_simulator
from execubench.engines.qnn import require_licence
from execubench.engines.registry import NoEngineError
from execubench.engines.runners.binary import Binary, declared_version, library_paths
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.frames import ANNOUNCEMENT
from execubench.engines.wire.self_test import require_self_test
from execubench.environments import runtime_pins
from execubench.options import Option
from execubench.pte.delegates import QNN, XNNPACK, QnnTarget
from execubench.schemas.job import RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol


@dataclass(frozen=True, kw_only=True)
class Builtin(RunnerEngine):
    name = "builtin"
    known_backends = (XNNPACK,)
    plan_keys = frozenset({"runner", "runner_env", "backend_options"})

    binary: Binary
    executorch: str | None
    """None for a user's build whose version the plan does not state."""
    loader: str | None
    """The dynamic loader: among the binary's files, or a path. None for a user's build, which uses the system's."""

    @classmethod
    def is_named_by(cls, plan: Plan) -> bool:
        program = Path(plan.runner).expanduser() if plan.runner else None
        return bool(program and program.is_file() and ANNOUNCEMENT.encode() in program.read_bytes())

    @classmethod
    def obstacle(cls, plan: Plan, platform: Platform, version: str | None) -> str | None:
        pins = runner_pins()
        if plan.runner:
            return None if cls.is_named_by(plan) else "the runner is no build of execubench's own"
        if platform.system not in ("android", "linux") or platform.architecture not in pins.architectures:
            return f"it runs on Android and Linux, on {' or '.join(pins.architectures)}"
        if (version or runtime_pins().default) not in pins.wheels:
            return f"it has ExecuTorch {' and '.join(pins.wheels)}, and not {version}"
        return None

    @classmethod
    def open(cls, plan: Plan, platform: Platform, version: str | None) -> Self:
        if plan.runner:
            version = declared_version(plan)
            own = Binary.read(Path(plan.runner))
            return cls.configured(plan, platform, binary=own, executorch=version, loader=None)
        version = version or runtime_pins().default
        binary = ensure_runner(version, platform.architecture)
        loader = runner_pins().architectures[platform.architecture].loader
        return cls.configured(plan, platform, binary=binary, executorch=version, loader=loader)

    def optional_backends(self, platform: Platform) -> Collection[str]:
        return [QNN] if self.loader and (platform.system, platform.architecture) == ("linux", ARCHITECTURE) else []

    def with_backends(self, backends: Collection[str], npu: QnnTarget | None, plan: Plan, platform: Platform) -> Self:
        require_licence()
        version = runner_pins().qnn.simulator_executorch
        if plan.runtimes and self.executorch != version:
            raise NoEngineError(
                f"Qualcomm's simulator needs ExecuTorch {version}. Name that, or leave out {Option.RUNTIME}."
            )
        return replace(self, binary=ensure_simulator(), executorch=version, loader=SYSTEM_LOADER)

    @property
    def backends(self) -> Collection[str] | None:
        if not self.loader:
            return None
        return [XNNPACK, QNN] if self.loader == SYSTEM_LOADER else [XNNPACK]

    @property
    def runner_sha256(self) -> str:
        return self.binary.hashes[self.binary.program]

    def missing_kernels(self, kernels: Collection[str]) -> list[str]:
        if not self.loader:
            return []
        libraries = tuple(file for file in self.binary.hashes if file.name.startswith(("libexecutorch", "libcustom")))
        return list(_absent_kernels(libraries, frozenset(kernels)))

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        build = {
            "executorch": self.executorch or "unknown",
            "executorch_declared": bool(self.executorch and not self.loader),
            "engine_version": None if self.loader else f"runner {self.binary.sha256[:12]}",
            "engine_sha256": libraries_sha256(self.binary) if self.loader else self.binary.sha256,
        }
        return self.identity_of(threads, protocol, **build)

    def prepare(self, device: Device, log: Path) -> None:
        require_self_test(self, device, self.binary.hashes, log, has_own_kernels=not self.loader)

    def launch_command(self, device: Device) -> str:
        folder = device.stage_programs(self.binary.hashes)
        program = f"./{self.binary.program.name}"
        if self.loader:
            plugins = plugin_names(self.binary.hashes)
            loader = [self.loader] if self.loader == SYSTEM_LOADER else [f"./{self.loader}", "--inhibit-cache"]
            start = self.clean_start(*loader, "--library-path", ".", program, *plugins)
        else:
            start = self.clean_start(program, **library_paths(device, folder))
        return f"{command('cd', folder)} && {start}"


@cache
def _absent_kernels(libraries: tuple[Path, ...], names: frozenset[str]) -> tuple[str, ...]:
    """Return the kernels that none of the libraries has.

    A library holds the name of each kernel that it registers. One for another processor can't be asked.
    """
    absent = sorted(names)
    for library in libraries:
        content = library.read_bytes()
        absent = [name for name in absent if name.encode() + b"\0" not in content]
    return tuple(absent)
