"""The device seam."""

from pathlib import Path
from typing import Any, Protocol

from execubench.hashing import sha256_text
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import JobSpec
from execubench.text import slug


class Sensors(Protocol):
    """Readings by the field names of a sample. Each source fails alone, and leaves its reason in ``missing``."""

    missing: dict[str, str]

    def memory(self) -> dict[str, Any]: ...

    def pss(self) -> dict[str, Any]:
        """Apart from the rest of memory, since reading it walks the process's page tables."""

    def clocks(self) -> dict[str, Any]: ...

    def heat(self) -> dict[str, Any]: ...


class Device(Protocol):
    def probe(self, dumps: Path | None = None) -> DeviceRecord:
        """Identify the device, and keep what was read in the folder ``dumps``."""

    def stage(self, file: Path, sha256: str) -> Path:
        """Put a file where an engine can read it, and check its hash there."""

    def sensors(self, pid: int) -> Sensors: ...

    def billed_minutes(self, spec: JobSpec) -> float:
        """The most that a job can cost."""


def device_id(model: str, os_version: str, fingerprint_sha256: str) -> str:
    return f"{slug(model)}-{slug(os_version)}-{fingerprint_sha256[:8]}"


def unit_hash(salt: str, identifier: str) -> str:
    return sha256_text(f"{salt}\0{identifier}")[:16]
