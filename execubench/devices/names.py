"""How plans spell devices. A serial number gives way to its hash at once, so that no record or log can hold it."""

import re

from execubench.devices.base import unit_hash
from execubench.devices.salt import unit_salt
from execubench.errors import ExecubenchError, choices_hint

KINDS = ("host", "adb", "farm")
UNIT_PREFIX = "unit-"


def kind_of(name: str) -> str:
    return name.partition(":")[0].strip().casefold()


def checked_device(name: str) -> str:
    kind, which = kind_of(name), name.partition(":")[2].strip()
    if kind not in KINDS or (kind == "host" and which):
        # What was typed is not repeated: it may be a serial number.
        raise ExecubenchError(
            f"There is no such kind of device. {choices_hint(kind, ['host', 'adb', 'adb:SERIAL', 'farm:NAME'])}"
        )
    if kind == "farm":
        return f"farm:{which}"
    if not which or re.fullmatch(f"{UNIT_PREFIX}[0-9a-f]{{16}}", which.lower()):
        return f"{kind}:{which.lower()}".rstrip(":")
    return f"{kind}:{UNIT_PREFIX}{unit_hash(unit_salt(), which)}"
