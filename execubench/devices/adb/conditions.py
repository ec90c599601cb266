"""The state of a phone that no sample holds: its screen, its power, and the CPUs that a process may use."""

import re

from execubench.devices.android.cpufreq import cpu_list
from execubench.devices.android.lines import pairs, short_lines
from execubench.devices.base import Device
from execubench.schemas.job import Conditions

# `dumpsys power` is long, and names the apps that hold wake locks, so only these lines leave the phone.
POWER = "dumpsys power | grep -E '^ *m(Wakefulness|IsPowered)='"
# A screen saver lights the screen. An always-on display does not count.
SCREEN = {"Awake": "on", "Dreaming": "on", "Dozing": "off", "Asleep": "off"}
SUPPLY = {"true": "external", "false": "battery"}


def read_conditions(device: Device, pid: int | None) -> Conditions:
    said = device.run(f"grep Cpus_allowed_list /proc/{pid or '$$'}/status; {POWER}").stdout
    listed = re.search(r"^Cpus_allowed_list:(.*)", said, re.MULTILINE)
    cpus = cpu_list(listed[1]) if listed else ()
    power = pairs(short_lines(said), "=")
    found = {
        "allowed_cpus": list(cpus) or None,
        "clock_domains": [each.name for each in device.record.clock_domains if set(each.cpus) & set(cpus)] or None,
        "screen": SCREEN.get(power.get("mWakefulness", "")),
        "power": SUPPLY.get(power.get("mIsPowered", "")),
    }
    return Conditions.model_validate(found)
