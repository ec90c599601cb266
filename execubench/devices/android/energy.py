"""Parses what a phone says of its battery, and the power rails of a Perfetto trace."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

from execubench.devices.android.parsing import integer, pairs, positive, short_lines
from execubench.devices.android.readings import FROZEN

PARCEL_WORD = re.compile(r"(?<![\w'])[0-9a-f]{8}(?![\w:])")
PARCEL_TEXT = re.compile(r"'.*'")
# No exception, a status of 0, and an object that is not null.
PARCEL_HEAD = [0, 0, 1]
UNSUPPORTED = -(2**63)
# No phone has a voltage over the first in mV, or a battery under the second in uAh while it runs a job.
MAX_MV = 100_000
MIN_UAH = 20_000

# The numbers of fields in Perfetto's trace.proto.
PACKET, POWER_RAILS = 1, 40
RAIL_DESCRIPTOR, ENERGY_DATA = 1, 2
INDEX, RAIL_NAME, TIMESTAMP_MS, ENERGY = 1, 2, 2, 3
VARINT, BYTES = 0, 2
FIXED_WIDTHS = {1: 8, 5: 4}


def parse_battery(text: str) -> dict[str, Any]:
    """Read `dumpsys battery` into the fields of an energy reading. Only Samsung's has the current."""
    fields = pairs(list(takewhile(lambda line: not line.startswith("["), short_lines(text))), ":")
    supplies = [value for name, value in fields.items() if name.endswith(" powered")]
    voltage, level, scale = (positive(fields.get(name)) for name in ("voltage", "level", "scale"))
    return {
        "current": integer(fields.get("current now")),
        "voltage_mv": voltage and (voltage // 1000 if voltage > MAX_MV else voltage),
        "charge_uah": in_uah(integer(fields.get("Charge counter"))),
        "level": level / scale if level and scale and level <= scale else None,
        "is_powered": "true" in supplies if supplies else None,
        "is_frozen": FROZEN in text or None,
    }


def in_uah(charge: int | None) -> int | None:
    if not charge or charge < 0:
        return None
    return 1000 * charge if charge < MIN_UAH else charge


def parse_number(text: str) -> int | None:
    """Read a bare number, or the BatteryProperty that `service call batteryproperties` prints."""
    if "Parcel(" not in text:
        return integer(text.strip())
    words = [int(word, 16) for word in PARCEL_WORD.findall(PARCEL_TEXT.sub("", text))]
    if len(words) < 5 or words[:3] != PARCEL_HEAD:
        return None
    value = int.from_bytes((words[4] << 32 | words[3]).to_bytes(8), signed=True)
    return None if value == UNSUPPORTED else value


def parse_rails(trace: bytes) -> list[tuple[int, dict[str, int]]]:
    """Return each poll's time since boot in ms, and every rail's energy by then in uJ.

    A poll that lacks a rail is left out, and so is the end of a trace that was cut off.
    """
    names: dict[int, str] = {}
    polls = []
    for rails in (each for packet in _fields(trace)[PACKET] for each in _fields(packet)[POWER_RAILS]):
        found = _fields(rails)
        for rail in map(_fields, found[RAIL_DESCRIPTOR]):
            names[sum(rail[INDEX])] = b"".join(rail[RAIL_NAME]).decode(errors="replace")
        data = list(map(_fields, found[ENERGY_DATA]))
        energies = {sum(each[INDEX]): sum(each[ENERGY]) for each in data}
        if data and energies.keys() == names.keys():
            polls.append((sum(data[0][TIMESTAMP_MS]), {names[index]: each for index, each in energies.items()}))
    return polls


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    """Split a protobuf message. Perfetto's own package needs a native library, which a test host lacks."""
    found = defaultdict[int, list[Any]](list)
    rest = iter(message)
    while (key := _varint(rest)) is not None:
        number, kind = divmod(key, 8)
        value = _varint(rest) if kind in (VARINT, BYTES) else FIXED_WIDTHS.get(kind)
        if value is None:
            break
        if kind == VARINT:
            found[number].append(value)
        elif len(data := bytes(islice(rest, min(value, len(message))))) == value:
            found[number].append(data)
    return found


def _varint(rest: Iterator[int]) -> int | None:
    value = 0
    for place, byte in enumerate(rest):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value
    return None
