"""A program that runs models, with the shared libraries that lie beside it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGKILL
from typing import Self

from execubench.common.child import describe_exit
from execubench.common.hashing import sha256_file, sha256_json
from execubench.devices.base import Device, Finished, Watched, command, signal_of
from execubench.engines.base import LACKS_CONTRACT, Engine, Platform
from execubench.engines.requests import Death, Endpoint, RunningEngine, TensorEndpoint
from execubench.engines.wire.diagnosis import error_lines
from execubench.errors import ExecubenchError
from execubench.options import Option
from execubench.pte.codes import describe_failure
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol

LLAMA_MAIN = "llama_main"
EXECUTOR_RUNNER = "executor_runner"
# MLX looks for its Metal kernels beside its library.
LIBRARIES = (".so", ".dylib", ".metallib")
MAX_LIBRARIES = 200
CANNOT_EXECUTE = (126, 127)
UNKNOWN_FLAG = re.compile(r"unknown command line flag '(\w+)'")
# Qualcomm's qnn_llama_runner and qnn_executor_runner have these flags, and not those that execubench passes.
QUALCOMM_FLAGS = ("decoder_model_version", "input_list_path")
TOO_OLD = "execubench needs ExecuTorch 1.2 or later. "
UNSUPPORTED = "This runner is not supported. Build one as docs/engines.md says, which also covers QNN."


@dataclass(frozen=True)
class Binary:
    program: Path
    hashes: Mapping[Path, str]
    """Of the program and of each library."""
    environment: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, environment: Mapping[str, str] | None = None) -> "Binary":
        path = path.expanduser().absolute()
        if not path.is_file():
            raise ExecubenchError(
                f"{path} is not a file. Give the path of the runner; docs/engines.md says how to build it."
            )
        libraries = sorted(each for each in path.parent.iterdir() if each.suffix in LIBRARIES and each.is_file())
        if len(libraries) > MAX_LIBRARIES:
            raise ExecubenchError(
                f"Over {MAX_LIBRARIES} libraries lie beside {path.name}. Give it a folder of its own."
            )
        return cls(path, {each: sha256_file(each) for each in (path, *libraries)}, environment or {})

    @property
    def sha256(self) -> str:
        """The program's own, if nothing else goes with it."""
        others = {each.name: sha256 for each, sha256 in self.hashes.items() if each != self.program}
        own = self.hashes[self.program]
        return sha256_json([own, others, dict(self.environment)]) if others or self.environment else own

    def has_flag(self, name: str) -> bool:
        """Say whether the program takes a flag. A program keeps the names of its flags as text."""
        return name.encode() in self.program.read_bytes()

    def install(self, device: Device) -> str:
        """Stage the files, and return the start of a command that becomes the program. Add its arguments."""
        folder = device.stage_programs(self.hashes)
        variables = {**library_paths(device, folder), **self.environment}
        exports = command("export", *(f"{name}={value}" for name, value in variables.items()))
        return f"{exports} && {command('exec', f'{folder}/{self.program.name}')}"


@dataclass(frozen=True)
class ForeignRunner(Engine):
    """One of ExecuTorch's own programs, which is launched anew for each request."""

    plan_keys = frozenset({"runner", "runner_env"})

    binary: Binary
    executorch: str | None
    """The binary does not say."""
    beside: Binary | None = None
    """For llama_main, the executor_runner of the same build."""

    @classmethod
    def is_named_by(cls, plan: Plan) -> bool:
        return bool(plan.runner) and cls.name in find_programs(plan)

    @classmethod
    def open(cls, plan: Plan, platform: Platform, version: str | None) -> Self:
        version = declared_version(plan)
        programs = find_programs(plan)
        if cls.name not in programs:
            raise ExecubenchError(f"The runner is no {cls.name}, and none lies beside it. Leave out {Option.ENGINE}.")
        return cls(programs.pop(cls.name), version, programs.get(EXECUTOR_RUNNER))

    def blockers(self, plan: Plan, checks_contract: bool) -> list[str]:
        return [LACKS_CONTRACT] if checks_contract else []

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        return RuntimeIdentity(
            executorch=self.executorch or "unknown",
            executorch_declared=self.executorch is not None,
            engine=self.name,
            engine_sha256=self.binary.sha256,
            threads=threads,
            timing_source=self.timings[0].source,
            cache_mode="off",
            environment=dict(self.binary.environment) or None,
        )


@dataclass
class Launches:
    """A job's launches of such a program."""

    device: Device
    log: Path
    pid: int | None = field(default=None, kw_only=True)
    lost: Death | None = field(default=None, kw_only=True)

    def running(
        self, endpoint: Endpoint | TensorEndpoint, spec: JobSpec, log: str, load: Load, caveats: Sequence[str]
    ) -> RunningEngine:
        # Both programs log the size of the thread pool when they set it.
        counts = re.findall(r"Resetting threadpool with num threads = ([1-9][0-9]{0,3})\b", log)
        runtime = spec.runtime.model_copy(update={"threads": int(counts[-1]) if counts else spec.runtime.threads})
        return RunningEngine(endpoint, Watched(lambda: self.pid), runtime, load, lambda: self.lost, caveats)

    def keep_log(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8") as kept:
            kept.write(text)


def library_paths(device: Device, folder: str) -> dict[str, str]:
    """Return the variables that lead a program to the libraries in a folder."""
    if device.system == "darwin":
        return {"DYLD_LIBRARY_PATH": folder}
    # Qualcomm's DSP looks for its libraries on a path of its own.
    return {"LD_LIBRARY_PATH": folder, "ADSP_LIBRARY_PATH": folder}


def declared_version(plan: Plan) -> str | None:
    """Return the ExecuTorch version that a plan states for its runner, which can't be asked."""
    if len(plan.runtimes) > 1:
        raise ExecubenchError(f"A runner binary has one ExecuTorch version. Name only that one with {Option.RUNTIME}.")
    return next(iter(plan.runtimes), None)


def find_programs(plan: Plan) -> dict[str, Binary]:
    """Return the llama_main and the executor_runner that a plan's `runner` names or lies beside, by those names."""
    if not plan.runner:
        raise ExecubenchError(f"This engine is a program of your own build. Pass its path with {Option.RUNNER}.")
    if plan.require_contract:
        raise ExecubenchError("A runner does not speak the benchmark contract. Take require_contract out.")
    given = Path(plan.runner).expanduser()
    folder = given if given.is_dir() else given.parent
    names = [name for name in (LLAMA_MAIN, EXECUTOR_RUNNER) if (folder / name).is_file()]
    found = {name: Binary.read(folder / name, plan.runner_env) for name in names}
    if not given.is_dir():
        binary = Binary.read(given, plan.runner_env)
        by_name = next((name for name in (EXECUTOR_RUNNER, LLAMA_MAIN) if name in given.name), None)
        by_flags = EXECUTOR_RUNNER if binary.has_flag("num_executions") else LLAMA_MAIN
        found[by_name or plan.engine or by_flags] = binary
    if not found:
        raise ExecubenchError(
            f"{folder} holds neither {LLAMA_MAIN} nor {EXECUTOR_RUNNER}. Give the program's own path."
        )
    for name, binary in found.items():
        _require_supported(name, binary)
    return found


def _require_supported(kind: str, binary: Binary) -> None:
    name = binary.program.name
    if name.startswith("qnn_") or any(map(binary.has_flag, QUALCOMM_FLAGS)):
        raise ExecubenchError(f"{name} is one of Qualcomm's own runners. {UNSUPPORTED}")
    # A script may only pass its arguments on, so a program must show another of llama_main's flags.
    if kind == LLAMA_MAIN and binary.has_flag("tokenizer_path") and not binary.has_flag("prompt_file"):
        raise ExecubenchError(f"{name} has no --prompt_file. {TOO_OLD}{UNSUPPORTED}")


def describe_crash(name: str, ended: Finished, log: str) -> str:
    if ended.code in CANNOT_EXECUTE or "CANNOT LINK EXECUTABLE" in ended.stderr:
        return (
            f"{name} can't be started on this device. Build it for the device's system and processor, and put the "
            f"libraries that it needs beside it. The shell said: {' '.join(log.split())[-600:]}"
        )
    if flag := UNKNOWN_FLAG.search(log):
        return f"{name} does not know --{flag[1]}. {TOO_OLD if name == LLAMA_MAIN else ''}{UNSUPPORTED}"
    number = signal_of(ended.code)
    how = describe_exit(-number if number else ended.code)
    if number == SIGKILL:
        return f"{name} {how}."
    last_words = error_lines(log) or " ".join(log.strip().splitlines()[-3:])[-600:]
    return f"{name} {how}. {describe_failure(last_words)}".strip()
