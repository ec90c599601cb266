"""What macOS tells of itself and of a process, without root. None of this has run on a Mac."""

import ctypes
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from typing import Literal

COMMAND_TIMEOUT_S = 10
RUSAGE_INFO_V4 = 4
THERMAL_PRESSURE = b"com.apple.system.thermalpressurelevel"


class ResourceUsage(ctypes.Structure):
    """`struct rusage_info_v4` of sys/resource.h."""

    _fields_ = (
        ("before", ctypes.c_uint64 * 9),
        ("ri_phys_footprint", ctypes.c_uint64),
        ("between", ctypes.c_uint64 * 20),
        ("ri_lifetime_max_phys_footprint", ctypes.c_uint64),
        ("after", ctypes.c_uint64 * 6),
    )


def is_here() -> bool:
    return sys.platform == "darwin"


def footprint_kib(pid: int) -> tuple[int, int] | None:
    """Return a process's physical footprint, and its highest so far. None if the process has gone."""
    usage = ResourceUsage()
    if _system().proc_pid_rusage(pid, RUSAGE_INFO_V4, ctypes.pointer(usage)) or not usage.ri_phys_footprint:
        return None
    return usage.ri_phys_footprint // 1024, usage.ri_lifetime_max_phys_footprint // 1024


def thermal_pressure() -> int | None:
    """Return the thermal pressure, from 0 (nominal) to 4."""
    token = ctypes.c_int()
    state = ctypes.c_uint64()
    if _system().notify_register_check(THERMAL_PRESSURE, ctypes.pointer(token)):
        return None
    failed = _system().notify_get_state(token, ctypes.pointer(state))
    _system().notify_cancel(token)
    return None if failed or state.value > 4 else state.value


def hardware_id() -> str | None:
    """Return the machine's UUID. Unlike its host name, that does not change with the network."""
    uuid = ctypes.create_string_buffer(16)
    timeout = (ctypes.c_long * 2)(COMMAND_TIMEOUT_S, 0)
    return None if _system().gethostuuid(uuid, timeout) else uuid.raw.hex()


def sysctl(name: str) -> str | None:
    return _output("/usr/sbin/sysctl", "-n", name).strip() or None


def cores_of_level(level: int) -> int | None:
    """Return how many physical cores there are of one kind. Level 0 is the fastest."""
    count = sysctl(f"hw.perflevel{level}.physicalcpu") or ""
    return int(count) if count.isdecimal() else None


def power_supply() -> Literal["battery", "external"] | None:
    source = re.search(r"drawing from '(\w+) Power'", _output("/usr/bin/pmset", "-g", "batt"))
    return None if source is None else "external" if source[1] == "AC" else "battery"


def is_in_low_power_mode() -> bool | None:
    """Macs that also have a High Power Mode call the setting `powermode`. 1 is low in both."""
    mode = re.search(r"^\s*(?:low)?powermode\s+([0-9])", _output("/usr/bin/pmset", "-g"), re.MULTILINE)
    return mode[1] == "1" if mode else None


@cache
def _system() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libSystem.B.dylib")


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_S, check=True).stdout
    return ""
