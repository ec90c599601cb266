"""From the text that a sample keeps of each source to its values. The sampler and `validate` both use this."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from execubench.devices.android import thermal
from execubench.devices.android.parsing import keep_lines, positive, short_lines
from execubench.devices.android.system import PROCESS_TOTALS, parse_process_meminfo
from execubench.devices.android.thermal import battery_celsius, filter_battery
from execubench.devices.procfs import CPU_LINE, MEMORY_KEYS, SCHEDSTAT_LINE, parse_kib, parse_schedstats, parse_stat

CLOCK = re.compile(r"^(policy[0-9]+) (\S+) (\S+) (\S+)$")
CLOCK_FIELDS = ("current_khz", "ceiling_khz", "hardware_max_khz")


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
    "smaps_rollup": _only("^Pss:"),
    "meminfo": _only(PROCESS_TOTALS["pss_kib"]),
    "thermalservice": thermal.filter_thermalservice,
    "battery": filter_battery,
    "thermal_zones": _only(thermal.ZONE),
}


def parse_readings(raw: Mapping[str, str]) -> dict[str, Any]:
    """Read a sample's values from its sources' text, by field name. What no source gives is left out."""
    found = {**_memory(raw), "clocks": _clocks(raw.get("clocks", "")), **_heat(raw)}
    found |= parse_stat(raw.get("stat", "")) | parse_schedstats(raw.get("schedstat", ""))
    return {name: value for name, value in found.items() if value is not None}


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
    service = thermal.parse_thermalservice(raw.get("thermalservice", ""))
    zones = thermal.parse_thermal_zones(raw.get("thermal_zones", ""))

    def hottest(sensor_type: int) -> float | None:
        return thermal.hottest(service.sensors, sensor_type) or thermal.hottest(zones, sensor_type)

    return {
        "thermal_status": service.status,
        "battery_c": battery_celsius(raw.get("battery", "")) or hottest(thermal.BATTERY),
        "skin_c": hottest(thermal.SKIN),
        "soc_c": hottest(thermal.CPU),
    }
