"""Takes back all that execubench keeps on a phone between jobs."""

from execubench.devices.adb.undo import HOME
from execubench.devices.base import Device
from execubench.devices.shell import DeviceError
from execubench.engines.execuserve.app import models_folder
from execubench.engines.execuserve.build import PACKAGES
from execubench.engines.execuserve.staging import KINDS, STAGED


def clean_phone(device: Device) -> int:
    """Remove execubench's files from a phone, and return the bytes freed. Only for the holder of the device's lock.

    The app stays installed, with the models that it had before.
    """
    stems = [f"{models_folder(package)}/*-{STAGED}-{'[0-9a-f]' * 8}" for package in PACKAGES]
    ours = " ".join([HOME, *(f"{stem}.{kind}" for stem in stems for kind in KINDS)])
    device.undo_leftovers()
    sizes = device.run(f"du -sk {ours} 2>/dev/null").stdout.splitlines()
    if (removed := device.run(f"rm -rf {ours}")).code:
        raise DeviceError(f"The phone kept some of execubench's files: {removed.said}")
    return 1024 * sum(int(line.split()[0]) for line in sizes if line[:1].isdecimal())
