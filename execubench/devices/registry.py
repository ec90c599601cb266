"""Devices by the names that plans use."""

from collections.abc import Callable

from execubench.devices.base import Device
from execubench.devices.host import Host
from execubench.errors import ExecubenchError, choices_hint

DEVICES: dict[str, Callable[[], Device]] = {"host": Host}


def open_device(name: str) -> Device:
    kind = name.partition(":")[0].strip().casefold()
    if kind not in DEVICES or ":" in name:
        # Only the kind is quoted: the rest may be a serial number.
        raise ExecubenchError(f"execubench can't measure on a device of kind {kind!r}. {choices_hint(kind, DEVICES)}")
    return DEVICES[kind]()
