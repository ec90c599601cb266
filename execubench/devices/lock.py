"""Only one execubench process uses a device at a time."""

from contextlib import AbstractContextManager

from execubench.files import exclusive
from execubench.locations import cache_dir
from execubench.schemas.device import DeviceRecord

WAIT_S = 6 * 3600


def using(device: DeviceRecord) -> AbstractContextManager[None]:
    return exclusive(cache_dir("devices") / f"{device.unit}.lock", "measuring on this device", WAIT_S)
