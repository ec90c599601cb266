"""The phones of a pool, and what probing them found."""

import logging
from dataclasses import dataclass
from pathlib import Path

from execubench.devicefarm.aws.api import Farm, Json
from execubench.devicefarm.aws.catalogue import (
    OLDEST_ANDROID,
    android_devices,
    is_physical_android,
    keep_snapshot,
    major_version,
)
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.cost import MIN_MINUTES, OVERRUN_MINUTES
from execubench.devicefarm.budget.reservation import checked_ceiling
from execubench.devices.phones import FarmPhone
from execubench.errors import ExecubenchError, GateError
from execubench.options import Option
from execubench.schemas.device import DeviceRecord
from execubench.store.base import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probed:
    catalogue: Path
    records: list[DeviceRecord]
    missing: dict[str, str]
    device_minutes: float

    def as_json(self) -> Json:
        devices = [record.model_dump(mode="json") for record in self.records]
        return {
            "catalogue": str(self.catalogue),
            "devices": devices,
            "missing": self.missing,
            "device_minutes": self.device_minutes,
        }


@dataclass(frozen=True)
class Pool:
    catalogue: Path
    """Today's snapshot."""
    arns: dict[FarmPhone, str]


def require_ceiling_for_a_probe(ceiling: float | None) -> None:
    each_minutes = MIN_MINUTES + OVERRUN_MINUTES
    if (checked_ceiling(ceiling) or 0) < each_minutes:
        raise GateError(
            f"A probe can use {each_minutes} paid minutes a phone. Allow them with {Option.MAX_DEVICE_MINUTES}."
        )


def read_pool(site: Site, pool_arn: str, store: Store) -> Pool:
    """Keep a snapshot of the catalogue, and list the phones of a pool that can be probed."""
    farm = Farm(site)
    snapshot = keep_snapshot(android_devices(farm), store.root, site.rehearsal)
    store.share(snapshot)
    pool = farm.call("get_device_pool_compatibility", devicePoolArn=pool_arn, testType="APPIUM_PYTHON")
    listed = [each["device"] for each in pool.get("compatibleDevices", [])]
    usable = [each for each in listed if is_physical_android(each) and major_version(each) >= OLDEST_ANDROID]
    if left_out := len(listed) + len(pool.get("incompatibleDevices", [])) - len(usable):
        log.warning("Leaving out %d devices that are no phones with Android %d or later", left_out, OLDEST_ANDROID)
    if not usable:
        raise ExecubenchError("The pool has no phone to probe. Check its rules.")
    return Pool(snapshot, {FarmPhone(each["name"], each["os"], None): each["arn"] for each in usable})
