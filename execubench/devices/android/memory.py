"""``/proc/meminfo``, ``dumpsys meminfo PID``, and what the bootloader says of the RAM."""

import re

from execubench.devices.android.lines import short_lines

MEMINFO_LINE = re.compile(r"([\w()-]+):\s*([0-9]{1,12}) kB")
# The table's last row starts with TOTAL too, but has no colon. Older summaries say `TOTAL:` for the PSS.
PROCESS_TOTALS = {
    "pss_kib": re.compile(r"^TOTAL(?: PSS)?:\s*([0-9]{1,12})\b"),
    "rss_kib": re.compile(r"\bTOTAL RSS:\s*([0-9]{1,12})\b"),
}
RAM_SIZE = re.compile(r"([0-9]{1,15}) ?(?:[GM]i?B?)?", re.IGNORECASE)
RAM_TYPE = re.compile(r"\bLPDDR[0-9][A-Z]?\b", re.IGNORECASE)


def parse_meminfo(text: str) -> dict[str, int]:
    """Read /proc/meminfo, in KiB."""
    return {match[1]: int(match[2]) for line in short_lines(text) if (match := MEMINFO_LINE.fullmatch(line))}


def parse_process_meminfo(text: str) -> dict[str, int]:
    """Empty where dumpsys found no such process."""
    summary = next((line for line in short_lines(text) if PROCESS_TOTALS["pss_kib"].search(line)), "")
    return {name: int(match[1]) for name, pattern in PROCESS_TOTALS.items() if (match := pattern.search(summary))}


def ram_sizes_gb(value: str) -> list[int]:
    """List what a bootloader's size can mean. Its unit is not fixed: `12GiB`, `12884901888` and `8` all occur."""
    size = RAM_SIZE.fullmatch(value.partition(",")[0].strip())
    return [int(size[1]) // unit for unit in (1, 2**10, 2**20, 2**30) if int(size[1]) % unit == 0] if size else []


def ram_type(value: str) -> str | None:
    """Read the RAM's type from ``ro.boot.hardware.ddr``, as in `12GiB,Samsung,LPDDR5,0109`."""
    return match[0].upper() if (match := RAM_TYPE.search(value)) else None
