"""The dumps of ``/sys/devices/system/cpu``: a ``== heading`` for each CPU or policy, then ``file=value`` lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from execubench.devices.android.cpuinfo import Midr, parse_midr
from execubench.devices.android.lines import pairs, positive, sections

CPU_RANGE = re.compile(r"([0-9]{1,2})(?:-([0-9]{1,2}))?")


@dataclass(frozen=True)
class Policy:
    related: tuple[int, ...]
    affected: tuple[int, ...]
    """Leaves out the cores that are offline."""
    min_khz: int | None
    max_khz: int | None
    """The hardware's."""
    governor: str | None


@dataclass(frozen=True)
class Cpu:
    midr: Midr | None
    siblings: tuple[int, ...]
    """The CPUs of its package, which is no clock domain."""
    policy: Policy
    capacity: int | None
    """The scheduler's measure of its speed."""


def parse_cpus(text: str) -> dict[int, Cpu]:
    return {
        cpu: Cpu(
            midr=parse_midr(files.get("midr_el1")),
            siblings=cpu_list(files.get("core_siblings_list", "")),
            policy=_policy(files),
            capacity=positive(files.get("cpu_capacity")),
        )
        for cpu, files in _folders(text, "cpu")
    }


def parse_policies(text: str) -> dict[int, Policy]:
    """Read the clock policies by the policy's number, which is that of one of its CPUs."""
    return {number: _policy(files) for number, files in _folders(text, "policy")}


def _folders(text: str, kind: str) -> Iterator[tuple[int, dict[str, str]]]:
    for heading, found in sections(text).items():
        if name := re.fullmatch(rf"{kind}([0-9]{{1,2}})", _base_name(heading)):
            yield int(name[1]), {_base_name(path): value for path, value in pairs(found, "=").items()}


def _base_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _policy(files: dict[str, str]) -> Policy:
    governor = files.get("scaling_governor", "")
    return Policy(
        related=cpu_list(files.get("related_cpus", "")),
        affected=cpu_list(files.get("affected_cpus", "")),
        min_khz=positive(files.get("cpuinfo_min_freq")),
        max_khz=positive(files.get("cpuinfo_max_freq")),
        governor=governor if re.fullmatch(r"[\w-]{1,32}", governor) else None,
    )


def cpu_list(text: str) -> tuple[int, ...]:
    """Read a list such as ``0 1 2`` or ``0-2,4``. Anything else, such as an error of `cat`, is no list."""
    ranges = [CPU_RANGE.fullmatch(word) for word in text.replace(",", " ").split()]
    if not all(ranges):
        return ()
    return tuple(sorted({cpu for each in ranges if each for cpu in range(int(each[1]), int(each[2] or each[1]) + 1)}))
