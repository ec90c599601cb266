"""A probe as a unit of work."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from execubench.common.hashing import sha256_json
from execubench.common.text import slug
from execubench.devices.farm import FarmPhone
from execubench.devices.registry import checked_device
from execubench.harness.assignments import DEVICE, Assignment
from execubench.plans.units import WorkUnit
from execubench.schemas.protocol import MEASUREMENT_VERSION
from execubench.store.base import Store, new_folder_name

KIND = "probes"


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
