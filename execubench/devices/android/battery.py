"""``dumpsys battery``"""

import re
from itertools import takewhile

from execubench.devices.android.lines import integer, keep_lines, pairs, short_lines
from execubench.devices.android.thermal import COLDEST_C, HOTTEST_C

# After `dumpsys battery set` or `unplug`, the service repeats its last values.
FROZEN = "UPDATES STOPPED"
ALLOWED = re.compile(rf"^(?:\w+ powered|present|status|level|scale|voltage|temperature): [\w-]{{1,9}}$|^\W*{FROZEN}")


def filter_battery(text: str) -> str:
    """Keep the battery's current readings.

    Makers add the battery's serial number, and histories under [headings] with stale values.
    """
    return keep_lines("\n".join(takewhile(lambda line: not line.startswith("["), short_lines(text))), ALLOWED)


def battery_celsius(text: str) -> float | None:
    fields = pairs(short_lines(filter_battery(text)), ":")
    if FROZEN in text or fields.get("present") == "false":
        return None
    celsius = (integer(fields.get("temperature")) or 0) / 10
    return celsius if COLDEST_C <= celsius <= HOTTEST_C else None
