"""``dumpsys thermalservice``, ``dumpsys battery`` and the thermal zones. Only current, real temperatures count."""

import re
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from execubench.devices.android.parsing import integer, keep_lines, pairs, short_lines

CPU = 0
GPU = 1
BATTERY = 2
SKIN = 3
NPU = 9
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
    sensors = _real_readings(_current_sensors(found))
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


def _current_sensors(found: list[str]) -> list[ThermalReading]:
    entries = map(ENTRY.fullmatch, _current_lines(found))
    return [ThermalReading(entry[3], int(entry[2]), float(entry[1]), int(entry[4])) for entry in entries if entry]


def _real_readings(sensors: list[ThermalReading]) -> list[ThermalReading]:
    return [each for each in sensors if COLDEST_C <= each.celsius <= HOTTEST_C and each.type not in ELECTRICAL_TYPES]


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
