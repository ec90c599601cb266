"""From the text that a sample keeps of each source to its values. The sampler and `validate` both use this.

Heat comes from ``dumpsys thermalservice``, ``dumpsys battery`` and the thermal zones. Only current, real temperatures
count.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any

from execubench.devices.android.parsing import integer, keep_lines, pairs, positive, short_lines
from execubench.devices.procfs import (
    CPU_LINE,
    MEMORY_KEYS,
    MS_PER_TICK,
    PROCESS_TIMES,
    SCHEDSTAT_LINE,
    parse_kib,
    parse_schedstats,
    parse_stat,
)

# The table's last row starts with TOTAL too, but has no colon. Older summaries say `TOTAL:` for the PSS.
PROCESS_TOTALS = {
    "pss_kib": re.compile(r"^TOTAL(?: PSS)?:\s*([0-9]{1,12})\b"),
    "rss_kib": re.compile(r"\bTOTAL RSS:\s*([0-9]{1,12})\b"),
}

CLOCK = re.compile(r"^(policy[0-9]+) (\S+) (\S+) (\S+)$")
CLOCK_FIELDS = ("current_khz", "ceiling_khz", "hardware_max_khz")

CPU = 0
GPU = 1
BATTERY = 2
SKIN = 3
# The battery's voltage, current and charge come as temperatures too.
ELECTRICAL_TYPES = (6, 7, 8)
# Absent sensors read 0, -20 or the least float.
COLDEST_C = 1
HOTTEST_C = 150

CURRENT_HEADING = "Current temperatures from HAL:"
ENTRY = re.compile(
    r"Temperature\{mValue=(-?[0-9]+(?:\.[0-9]+)?(?:E-?[0-9]+)?), mType=(-?[0-9]{1,3}), "
    r"mName=([^{}]{1,100}), mStatus=([0-6])\}"
)

ZONE = re.compile(r"(?:\S*/)?(thermal_zone[0-9]+)\s+(\S+)\s+(-?[0-9]{1,9})")
# Zones also hold millivolts, milliamps, percent and fixed trip points. Millivolts stay under 10,000.
NO_TEMPERATURE = re.compile(r"[iv]bat|vph|bcl|volt|curr|trip|dcvs", re.IGNORECASE)
ZONE_MILLIDEGREES = range(10_000, HOTTEST_C * 1000 + 1)
ZONE_TYPES = {CPU: "cpu", GPU: "gpu", BATTERY: "battery", SKIN: "skin"}

# After `dumpsys battery set` or `unplug`, the service repeats its last values.
FROZEN = "UPDATES STOPPED"
BATTERY_LINE = re.compile(
    rf"^(?:\w+ powered|present|status|level|scale|voltage|temperature): [\w-]{{1,9}}$|^\W*{FROZEN}"
)


def parse_process_meminfo(text: str) -> dict[str, int]:
    """Read the totals of ``dumpsys meminfo PID``. Empty where it found no such process."""
    summary = next((line for line in short_lines(text) if PROCESS_TOTALS["pss_kib"].search(line)), "")
    return {name: int(match[1]) for name, pattern in PROCESS_TOTALS.items() if (match := pattern.search(summary))}


@dataclass(frozen=True)
class ThermalReading:
    name: str
    type: int
    celsius: float
    status: int = 0


@dataclass(frozen=True)
class Thermal:
    status: int | None
    """None where there is no thermal service (before Android 10), it has no sensor, or its status is overridden."""
    sensors: list[ThermalReading]


def filter_thermalservice(text: str) -> str:
    """Keep the status and the current temperatures."""
    found = short_lines(text)
    status = [line for line in found if line.startswith(("Thermal Status:", "IsStatusOverride:"))]
    current = _current_lines(found)
    return "".join(f"{line}\n" for line in (*status, *([CURRENT_HEADING, *current] if current else [])))


def parse_thermalservice(text: str) -> Thermal:
    found = short_lines(text)
    fields = pairs(found, ":")
    status = integer(fields.get("Thermal Status"))
    if status not in range(7) or fields.get("IsStatusOverride") == "true":
        status = None
    entries = filter(None, map(ENTRY.fullmatch, _current_lines(found)))
    listed = [ThermalReading(entry[3], int(entry[2]), float(entry[1]), int(entry[4])) for entry in entries]
    sensors = [each for each in listed if COLDEST_C <= each.celsius <= HOTTEST_C and each.type not in ELECTRICAL_TYPES]
    # A service with no sensor says 0 however hot the phone is.
    return Thermal(None if status == 0 and not sensors else status, sensors)


def parse_thermal_zones(text: str) -> list[ThermalReading]:
    """Read sensors from lines of zone, name and value. The type is told from the name, and is -1 for most."""
    zones = [(match[2], int(match[3])) for line in short_lines(text) if (match := ZONE.fullmatch(line))]
    real = [(name, value) for name, value in zones if value in ZONE_MILLIDEGREES and not NO_TEMPERATURE.search(name)]
    return [ThermalReading(name, _zone_type(name), value / 1000) for name, value in real]


def hottest(sensors: list[ThermalReading], sensor_type: int) -> float | None:
    return max((sensor.celsius for sensor in sensors if sensor.type == sensor_type), default=None)


def _current_lines(found: list[str]) -> list[str]:
    """Return the lines of the current temperatures.

    The cached block has the same names, and values from whenever a status last changed.
    """
    after_heading = list(dropwhile(lambda line: line != CURRENT_HEADING, found))[1:]
    return list(takewhile(lambda line: line.startswith("Temperature{"), after_heading))


def _zone_type(name: str) -> int:
    return next((number for number, word in ZONE_TYPES.items() if word in name.lower()), -1)


def filter_battery(text: str) -> str:
    """Keep the battery's current readings.

    Makers add the battery's serial number, and histories under [headings] with stale values.
    """
    return keep_lines("\n".join(takewhile(lambda line: not line.startswith("["), short_lines(text))), BATTERY_LINE)


def battery_celsius(text: str) -> float | None:
    fields = pairs(short_lines(filter_battery(text)), ":")
    if FROZEN in text or fields.get("present") == "false":
        return None
    celsius = (integer(fields.get("temperature")) or 0) / 10
    return celsius if COLDEST_C <= celsius <= HOTTEST_C else None


def _server_memory(status: str) -> dict[str, int]:
    with suppress(ValueError, AttributeError):
        return {key: value for key, value in json.loads(status).items() if key in MEMORY_KEYS and type(value) is int}
    return {}


def _only(pattern: str | re.Pattern[str]) -> Callable[[str], str]:
    return partial(keep_lines, pattern=re.compile(pattern))


# What is kept of each source: all that its values rest on, and nothing that could identify the phone.
KEEP: dict[str, Callable[[str], str]] = {
    "status": _only(rf"^({'|'.join(MEMORY_KEYS)}):"),
    "server_status": lambda status: json.dumps(found) if (found := _server_memory(status)) else "",
    "clocks": _only(CLOCK),
    "stat": _only(CPU_LINE),
    "schedstat": _only(SCHEDSTAT_LINE),
    "own_ticks": lambda stats: "".join(f"{times}\n" for times in PROCESS_TIMES.findall(stats)),
    "smaps_rollup": _only("^Pss:"),
    "meminfo": _only(PROCESS_TOTALS["pss_kib"]),
    "thermalservice": filter_thermalservice,
    "battery": filter_battery,
    "thermal_zones": _only(ZONE),
}


def parse_readings(raw: Mapping[str, str]) -> dict[str, Any]:
    """Read a sample's values from its sources' text, by field name. What no source gives is left out."""
    found = {**_memory(raw), "clocks": _clocks(raw.get("clocks", "")), **_heat(raw)}
    times = parse_stat(raw.get("stat", "")) | parse_schedstats(raw.get("schedstat", ""))
    if "busy_ms" in times:
        own_ticks = sum(integer(word) or 0 for word in raw.get("own_ticks", "").split())
        times["busy_ms"] = max(times["busy_ms"] - MS_PER_TICK * own_ticks, 0)
    return {name: value for name, value in (found | times).items() if value is not None}


def _memory(raw: Mapping[str, str]) -> dict[str, int | None]:
    status = parse_kib(raw.get("status", ""), MEMORY_KEYS) or _server_memory(raw.get("server_status", ""))
    totals = parse_process_meminfo(raw.get("meminfo", ""))
    pss = parse_kib(raw.get("smaps_rollup", ""), ["Pss"]).get("Pss") or totals.get("pss_kib") or None
    if not status.get("VmRSS"):
        return {"rss_kib": totals.get("rss_kib") or None, "pss_kib": pss}
    found: dict[str, int | None] = {field: status.get(key) for key, field in MEMORY_KEYS.items()}
    # A server reads its figures one after another, so they need not add up. Those that don't are not kept.
    if status.get("RssAnon", 0) + status.get("RssFile", 0) > status["VmRSS"]:
        found.update(anon_kib=None, file_kib=None)
    return found | {"pss_kib": pss} | ({"hwm_kib": None} if status.get("VmHWM", 0) < status["VmRSS"] else {})


def _clocks(text: str) -> list[dict[str, Any]] | None:
    clocks = [
        {"domain": line[1], **dict(zip(CLOCK_FIELDS, map(positive, line.groups()[1:]), strict=True))}
        for line in map(CLOCK.match, short_lines(text))
        if line
    ]
    return clocks if any(clock["current_khz"] for clock in clocks) else None


def _heat(raw: Mapping[str, str]) -> dict[str, float | None]:
    service = parse_thermalservice(raw.get("thermalservice", ""))
    zones = parse_thermal_zones(raw.get("thermal_zones", ""))

    def of_type(sensor_type: int) -> float | None:
        return hottest(service.sensors, sensor_type) or hottest(zones, sensor_type)

    return {
        "thermal_status": service.status,
        "battery_c": battery_celsius(raw.get("battery", "")) or of_type(BATTERY),
        "skin_c": of_type(SKIN),
        "soc_c": of_type(CPU),
    }
