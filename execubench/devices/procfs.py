"""Linux's accounts of memory and of processor time, which read the same on a host and on a phone."""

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

CPU_LINE = re.compile(r"^cpu([0-9]*) +((?:[0-9]{1,15} ){7}[0-9]{1,15})\b", re.MULTILINE)
SCHEDSTAT_LINE = re.compile(r"^([0-9]{1,18}) ([0-9]{1,18}) [0-9]+$", re.MULTILINE)
# In /proc/PID/stat, ten fields lie between the state and the four times of the process and its ended children.
PROCESS_TIMES = re.compile(r"\) \S (?:-?[0-9]+ ){10}((?:[0-9]{1,15} ){3}[0-9]{1,15}) ")
PROCESSOR_FIELDS = ("engine_run_ms", "engine_wait_ms", "busy_ms", "cores")
MS_PER_TICK = 10
NS_PER_MS = 1_000_000


def parse_kib(text: str, keys: Collection[str]) -> dict[str, int]:
    return {key: int(value) for key, value in KIB_LINE.findall(text) if key in keys}


def parse_stat(text: str) -> dict[str, int]:
    """Read the cores and their busy time from /proc/stat. Time that a hypervisor took counts as busy."""
    lines = dict(CPU_LINE.findall(text))
    if "" not in lines or len(lines) < 2:
        return {}
    user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, lines[""].split())
    return {"busy_ms": MS_PER_TICK * (user + nice + system + irq + softirq + steal), "cores": len(lines) - 1}


def parse_schedstats(text: str) -> dict[str, int]:
    """Sum the lines of /proc/PID/task/*/schedstat. A kernel that does not count gives zeros."""
    threads = SCHEDSTAT_LINE.findall(text)
    run_ns = sum(int(run) for run, _ in threads)
    wait_ns = sum(int(wait) for _, wait in threads)
    return {"engine_run_ms": run_ns // NS_PER_MS, "engine_wait_ms": wait_ns // NS_PER_MS} if run_ns else {}
