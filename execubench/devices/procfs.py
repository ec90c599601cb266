"""Linux's accounts of memory, which read the same on a host and on a phone."""

import re
from collections.abc import Collection

# Keys of /proc/PID/status, and the sample fields that they fill.
MEMORY_KEYS = {
    "VmRSS": "rss_kib",
    "RssAnon": "anon_kib",
    "RssFile": "file_kib",
    "VmSwap": "swap_kib",
    "VmHWM": "hwm_kib",
}
KIB_LINE = re.compile(r"^(\w+):\s+(\d+) kB\s*$", re.MULTILINE)


def parse_kib(text: str, keys: Collection[str]) -> dict[str, int]:
    return {key: int(value) for key, value in KIB_LINE.findall(text) if key in keys}
