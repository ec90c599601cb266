"""The unit of work: a job, a comparison or a probe."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from execubench.common.hashing import sha256_json
from execubench.common.text import slug
from execubench.devices.phones import FarmPhone
from execubench.devices.registry import checked_device, kind_of
from execubench.harness.assignments import DEVICE, Assignment
from execubench.schemas.protocol import MEASUREMENT_VERSION
from execubench.store.base import Store, new_folder_name

KIND = "probes"


class WorkUnit(ABC):
    """Work that fills one folder of the store. Folders are named as in `raw/ID`."""

    @property
    @abstractmethod
    def label(self) -> str:
        """What the terminal and Prefect call it."""

    @property
    def activity(self) -> str:
        """What the terminal says while it runs."""
        return "measuring"

    @property
    @abstractmethod
    def key(self) -> str:
        """A hash of all that decides its result, apart from the replicate."""

    @property
    @abstractmethod
    def replicate(self) -> int: ...

    @property
    @abstractmethod
    def device_name(self) -> str:
        """As a plan spells it."""

    @property
    def is_paid(self) -> bool:
        return kind_of(self.device_name) == "farm"

    @abstractmethod
    def stored_folder(self, store: Store) -> str | None:
        """Return the folder that already answers for it, if the store has one."""

    @abstractmethod
    def new_folder(self) -> str:
        """Name a folder for an attempt at it."""

    @abstractmethod
    def assignment(self, folder: str) -> Assignment:
        """Return what the harness needs to do it, here or on a test host."""

    def finished_rows(self, store: Store) -> set[int]:
        """Return the positions of the rows that the store has. Work that can't be divided is one row."""
        return {0} if self.stored_folder(store) else set()

    def part(self, positions: Collection[int]) -> Self:
        """Return the work of some of its rows."""
        return self


@dataclass(frozen=True)
class UnitResult:
    """Where a unit of work ended up. Work that failed has a folder too, whose record says why."""

    folder: str
    error: BaseException | None = None
    """Why the folder is missing, or is not safely in the store."""
    failure: BaseException | None = None
    """Why the work in it failed, if this process saw that."""

    def require_folder(self) -> str:
        if self.error:
            raise self.error
        return self.folder


def reuses_contended() -> bool:
    """Say whether contended work answers for a later run here, as it should on a machine that is never quiet."""
    return os.environ.get("EXECUBENCH_REUSE_CONTENDED", "").lower() in ("1", "true", "yes")


@dataclass(frozen=True)
class PlannedProbe(WorkUnit):
    spelling: str
    device_id: str
    period: str
    """One probe of the device answers for this long."""

    @classmethod
    def of_local_device(cls, name: str) -> Self:
        """Plan a probe that is never cached: it is free, and the user may have changed the phone."""
        name = checked_device(name)
        return cls(name, name, datetime.now(UTC).isoformat())

    @classmethod
    def of_farm_phone(cls, phone: FarmPhone, rehearsal: bool) -> Self:
        """Plan a probe that is paid for once a day, however often it is asked for."""
        return cls(phone.spelling, phone.device_id(rehearsal), f"{datetime.now(UTC):%F}")

    @property
    def label(self) -> str:
        return f"probe of {self.spelling}"

    @property
    def key(self) -> str:
        return sha256_json(["probe", MEASUREMENT_VERSION, self.device_id, self.period])

    @property
    def replicate(self) -> int:
        return 1

    @property
    def device_name(self) -> str:
        return self.spelling

    def stored_folder(self, store: Store) -> str | None:
        folders = (folder for folder in store.sound_folders(KIND, self.key) if (folder / DEVICE).exists())
        return next((f"{KIND}/{folder.name}" for folder in folders), None)

    def new_folder(self) -> str:
        return f"{KIND}/{new_folder_name(slug(self.spelling), self.key, self.replicate)}"

    def assignment(self, folder: str) -> Assignment:
        return Assignment(folder=folder)
