"""Memory, clocks and heat of this machine, from /proc and /sys where they exist, or from macOS."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from execubench.common import macos
from execubench.devices.base import Watched
from execubench.devices.host.cores import read_or_empty
from execubench.devices.procfs import MEMORY_KEYS, PROCESSOR_FIELDS, parse_kib, parse_schedstats, parse_stat

ZONE_TYPES = {
    "soc_c": re.compile(r"cpu|soc|pkg|core", re.IGNORECASE),
    "skin_c": re.compile(r"skin", re.IGNORECASE),
    "battery_c": re.compile(r"^bat", re.IGNORECASE),
}
CLOCK_FILES = {"current_khz": "scaling_cur_freq", "ceiling_khz": "scaling_max_freq"}
# Zones also report placeholders, and values that are no temperature.
PLAUSIBLE_MILLIDEGREES = range(1_000, 150_001)


class HostSensors:
    def __init__(self, watched: Watched, root: Path = Path("/")) -> None:
        self.missing = dict[str, str]()
        self._pid = watched.pid
        self._proc = root / "proc"
        self._has_proc = (root / "proc").is_dir()
        policies = sorted(root.glob("sys/devices/system/cpu/cpufreq/policy*"))
        self._policies = {policy: _number(policy / "cpuinfo_max_freq") for policy in policies}
        zones = {zone: read_or_empty(zone / "type") for zone in root.glob("sys/class/thermal/thermal_zone*")}
        self._zones = {
            name: [zone / "temp" for zone, kind in zones.items() if pattern.search(kind)]
            for name, pattern in ZONE_TYPES.items()
        }

    def memory_and_clocks(self) -> dict[str, Any]:
        return self._memory(self._pid()) | self._footprint(self._pid()) | self._clocks()

    def _memory(self, pid: int | None) -> dict[str, Any]:
        if self._has_proc:
            found = parse_kib(read_or_empty(self._proc / f"{pid}/status"), MEMORY_KEYS)
            readings = {field: found.get(key) for key, field in MEMORY_KEYS.items()}
            return self._present(readings, "/proc/PID/status did not give it; the engine may have ended")
        self._present(dict.fromkeys(set(MEMORY_KEYS.values()) - {"rss_kib"}), "this system has no /proc")
        try:
            rss = (pid and psutil.Process(pid).memory_info().rss // 1024) or None
        except psutil.Error:
            rss = None
        return self._present({"rss_kib": rss}, "the system did not give it; the engine may have ended")

    def _footprint(self, pid: int | None) -> dict[str, Any]:
        if not macos.is_here():
            return {}
        now, peak = (pid and macos.footprint_kib(pid)) or (None, None)
        readings = {"footprint_kib": now, "peak_footprint_kib": peak}
        return self._present(readings, "the system did not give it; the engine may have ended")

    def processor_times(self) -> dict[str, Any]:
        found = parse_stat(read_or_empty(self._proc / "stat"))
        if found:
            found["busy_ms"] = max(found["busy_ms"] - round(1000 * time.process_time()), 0)
        with suppress(OSError):  # The engine has ended.
            found |= parse_schedstats("\n".join(map(read_or_empty, self._proc.glob(f"{self._pid()}/task/*/schedstat"))))
        readings = {name: found.get(name) for name in PROCESSOR_FIELDS}
        return self._present(readings, "/proc did not give it, or no engine was running between requests")

    def pss(self) -> dict[str, Any]:
        pss = parse_kib(read_or_empty(self._proc / f"{self._pid()}/smaps_rollup"), ["Pss"]).get("Pss") or None
        return self._present({"pss_kib": pss}, "/proc/PID/smaps_rollup can't be read")

    def _clocks(self) -> dict[str, Any]:
        clocks = [
            {"domain": policy.name, "hardware_max_khz": top}
            | {field: _number(policy / name) for field, name in CLOCK_FILES.items()}
            for policy, top in self._policies.items()
        ]
        readable = any(clock["current_khz"] for clock in clocks)
        return self._present({"clocks": clocks if readable else None}, "this system has no readable cpufreq policy")

    def heat(self) -> dict[str, Any]:
        hottest = {name: _hottest(files) for name, files in self._zones.items()}
        status = {"thermal_status": macos.thermal_pressure() if macos.is_here() else None}
        found = self._present(hottest, "this system has no readable thermal zone of that kind")
        return found | self._present(status, "this system reports no thermal status")

    def _present(self, readings: dict[str, Any], reason: str) -> dict[str, Any]:
        for name in readings.keys() - self.missing.keys():
            if readings[name] is None:
                self.missing[name] = reason
        return {name: value for name, value in readings.items() if value is not None}


def _hottest(files: list[Path]) -> float | None:
    readings = (_number(file) or 0 for file in files)
    return max((reading / 1000 for reading in readings if reading in PLAUSIBLE_MILLIDEGREES), default=None)


def _number(path: Path) -> int | None:
    text = read_or_empty(path)
    return int(text) or None if text.isdecimal() else None
