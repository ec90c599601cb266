"""The Python worker: the runner protocol over ExecuTorch's Python bindings, on this machine."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from execubench.common.child import isolated_command
from execubench.devices.base import Device
from execubench.engines.base import Engine, Platform
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.frames import Field
from execubench.environments import HostRuntime, ensure_runtime
from execubench.models.files import ModelFiles
from execubench.pte.llm import is_llm
from execubench.pte.method import vendor_kernels
from execubench.pte.program import Program
from execubench.schemas.job import JobSpec, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol

# All that the pinned versions' Linux bindings have. A model for another backend is refused before torch is installed.
LINUX_BACKENDS = ("CudaBackend", "OpenvinoBackend", "QnnBackend", "VgfBackend", "XnnpackBackend")
# Some builds of Python can't find their own library without it.
NEEDED_VARIABLES = ("LD_LIBRARY_PATH",)


@dataclass(frozen=True, kw_only=True)
class PythonWorker(RunnerEngine):
    name = "python"
    plan_keys = frozenset({"runner_env", "backend_options"})

    runtime: HostRuntime

    @classmethod
    def obstacle(cls, plan: Plan, platform: Platform, version: str | None) -> str | None:
        return "it runs only on this machine" if platform.is_phone or platform.device else None

    @classmethod
    def possible_backends(cls, platform: Platform) -> Collection[str] | None:
        return LINUX_BACKENDS if platform.system == "linux" else None

    @classmethod
    def open(cls, plan: Plan, platform: Platform, version: str | None) -> Self:
        return cls.configured(plan, platform, runtime=ensure_runtime(version))

    @property
    def backends(self) -> Collection[str]:
        return self.runtime.backends

    def missing_kernels(self, kernels: Collection[str]) -> list[str]:
        return vendor_kernels(kernels)

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        versions = {"executorch": self.runtime.executorch, "torch": self.runtime.torch}
        return self.identity_of(threads, protocol, **versions, engine_sha256=self.runtime.lock_sha256)

    def load_fields(self, program: Program, methods: Sequence[str]) -> dict[str, Field]:
        return (
            {"apart": 1} if is_llm(program) and not any(program.methods[name].caller_cache for name in methods) else {}
        )

    def cold_load_ms(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> float:
        return Engine.cold_load_ms(self, device, files, spec, log)

    def launch_command(self, device: Device) -> str:
        needed = {name: os.environ[name] for name in NEEDED_VARIABLES if name in os.environ}
        return self.clean_start(*isolated_command(self.runtime.python, "execubench.isolated.worker"), **needed)
