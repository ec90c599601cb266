"""The device seam."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from execubench.devices.shell import Finished, Stream
from execubench.errors import ExecubenchError
from execubench.hashing import sha256_file, sha256_text
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import PerformanceMode
from execubench.text import slug

COMMAND_TIMEOUT_S = 60


@dataclass(frozen=True)
class Watched:
    """The process whose memory is sampled."""

    pid: Callable[[], int | None]
    """None between the launches of an engine that starts anew for each request."""
    status: Callable[[], Mapping[str, Any]] | None = None
    """What a server says of itself, for a device that hides /proc."""


class Sensors(Protocol):
    """Readings by the field names of a sample. Each source fails alone, and leaves its reason in ``missing``.

    ``memory_and_clocks`` is quick. The others may be slow, and are called beside it from another thread.
    """

    missing: dict[str, str]

    def memory_and_clocks(self) -> dict[str, Any]: ...

    def pss(self) -> dict[str, Any]: ...

    def heat(self) -> dict[str, Any]: ...


class Device(ABC):
    """Paths on a device are strings. Commands are for a POSIX shell: quote their words with ``shell.command``."""

    name: str
    """As a plan can spell it."""
    lock_name: str
    """Equal in every process of this machine that reaches the same unit."""

    @abstractmethod
    def stream(self, command: str) -> AbstractContextManager[Stream]:
        """Leaving the block ends the command, and whatever it has started."""

    def run(self, command: str, timeout_s: float = COMMAND_TIMEOUT_S) -> Finished:
        with self.stream(command) as running:
            return running.finish(timeout_s)

    @abstractmethod
    def push(self, file: Path, to: str) -> None:
        """Missing folders are made."""

    @abstractmethod
    def pull(self, path: str, to: Path) -> None:
        """After a failure there is nothing at ``to``."""

    @abstractmethod
    def forward(self, port: int) -> AbstractContextManager[int]:
        """A port of this machine's loopback that leads to one of the device's."""

    @abstractmethod
    def scratch(self) -> AbstractContextManager[str]:
        """A new folder, removed at the end of the block."""

    @abstractmethod
    def stage(self, file: Path, sha256: str, to: str | None = None) -> str:
        """Put a file where an engine can read it, unless it is there already, and check its hash there."""

    @abstractmethod
    def probe(self, dumps: Path | None = None) -> DeviceRecord:
        """Identify the device, and keep what was read in the folder ``dumps``."""

    @abstractmethod
    def sensors(self, watched: Watched) -> AbstractContextManager[Sensors]: ...

    @abstractmethod
    def fixed_performance(self, report: Callable[[PerformanceMode], None]) -> AbstractContextManager[None]:
        """Hold the mode for the block. ``report`` gets what was read back, after setting and after restoring."""

    @abstractmethod
    def undo_leftovers(self) -> None:
        """Undo what a job that was cut off has left. Only for the holder of the device's lock."""

    def scrubbed(self, text: str) -> str:
        """Without the device's own identifiers. Whatever a device printed passes through this before it is kept."""
        return text


def require_unchanged(file: Path, sha256: str) -> None:
    if sha256_file(file) != sha256:
        raise ExecubenchError(f"{file.name} has changed since the run was planned. Run again.")


def device_id(model: str, os_version: str, fingerprint_sha256: str) -> str:
    return f"{slug(model)}-{slug(os_version)}-{fingerprint_sha256[:8]}"


def as_rehearsal(record: DeviceRecord) -> DeviceRecord:
    """So that nothing from a rehearsal can pool with a phone's results, or pass for them."""
    model = f"Rehearsal on {record.model}"
    own_id = device_id(model, record.os_version, record.fingerprint_sha256)
    return record.model_copy(update={"id": own_id, "model": model, "kind": "stand-in"})


def unit_hash(salt: str, identifier: str) -> str:
    return sha256_text(f"{salt}\0{identifier}")[:16]
