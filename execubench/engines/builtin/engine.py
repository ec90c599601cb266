"""The built-in engine, and its self-test: a tiny LLM must give known tokens on the device."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from execubench.common.locations import packaged
from execubench.devices.base import Device, command
from execubench.engines.base import Platform
from execubench.engines.builtin.build import ensure_runner, libraries_sha256, plugin_names, runner_pins
from execubench.engines.runners.binary import Binary, declared_version, library_paths
from execubench.engines.server.decoder import Decoder, Sampling
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.frames import ANNOUNCEMENT
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, RunnerError, RunnerProcess, StartError, launch_runner
from execubench.environments import runtime_pins
from execubench.errors import ExecubenchError
from execubench.pte.codes import NOT_FOUND, OPERATOR_MISSING
from execubench.pte.delegates import XNNPACK
from execubench.pte.llm import llm_metadata
from execubench.pte.program import read_program
from execubench.schemas.job import RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol

OTHER_ENGINES = {
    True: "Use ExecuServe (--engine execuserve, or --apk), or a build of ExecuTorch made with the NDK (--runner).",
    False: "Use --engine python, or your own build of ExecuTorch (--runner).",
}
"""By whether the device is a phone."""

MODEL = packaged("data", "self_test", "tiny.pte")
EXPECTED = packaged("data", "self_test", "tokens.json")
# The thread pool is tried too, and the answer lies in an earlier chunk of the prompt than the question.
THREADS = 2
CHUNK = 32


@dataclass(frozen=True, kw_only=True)
class Builtin(RunnerEngine):
    name = "builtin"
    known_backends = (XNNPACK,)
    plan_keys = frozenset({"runner", "runner_env", "backend_options"})

    binary: Binary
    executorch: str | None
    """None for a user's build whose version the plan does not state."""
    loader: str | None
    """The dynamic loader among the binary's files. None for a user's build, which uses the system's."""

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

    @property
    def backends(self) -> Collection[str] | None:
        return [XNNPACK] if self.loader else None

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
        """Run the self-test, unless this runner has passed it on this build of the device's system."""
        proof = f"{device.folder_for(self.binary.hashes)}/.passed-on-{device.record.id}"
        if device.run(command("test", "-f", proof)).code == 0:
            return
        try:
            with launch_runner(device, self.launch_command(device), log) as process:
                run_self_test(device, process, has_own_kernels=not self.loader)
        except StartError as error:
            device.run("true")  # Raises if the phone has gone, which is no fault of the engine.
            others = OTHER_ENGINES[device.record.is_phone]
            raise ExecubenchError(
                f"The built-in engine can't run on the {device.record.model}. {error} {others}"
            ) from None
        device.run(command("touch", proof))

    def launch_command(self, device: Device) -> str:
        folder = device.stage_programs(self.binary.hashes)
        program = f"./{self.binary.program.name}"
        if self.loader:
            plugins = plugin_names(self.binary.hashes)
            start = self.clean_start(f"./{self.loader}", "--inhibit-cache", "--library-path", ".", program, *plugins)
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


def run_self_test(device: Device, process: RunnerProcess, has_own_kernels: bool) -> None:
    """Raise ``StartError`` unless the runner gives the known tokens.

    A runner that ``has_own_kernels`` may have been built without those of the tiny LLM, and is then let through.
    """
    expected = json.loads(EXPECTED.read_text())
    program = device.stage(MODEL, expected["sha256"])
    metadata = llm_metadata(read_program(MODEL), MODEL.name)
    decoder = Decoder(process.runner, replace(metadata, convention=replace(metadata.convention, chunk=CHUNK)))
    try:
        process.runner.call("configure", threads=THREADS)
        process.runner.call("load", LOAD_TIMEOUT_S, program=program, method="forward", profile=0)
        batches = decoder.generate(expected["prompt"], len(expected["reply"]), Sampling())
        found = [each.token for batch in batches for each in batch.sampled]
    except RunnerError as error:
        excused: Collection[int] = (NOT_FOUND, OPERATOR_MISSING) if has_own_kernels else ()
        if error.code not in excused:
            raise StartError(str(process.explained(error, "running its self-test"))) from None
        process.write_log("The self-test was left out: this runner lacks XNNPACK or the LLM kernels.\n")
        return
    if found != expected["reply"]:
        raise StartError(
            f"The runner computes wrongly: its self-test gave the tokens {found}, not {expected['reply']}."
        )
    process.write_log("The self-test gave the known tokens.\n")
