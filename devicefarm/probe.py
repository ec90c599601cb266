"""Runs only the probe, on every phone of a pool."""

import logging
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from execubench.devicefarm.api import Json
from execubench.devicefarm.booking import checked_ceiling
from execubench.devicefarm.catalogue import (
    OLDEST_ANDROID,
    android_devices,
    is_physical_android,
    keep_snapshot,
    major_version,
)
from execubench.devicefarm.dispatch import CARRIER, Dispatcher
from execubench.devicefarm.driver import Driver
from execubench.devicefarm.session import farm_session, within
from execubench.devicefarm.sharding import MIN_MINUTES, OVERRUN_MINUTES
from execubench.devicefarm.site import Site, checked_arn
from execubench.devicefarm.work import Work
from execubench.devices.build import keep_record
from execubench.devices.farm import FarmPhone
from execubench.errors import ExecubenchError, GateError
from execubench.harness.order import Errand
from execubench.harness.remote import DEVICE
from execubench.hashing import sha256_json
from execubench.schemas.device import DeviceRecord
from execubench.schemas.plan import FarmSettings
from execubench.store.local import KEY_LENGTH, Store
from execubench.store.records import read_record

log = logging.getLogger(__name__)

PROBE_S = 30


class ProbeWork(Work):
    """A phone is probed once a day, however often that is asked for."""

    pieces = ({0: PROBE_S},)

    def __init__(self, phone: FarmPhone, store: Store, rehearsal: bool) -> None:
        self.phone, self.store = phone, store
        self.key = sha256_json(["probe", phone.device_id(rehearsal), f"{datetime.now(UTC):%F}"])

    def record(self) -> DeviceRecord | None:
        files = (folder / DEVICE for folder in self.store.sound_folders("probes", self.key))
        return next((read_record(file, DeviceRecord) for file in files if file.exists()), None)

    def done(self) -> set[int]:
        return {0} if self.record() else set()

    def new_folder(self) -> str:
        return f"probes/{self.phone.slug}-{self.key[:KEY_LENGTH]}-r1-{secrets.token_hex(3)}"

    def errand(self, folder: str, positions: Collection[int]) -> Errand:
        return Errand(folder=folder)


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


def probe_pool(
    site: Site,
    pool_arn: str,
    store: Store,
    ceiling: float | None,
    carrier: Path | None,
    flow_run: str | None = None,
    approve: Callable[[float], object] | None = None,
) -> Probed:
    """Each phone gets a run of its own, so a pool that grows meanwhile can't pass the ceiling."""
    pool_arn, each_minutes, _ = checked_arn(pool_arn, "devicepool"), MIN_MINUTES + OVERRUN_MINUTES, site.project
    if (checked_ceiling(ceiling) or 0) < each_minutes:
        raise GateError(f"A probe can use {each_minutes} paid minutes a phone. Allow them with --max-device-minutes.")
    with farm_session(site, store, flow_run) as session:
        farm, settings = session.steps.farm, FarmSettings()
        snapshot = keep_snapshot(android_devices(farm), store.root, site.rehearsal)
        store.share(snapshot)
        pool = farm.call("get_device_pool_compatibility", devicePoolArn=pool_arn, testType="APPIUM_PYTHON")
        listed = [each["device"] for each in pool.get("compatibleDevices", [])]
        usable = [each for each in listed if is_physical_android(each) and major_version(each) >= OLDEST_ANDROID]
        if left_out := len(listed) + len(pool.get("incompatibleDevices", [])) - len(usable):
            log.warning("Leaving out %d devices that are no phones with Android %d or later", left_out, OLDEST_ANDROID)
        if not usable:
            raise ExecubenchError("The pool has no phone to probe. Check its rules.")
        arns = {FarmPhone(each["name"], each["os"], None): each["arn"] for each in usable}
        works = [ProbeWork(phone, store, site.rehearsal) for phone in arns]
        booking = session.book(works, None, within(ceiling))
        if approve and booking.unsent_minutes:
            approve(booking.unsent_minutes)
        by_key = {(work.key, 1): work for work in works}
        devices = {phone.spelling: arn for phone, arn in arns.items()}
        dispatcher = Dispatcher(farm, dict(by_key), booking.runs, settings, carrier or CARRIER, devices)
        dispatcher.check()
        driver = Driver(session.steps, [run.name for run in booking.runs], dispatcher, settings)
        ended = {run.claims[0].work: driver.wait_for(run.name) for run in booking.runs}
    records = {work: work.record() for work in works}
    for record in filter(None, records.values()):
        keep_record(record, store.root)
    missing = {work.phone.name: " ".join(ended[work.key].problems) for work, record in records.items() if not record}
    return Probed(snapshot, list(filter(None, records.values())), missing, sum(run.minutes for run in ended.values()))
