"""Devices by the names that plans use."""

from execubench.devices.adb.device import AdbDevice
from execubench.devices.base import Device
from execubench.devices.host import Host
from execubench.devices.names import checked_device


def open_device(name: str) -> Device:
    name = checked_device(name)
    return Host() if name == "host" else AdbDevice(name)
