"""The device seam: a device, and a command that runs in its shell.

Every wait for a command has a deadline for the whole, not for each read.
"""

import os
import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file, sha256_json, sha256_text
from execubench.common.locations import machine_secret
from execubench.common.text import slug
from execubench.errors import ExecubenchError
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import Conditions, Meter, PerformanceMode

MAX_OUTPUT_BYTES = 64 * MIB
SIGNALLED = 128

COMMAND_TIMEOUT_S = 60

ANDROID_ONLY = "Only Android has a fixed-performance mode. Leave it out for this machine."


class DeviceError(ExecubenchError):
    """A device did not do what it was asked."""


class DeviceLostError(DeviceError):
    """The device can't be reached any more."""


class DeviceTimeoutError(DeviceError):
    pass


class NoMeterError(ExecubenchError):
    """A device's energy can't be read. The message goes on from "unknown, since"."""


@dataclass(frozen=True)
class Finished:
    code: int
    """As a shell gives it: 128 plus the number of the signal, where one ended the command."""
    stdout: str
    stderr: str

    @property
    def said(self) -> str:
        """Its last words, for a message."""
        return " ".join(f"{self.stdout} {self.stderr}".split())[-400:] or f"nothing (exit code {self.code})"


def signal_of(code: int) -> int | None:
    """Return the signal that a shell's exit code stands for. A higher code, such as 255, is the program's own."""
    return code - SIGNALLED if SIGNALLED < code < SIGNALLED + 32 else None


def command(*words: object) -> str:
    """Quote words into a shell command. Each word reaches the program as it is, whatever it holds."""
    return shlex.join(map(str, words))


class Stream(ABC):
    pid: int
    """Of the shell, and so of a program that it runs with `exec`."""

    def __init__(self) -> None:
        self.code: int | None = None
        self._stdout = bytearray()
        self._stderr = bytearray()

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def close_input(self) -> None: ...

    @abstractmethod
    def _receive(self, timeout_s: float) -> None:
        """Wait up to the timeout for more output or for the exit code, and keep what came."""

    def read_until(self, marker: bytes, timeout_s: float) -> str | None:
        """Return the output before the next marker. None if the command ends without one."""
        if not self._wait_until(lambda: marker in self._stdout, timeout_s):
            return None
        at = self._stdout.index(marker)
        found = self._stdout[:at]
        del self._stdout[: at + len(marker)]
        return found.decode(errors="replace")

    def await_output(self, size: int, timeout_s: float) -> bool:
        """Wait, and say whether the command printed this many bytes before it ended."""
        return self._wait_until(lambda: len(self._stdout) >= size, timeout_s)

    def read_stderr(self, timeout_s: float) -> str:
        """Wait up to the timeout for any output or the exit code, and return the new part of stderr."""
        if not self._stderr and self.code is None:
            self._receive(timeout_s)
        text = self._stderr.decode(errors="replace")
        self._stderr.clear()
        self._stdout.clear()
        return text

    def finish(self, timeout_s: float) -> Finished:
        self.close_input()
        self._wait_until(lambda: False, timeout_s)
        assert self.code is not None
        return Finished(self.code, self._stdout.decode(errors="replace"), self._stderr.decode(errors="replace"))

    def _wait_until(self, has_come: Callable[[], bool], timeout_s: float) -> bool:
        """Take output until the awaited part has come or the command has ended, and say whether it has come."""
        deadline = time.monotonic() + timeout_s
        while not has_come() and self.code is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise DeviceTimeoutError(f"A command on the device did not end within {timeout_s:g} s.")
            self._receive(left)
            if len(self._stdout) + len(self._stderr) > MAX_OUTPUT_BYTES:
                limit = MAX_OUTPUT_BYTES // MIB
                raise DeviceError(f"A command on the device printed over {limit} MiB, and was stopped.")
        return has_come()


@dataclass(frozen=True)
class Watched:
    """The process whose memory is sampled."""

    pid: Callable[[], int | None]
    """None between the launches of an engine that starts anew for each request."""
    status: Callable[[], Mapping[str, Any]] | None = None
    """What a server says of itself, for a device that hides /proc."""


@dataclass(frozen=True)
class Staged:
    """A file on a device whose hash has been checked."""

    path: str
    sha256: str
    stamp: str
    """From before it was hashed."""


class Sensors(Protocol):
    """Readings by the field names of a sample. Each source fails alone, and leaves its reason in ``missing``.

    ``memory_and_clocks`` and ``processor_times`` are quick. The others may be slow, and are called beside them from
    another thread.
    """

    missing: dict[str, str]

    def memory_and_clocks(self) -> dict[str, Any]: ...

    def processor_times(self) -> dict[str, Any]: ...

    def pss(self) -> dict[str, Any]: ...

    def heat(self) -> dict[str, Any]: ...


class EnergyMeter(Protocol):
    """Readings by the field names of an energy reading."""

    meter: Meter

    def read(self) -> dict[str, Any]: ...

    def finish(self) -> Iterable[dict[str, Any]]:
        """Return the readings that the device has kept by itself, with their times."""


class Device(ABC):
    """Paths on a device are strings. Commands are for a POSIX shell: quote their words with ``command``."""

    spellings: ClassVar[Sequence[str]]
    """The forms of its name, for messages."""
    system: ClassVar[str]
    """android, or its name in `sys.platform`."""
    name: str
    """As a plan can spell it."""
    lock_name: str
    """Equal in every process of this machine that reaches the same unit."""
    programs_folder: str
    """Where `stage_programs` puts its folders."""
    _record: DeviceRecord | None = None

    @abstractmethod
    def __init__(self, name: str) -> None:
        """Reach the device that a checked name stands for."""

    @classmethod
    @abstractmethod
    def checked_address(cls, address: str) -> str:
        """Return what follows the colon of a name, in a form that records and logs may hold."""

    @property
    @abstractmethod
    def architecture(self) -> str:
        """Its processor's, as Linux spells it."""

    @abstractmethod
    def stream(self, command: str) -> AbstractContextManager[Stream]:
        """Start a command. Leaving the block ends the command, and whatever it has started."""

    def run(self, command: str, timeout_s: float = COMMAND_TIMEOUT_S) -> Finished:
        """Run a command to its end. It has no input, so it never waits for an end of input that adb has lost."""
        with self.stream(f"exec </dev/null; {command}") as running:
            return running.finish(timeout_s)

    @abstractmethod
    def push(self, file: Path, to: str) -> None:
        """Copy a file to the device. Missing folders are made."""

    @abstractmethod
    def pull(self, path: str, to: Path) -> None:
        """Copy a file from the device. After a failure there is nothing at ``to``."""

    @abstractmethod
    def forward(self, port: int) -> AbstractContextManager[int]:
        """Yield a port of this machine's loopback that leads to one of the device's."""

    @abstractmethod
    def scratch(self) -> AbstractContextManager[str]:
        """Yield a new folder, removed at the end of the block."""

    @abstractmethod
    def stage(self, file: Path, sha256: str, to: str | None = None) -> str:
        """Put a file where an engine can read it, unless it is there already, and check its hash there.

        The file is added to ``staged``.
        """

    @cached_property
    def staged(self) -> list[Staged]:
        """Every file that has been staged, in order."""
        return []

    @abstractmethod
    def stamps(self, paths: Sequence[str]) -> list[str]:
        """Return a stamp for each file: a text that changes with any write, or when the file is replaced.

        Empty for a file that is not there.
        """

    def stage_programs(self, hashes: Mapping[Path, str]) -> str:
        """Put a program and its libraries in one folder that stays, with permission to run, and return the folder."""
        folder = self.folder_for(hashes)
        expected = {file.name: sha256 for file, sha256 in hashes.items()}
        paths = {file: f"{folder}/{file.name}" for file in hashes}
        stamps = self._executable_stamps(list(paths.values()))
        present = self.hashes_in(folder)
        missing = [file for file in hashes if present.get(file.name) != expected[file.name]]
        for file in missing:
            require_unchanged(file, hashes[file])
            self.push(file, paths[file])
        if missing:
            stamps = self._executable_stamps(list(paths.values()))
            if not expected.items() <= self.hashes_in(folder).items():
                raise DeviceError("A program has another sha256 on the device than here. Try another cable or port.")
        self.staged.extend(Staged(paths[file], hashes[file], stamp) for file, stamp in zip(hashes, stamps, strict=True))
        return folder

    def _executable_stamps(self, paths: Sequence[str]) -> list[str]:
        # A needless chmod would change the stamp under a job that is running the program.
        self.run(f'for file in {command(*paths)}; do [ -x "$file" ] || chmod 755 "$file"; done')
        return self.stamps(paths)

    def folder_for(self, hashes: Mapping[Path, str]) -> str:
        """Return the folder in which `stage_programs` puts these files."""
        contents = sha256_json({file.name: sha256 for file, sha256 in hashes.items()})
        return f"{self.programs_folder}/{contents[:16]}"

    @abstractmethod
    def hashes_in(self, folder: str) -> dict[str, str]:
        """Return the sha256 of each file in a folder, by name. Empty if there is no such folder."""

    def probe(self, dumps: Path | None = None) -> DeviceRecord:
        """Identify the device, and keep what was read in the folder ``dumps``."""
        self._record = self._probe(dumps)
        return self._record

    @property
    def record(self) -> DeviceRecord:
        """What the last probe found."""
        return self._record or self.probe()

    def default_threads(self, allowed_cpus: Collection[int]) -> int:
        """Return how many performance cores a process may use, or else how many cores of any kind.

        A thread on an efficiency core holds up all the others at the end of each kernel.
        """
        fast = [core for core in self.record.cores if core.core_class == "performance" and core.cpu in allowed_cpus]
        return len(fast) or len(allowed_cpus) or 1

    def app_threads(self, for_llm: bool) -> int:
        """Return the count that the AAR's LlmModule takes, or its Module. Both count every core that is present."""
        cpus = [core.cpu for core in self.record.cores]
        return max(self.default_threads(cpus) - 1 if for_llm else len(cpus) // 2, 1)

    def conditions(self, pid: int | None) -> Conditions:
        """Return what the process may use and what state the device is in. Without a pid, that of a new process."""
        return Conditions()

    def footprint_kib(self, pid: int) -> int | None:
        """Return a process's physical footprint, which only macOS keeps."""
        return None

    @abstractmethod
    def _probe(self, dumps: Path | None) -> DeviceRecord: ...

    @abstractmethod
    def sensors(self, watched: Watched) -> AbstractContextManager[Sensors]: ...

    @abstractmethod
    def energy_meter(self, clock: Callable[[], int], is_rented: bool) -> AbstractContextManager[EnergyMeter]:
        """Leaving the block undoes what was changed for it. A device that has none raises ``NoMeterError``."""

    def fixed_performance(self, report: Callable[[PerformanceMode], None]) -> AbstractContextManager[None]:
        """Set the mode for the block. ``report`` gets what was read back, after setting and after restoring."""
        raise DeviceError(ANDROID_ONLY)

    def undo_leftovers(self) -> None:  # noqa: B027
        """Undo what a job that was cut off has left. Only for the holder of the device's lock."""

    def scrubbed(self, text: str) -> str:
        """Remove the device's own identifiers. Whatever a device printed passes through this before it is kept."""
        return text


def require_unchanged(file: Path, sha256: str) -> None:
    if sha256_file(file) != sha256:
        raise ExecubenchError(f"{file.name} has changed since the run was planned. Run again.")


def device_id(model: str, os_version: str, fingerprint_sha256: str) -> str:
    return f"{slug(model)}-{slug(os_version)}-{fingerprint_sha256[:8]}"


def as_rehearsal(record: DeviceRecord, playing: str | None = None) -> DeviceRecord:
    """Relabel a device, so that nothing from a rehearsal can pool with a phone's results, or pass for them.

    It gets another id for each phone that it is ``playing``, as those phones would have.
    """
    model = f"Rehearsal on {record.model}"
    fingerprint = sha256_json([record.fingerprint_sha256, playing]) if playing else record.fingerprint_sha256
    own_id = device_id(model, record.os_version, fingerprint)
    return record.model_copy(
        update={"id": own_id, "model": model, "kind": "stand-in", "fingerprint_sha256": fingerprint}
    )


def unit_hash(salt: str, identifier: str) -> str:
    return sha256_text(f"{salt}\0{identifier}")[:16]


def unit_salt() -> str:
    """Return the secret that makes a unit's hash useless for finding its serial number.

    Machines that share ``EXECUBENCH_UNIT_SALT`` give a phone the same hash.
    """
    return os.environ.get("EXECUBENCH_UNIT_SALT") or machine_secret("unit-salt")
