"""Devices by the names that plans use."""

from execubench.devices.adb.device import AdbDevice
from execubench.devices.base import Device
from execubench.devices.host import Host
from execubench.devices.names import checked_device, kind_of
from execubench.errors import ExecubenchError


def open_device(name: str) -> Device:
    name = checked_device(name)
    if kind_of(name) == "farm":
        raise ExecubenchError("A phone in Device Farm can't be reached from here. Use `execubench devicefarm probe`.")
    return Host() if name == "host" else AdbDevice(name)
