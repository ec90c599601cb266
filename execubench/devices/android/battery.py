"""``dumpsys battery``"""

import re
from dataclasses import dataclass
from itertools import takewhile

from execubench.devices.android.lines import integer, keep_lines, pairs, positive, short_lines
from execubench.devices.android.thermal import COLDEST_C, HOTTEST_C

STATES = {"2": "charging", "3": "discharging", "4": "not charging", "5": "full"}
# After `dumpsys battery set` or `unplug`, the service repeats its last values.
FROZEN = "UPDATES STOPPED"
ALLOWED = re.compile(rf"^(?:\w+ powered|present|status|level|scale|voltage|temperature): [\w-]{{1,9}}$|^\W*{FROZEN}")


@dataclass(frozen=True)
class Battery:
    celsius: float | None = None
    percent: float | None = None
    millivolts: int | None = None
    state: str | None = None
    plugged_in: bool | None = None


def filter_battery(text: str) -> str:
    """Makers add the battery's serial number, and histories under [headings] with stale values."""
    return keep_lines("\n".join(takewhile(lambda line: not line.startswith("["), short_lines(text))), ALLOWED)


def parse_battery(text: str) -> Battery:
    fields = pairs(short_lines(filter_battery(text)), ":")
    if FROZEN in text or fields.get("present") == "false":
        return Battery()
    celsius = (integer(fields.get("temperature")) or 0) / 10
    level, scale = integer(fields.get("level")), positive(fields.get("scale"))
    chargers = [value == "true" for key, value in fields.items() if key.endswith(" powered")]
    return Battery(
        celsius=celsius if COLDEST_C <= celsius <= HOTTEST_C else None,
        percent=100 * level / scale if level is not None and scale and 0 <= level <= scale else None,
        millivolts=positive(fields.get("voltage")),
        state=STATES.get(fields.get("status", "")),
        plugged_in=any(chargers) if chargers else None,
    )
