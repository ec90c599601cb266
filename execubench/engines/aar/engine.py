"""The `aar` engine: execubench's runner on the library of an AAR, on a phone or on Linux."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from execubench.common.hashing import remembered_sha256, sha256_json
from execubench.devices.base import Device, command
from execubench.engines.base import Platform
from execubench.engines.builtin.build import PROGRAM
from execubench.engines.qnn import require_licence
from execubench.engines.runners.binary import Binary, declared_version, library_paths
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.frames import Field, joined
from execubench.engines.wire.self_test import require_gpu_test, require_self_test
from execubench.environments import runtime_pins
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.options import Option
from execubench.pte.delegates import QNN, VULKAN, XNNPACK, QnnTarget
from execubench.pte.llm import is_llm
from execubench.pte.method import DTYPES, WIDTHS, Method, Value
from execubench.pte.program import Program, read_program
from execubench.schemas.job import RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol
from execubench.schemas.workload import WorkloadSpec

LINUX_LOADER = "/lib64/ld-linux-x86-64.so.2"
ANDROID_VULKAN = "/system/lib64/libvulkan.so"
LINUX_VULKAN = tuple(f"/usr/{folder}/libvulkan.so.1" for folder in ("lib/x86_64-linux-gnu", "lib64", "lib"))
CODES = {name: code for code, (name, _) in DTYPES.items()}
# Those that Java's Tensor has.
TYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "bool", "bfloat16")
# Older libraries run on the type code of a scalar input.
NO_SCALARS = ("1.0.", "1.1.")


@dataclass(frozen=True, kw_only=True)
class Aar(RunnerEngine):
    name = "aar"
    plan_keys = frozenset({"aar", "runner_env"})
    profiles_llms = False

    binary: Binary
    libraries: Sequence[str]
    """The names of the AAR's own among the binary's files."""
    opened: Sequence[str]
    """Those of them that the runner opens, in order."""
    executorch: str | None
    """None for a user's library whose version the plan does not state."""
    known: Sequence[str] | None
    """The backends of an official AAR. None for a user's library."""
    is_on_linux: bool

    @classmethod
    def is_named_by(cls, plan: Plan) -> bool:
        return bool(plan.aar)

    @classmethod
    def obstacle(cls, plan: Plan, platform: Platform, version: str | None) -> str | None:
        is_phone = platform.is_phone and platform.architecture in ("aarch64", "x86_64")
        is_linux = (platform.system, platform.architecture) == ("linux", "x86_64")
        if not (is_phone or is_linux):
            return "it runs on 64-bit Android, and on Linux on x86-64"
        # Were it only the profiled job that left it, a model's figures would be of two engines.
        is_profiled = any(each.profile or each.profile_at for each in plan.workloads)
        return "it gives no profile" if is_profiled and not (plan.engine or plan.aar) else None

    @classmethod
    def open(cls, plan: Plan, platform: Platform, version: str | None) -> Self:
        return cls._open(plan, platform, declared_version(plan) if plan.aar else version or runtime_pins().default)

    @classmethod
    def _open(
        cls,
        plan: Plan,
        platform: Platform,
        version: str | None,
        backend: str | None = None,
        npu: QnnTarget | None = None,
    ) -> Self:
        # These need pyelftools, which a test host lacks.
        from execubench.engines.aar.build import WITNESS, ensure_bionic, ensure_runner
        from execubench.engines.aar.libraries import libraries_of, official_aar, opening_order, qnn_libraries

        source = Path(plan.aar).expanduser().absolute() if plan.aar else official_aar(str(version), backend)
        libraries = libraries_of(source, platform.architecture)
        if backend == QNN and not (plan.aar and any(each.name == "libQnnHtp.so" for each in libraries)):
            libraries = [each for each in libraries if not each.name.startswith("libQnn")] + qnn_libraries(npu)
        built = ensure_runner(platform.architecture)
        files = [*libraries, built / PROGRAM, built / WITNESS]
        if not platform.is_phone:
            files += sorted(ensure_bionic(files).iterdir())
        return cls.configured(
            plan,
            platform,
            binary=Binary(built / PROGRAM, {each: remembered_sha256(each) for each in files}),
            libraries=[each.name for each in libraries],
            opened=opening_order(libraries),
            executorch=version,
            known=None if plan.aar else [XNNPACK, *filter(None, [backend])],
            is_on_linux=not platform.is_phone,
        )

    @property
    def backends(self) -> Collection[str] | None:
        return self.known

    def optional_backends(self, platform: Platform) -> Collection[str]:
        return [*([VULKAN] if self.known else []), *([QNN] if platform.architecture == "aarch64" else [])]

    def with_backends(self, backends: Collection[str], npu: QnnTarget | None, plan: Plan, platform: Platform) -> Self:
        if QNN in backends:
            require_licence()
        return self._open(plan, platform, self.executorch, QNN if QNN in backends else VULKAN, npu)

    @property
    def runner_sha256(self) -> str:
        return self.binary.hashes[self.binary.program]

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        hashes = {file.name: sha256 for file, sha256 in self.binary.hashes.items() if file.name in self.libraries}
        declared = bool(self.executorch and not self.known)
        build = {"executorch": self.executorch or "unknown", "executorch_declared": declared}
        return self.identity_of(threads, protocol, **build, engine_sha256=sha256_json(hashes))

    def program_refusal(self, files: ModelFiles, workload: WorkloadSpec) -> str | None:
        if workload.profiled_row:
            return "Android's library gives no profile"
        if files.data:
            return "Android's library takes no .ptd file"
        if files.is_remote:
            return None
        program = read_program(files.pte)
        for name in workload.methods if workload.is_tensor else files.llm.convention.methods:
            method = program.methods[name]
            has_scalars = any(each.kind != "tensor" for each in method.inputs)
            if has_scalars and (self.executorch or "").startswith(NO_SCALARS):
                return f"Android's library can't run {name} before 1.2.0: it takes a scalar"
            if why := why_not_callable(method):
                return f"Android's library can't run {name}: {why}"
        return None

    def prepare(self, device: Device, log: Path) -> None:
        require_self_test(self, device, self.binary.hashes, log, self._may_lack_kernels)

    def prepare_backends(self, device: Device, log: Path, backends: Collection[str]) -> None:
        if VULKAN in backends:
            require_gpu_test(self, device, self.binary.hashes, log, self._may_lack_kernels)

    @property
    def _may_lack_kernels(self) -> bool:
        """The self-test's models were exported with the default version."""
        return not self.known or self.executorch != runtime_pins().default

    def opens_gpu(self, backends: Collection[str]) -> bool:
        return VULKAN in backends

    def load_fields(self, program: Program, methods: Sequence[str]) -> dict[str, Field]:
        """Describe the methods, of which JNI says nothing. An app maps an LLM, and reads any other model."""
        fields: dict[str, Field] = {"mapped": int(is_llm(program))}
        for place, method in enumerate(program.methods[name] for name in methods):
            if why := why_not_callable(method):  # Planning may have known the model only by its pin.
                raise ExecubenchError(
                    f"Android's library can't run {method.name}: {why}. Use {Option.ENGINE.set_to('builtin')}."
                )
            fields[f"input_{place}"] = list(map(_slot, method.inputs))
            fields[f"output_{place}"] = list(map(_slot, method.outputs))
        return fields

    def launch_command(self, device: Device) -> str:
        folder = device.stage_programs(self.binary.hashes)
        words = [f"./{PROGRAM}", *self.opened]
        if self.is_on_linux:
            vulkan = next(filter(os.path.exists, LINUX_VULKAN), "")
            start = self.clean_start(LINUX_LOADER, "--library-path", ".", *words, EXECUBENCH_VULKAN=vulkan)
        else:
            start = self.clean_start(*words, **library_paths(device, folder), EXECUBENCH_VULKAN=ANDROID_VULKAN)
        return f"{command('cd', folder)} && {start}"


def why_not_callable(method: Method) -> str | None:
    """Say what JNI can't pass to a method, or take from it."""
    inputs, outputs = method.inputs, method.outputs
    tensors = [each for each in (*inputs, *outputs) if each.kind == "tensor"]
    if any(each.kind == "tensor" and not each.planned and each.bytes for each in outputs):
        return "it leaves the memory of an output to its caller"
    if other := next((each.kind for each in inputs if each.kind not in ("tensor", "int", "bool", "float")), None):
        return f"it takes an input of the kind {other}"
    if other := next((each.dtype for each in tensors if each.dtype not in TYPES), None):
        return f"Java has no tensors of {other}"
    if any(list(each.dim_order) != sorted(each.dim_order) for each in inputs):
        return "an input is not in row-major order"
    return None


def _slot(value: Value) -> str:
    if value.kind != "tensor":
        return value.kind
    dtype = str(value.dtype)
    return f"tensor:{CODES[dtype]}:{WIDTHS[dtype]}:{joined(value.shape)}:{joined(value.dim_order)}"
