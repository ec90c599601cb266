"""One of ExecuTorch's own programs, with the shared libraries that lie beside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGKILL

from execubench.devices.base import Device
from execubench.devices.shell import SIGNALLED, DeviceError, Finished, command
from execubench.environments.child import describe_exit
from execubench.errors import ExecubenchError
from execubench.hashing import sha256_file, sha256_json
from execubench.pte.codes import describe_failure
from execubench.schemas.job import RuntimeIdentity, TimingSource

MAX_LIBRARIES = 200
CANNOT_EXECUTE = (126, 127)
LOG_LINES = 200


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
                f"{path} is not a file. Give the path of the runner; docs/phones.md says how to build it."
            )
        libraries = sorted(each for each in path.parent.glob("*.so") if each.is_file())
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

    def identity(
        self, engine: str, executorch: str | None, threads: int | None, timing: TimingSource
    ) -> RuntimeIdentity:
        """A binary does not say which ExecuTorch it has."""
        return RuntimeIdentity(
            executorch=executorch or "unknown",
            executorch_declared=executorch is not None,
            engine=engine,
            engine_sha256=self.sha256,
            threads=threads,
            timing_source=timing,
            cache_mode="off",
        )

    def has_flag(self, name: str) -> bool:
        """A program keeps the names of its flags as text."""
        return name.encode() in self.program.read_bytes()

    def install(self, device: Device, folder: str) -> str:
        """Gives the start of a command that becomes the program: add its arguments. ``folder`` is a scratch folder."""
        for file, sha256 in self.hashes.items():
            staged = device.stage(file, sha256)
            # A copy, to make it executable without touching the user's file.
            placing = ("cp",) if file == self.program else ("ln", "-s")
            if (placed := device.run(command(*placing, staged, f"{folder}/{file.name}"))).code:
                raise DeviceError(f"Can't set up {file.name} on the device: {placed.said}")
        program = f"{folder}/{self.program.name}"
        device.run(command("chmod", "755", program))
        # Qualcomm's DSP looks for its libraries on a path of its own.
        variables = {"LD_LIBRARY_PATH": folder, "ADSP_LIBRARY_PATH": folder, **self.environment}
        return f"{command('export', *(f'{k}={v}' for k, v in variables.items()))} && exec {command(program)}"


def runtime_log(device: Device, pid: int, most_lines: int = LOG_LINES) -> str:
    """Android builds of ExecuTorch log to logcat and not to stderr. Other systems have none."""
    lines = device.run(f"logcat -d --pid={pid} -s ExecuTorch 2>/dev/null").stdout.splitlines(keepends=True)
    return device.scrubbed("".join(lines[-most_lines:]))


def describe_crash(name: str, ended: Finished, log: str) -> str:
    if ended.code in CANNOT_EXECUTE or "CANNOT LINK EXECUTABLE" in ended.stderr:
        return (
            f"{name} can't be started on this device. Build it for the device's system and processor, and put the "
            f"libraries that it needs beside it. The shell said: {' '.join(log.split())[-600:]}"
        )
    how = describe_exit(SIGNALLED - ended.code if SIGNALLED < ended.code < SIGNALLED + 32 else ended.code)
    lines = [] if ended.code == SIGNALLED + SIGKILL else log.strip().splitlines()
    # ExecuTorch marks its errors E or F, at the start of the line or before logcat's tag.
    errors = [
        line for line in lines if line.startswith(("E ", "F ", "ERROR")) or " E Exec" in line or " F Exec" in line
    ]
    return f"{name} {how}. {describe_failure(' '.join((errors or lines)[-3:])[-600:])}".strip()
