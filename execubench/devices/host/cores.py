"""This machine's cores: how many a process may use, and which of them are fast."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from execubench.common import macos
from execubench.devices.android.processor import parse_cpuinfo
from execubench.devices.specs import CoreDesign, design_of

CPUINFO = Path("/proc/cpuinfo")
POLICIES = Path("/sys/devices/system/cpu/cpufreq")


def default_threads() -> int:
    """Count the physical performance cores that this process may use.

    A second thread on a core only slows XNNPACK, and one on an efficiency core holds up all the others.
    """
    usable = usable_cpus()
    return min(usable, _performance_cores() or psutil.cpu_count(logical=False) or usable)


def usable_cpus() -> int:
    cpus = len(allowed_cpus(0) or ()) or os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container's quota; "max" where there is none.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(cpus, quota // period))
    return cpus


def allowed_cpus(pid: int) -> list[int] | None:
    """Return the CPUs that a process may run on, where the system tells. 0 is this process."""
    with suppress(AttributeError, OSError):
        return sorted(os.sched_getaffinity(pid))
    return None


def clock_domains_of(cpus: list[int]) -> list[str]:
    """Name the cpufreq policies that clock any of these CPUs."""
    wanted = set(map(str, cpus))
    files = sorted(POLICIES.glob("policy*/related_cpus"))
    return [file.parent.name for file in files if wanted.intersection(read_or_empty(file).split())]


def describe_arm_cores() -> str | None:
    """Describe an Arm processor by its cores, since Linux gives it no model name."""
    counts = Counter(design.name for design in _arm_designs().values())
    return " + ".join(f"{count} x {name}" for name, count in counts.items()) or None


def read_or_empty(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _performance_cores() -> int | None:
    if macos.is_here():
        return macos.cores_of_level(0)
    allowed = allowed_cpus(0) or ()
    return sum(design.core_class == "performance" for cpu, design in _arm_designs().items() if cpu in allowed)


def _arm_designs() -> dict[int, CoreDesign]:
    """Return each core's design. Empty unless all are known."""
    cores = parse_cpuinfo(read_or_empty(CPUINFO)).cores
    designs = {cpu: midr and design_of(midr.implementer, midr.part, midr.variant) for cpu, midr in cores.items()}
    return {cpu: design for cpu, design in designs.items() if design} if all(designs.values()) else {}
