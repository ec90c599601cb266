"""Cores, clock domains and tiers, from whichever of the three CPU dumps there are.

One is ``/proc/cpuinfo``. The two of ``/sys/devices/system/cpu`` have a ``== heading`` for each CPU or clock policy, and
then ``file=value`` lines.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from execubench.devices.android.parsing import derived, pairs, positive, reported, sections, short_lines
from execubench.devices.specs import CoreDesign, design_of
from execubench.schemas.device import ClockDomain, Core, Fact

PROCESSOR = re.compile(r"processor\s*:\s*([0-9]{1,2})")

CPU_RANGE = re.compile(r"([0-9]{1,2})(?:-([0-9]{1,2}))?")

# The scheduler gives this to the fastest core.
TOP_CAPACITY = 1024
UNLISTED = "the dumps don't list every core; that takes the cpus or cpufreq_policies dump"


@dataclass(frozen=True)
class Midr:
    implementer: str
    part: str
    variant: int | None

    @property
    def design(self) -> CoreDesign | None:
        return design_of(self.implementer, self.part, self.variant)


@dataclass(frozen=True)
class CpuInfo:
    cores: dict[int, Midr | None]
    """On old kernels, only those that were online."""
    unplaced: Midr | None
    """Old kernels print one block after the list of cores. It describes the core that ran `cat`, not all of them."""
    features: list[str]
    """Those that every core has."""
    hardware: str | None


def parse_cpuinfo(text: str) -> CpuInfo:
    blocks = {int(cpu): pairs(block, ":") for cpu, block in sections(text, PROCESSOR).items()}
    cores = {cpu: _midr(block) for cpu, block in blocks.items()}
    described = [midr for midr in cores.values() if midr]
    shared = len(described) == 1 and len(cores) > 1
    features = [set(block["Features"].split()) for block in blocks.values() if "Features" in block]
    return CpuInfo(
        cores=dict.fromkeys(cores) if shared else cores,
        unplaced=described[0] if shared else None,
        features=sorted(set.intersection(*features)) if features else [],
        hardware=pairs(short_lines(text), ":").get("Hardware"),
    )


def parse_midr(text: str | None) -> Midr | None:
    """Read a core's identity from ``regs/identification/midr_el1``."""
    if not (register := _hexadecimal(text, digits=16)) or register >> 32:
        return None
    return Midr(f"0x{register >> 24:02x}", f"0x{register >> 4 & 0xFFF:03x}", register >> 20 & 0xF)


def _midr(block: dict[str, str]) -> Midr | None:
    implementer = _hexadecimal(block.get("CPU implementer"), 2)
    part = _hexadecimal(block.get("CPU part"), 3)
    if not implementer or part is None:
        return None
    return Midr(f"0x{implementer:02x}", f"0x{part:03x}", _hexadecimal(block.get("CPU variant"), 1))


def _hexadecimal(text: str | None, digits: int) -> int | None:
    """Read a number of so many hexadecimal digits. The kernel pads these numbers, so a shorter one was cut off."""
    return int(text, 16) if text and re.fullmatch(rf"0[xX][0-9a-fA-F]{{{digits}}}", text) else None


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
        if name := re.fullmatch(rf"{kind}([0-9]{{1,2}})", PurePosixPath(heading).name):
            yield int(name[1]), {PurePosixPath(path).name: value for path, value in pairs(found, "=").items()}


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


class Processor:
    def __init__(self, dumps: Mapping[str, str]) -> None:
        self.cpuinfo = parse_cpuinfo(dumps.get("cpuinfo", ""))
        self._cpus = parse_cpus(dumps.get("cpus", ""))
        self._policies = parse_policies(dumps.get("cpufreq_policies", ""))

    @cached_property
    def cores(self) -> list[Core]:
        """Also those that the dumps only mention, so that one that was cut short gives no smaller phone."""
        groups = [domain.cpus for domain in self._domains] + [list(cpu.siblings) for cpu in self._cpus.values()]
        mentioned = {cpu for group in groups for cpu in group}
        return [self._core(cpu) for cpu in sorted({*self._cpus, *self._policies, *self.cpuinfo.cores, *mentioned})]

    @cached_property
    def domains(self) -> list[ClockDomain]:
        """The fastest first."""
        by_cpu = {core.cpu: core for core in self.cores}
        return sorted(self._domains, key=lambda domain: self._fastest_first(by_cpu[domain.cpus[0]]))

    @cached_property
    def tiers(self) -> list[list[Core]]:
        """Cores of one design and top clock, the fastest first. Empty unless both are known of every core."""
        groups = defaultdict(list)
        for core in sorted(self.cores, key=self._fastest_first):
            groups[core.implementer, core.part, core.max_khz].append(core)
        return list(groups.values()) if self._all_listed and all(map(all, groups)) else []

    def facts(self) -> dict[str, Fact]:
        no_clocks = "the dumps don't give the clock domain and top clock of every core"
        no_tiers = "the dumps don't give the MIDR and top clock of every core"
        clocks = [core.max_khz for core in self.cores if core.max_khz]
        clocked = self._all_listed and len(clocks) == len(self.cores)
        parted = sorted(cpu for domain in self.domains for cpu in domain.cpus) == [core.cpu for core in self.cores]
        topology = _sizes(domain.cpus for domain in self.domains) if clocked and parted else None
        online_only = not self._cpus and not all(policy.related for policy in self._policies.values())
        listed = "; only those online, as affected_cpus lists them" if online_only else ""
        return {
            "cores": derived(len(self.cores) if self._all_listed else None, f"the count of `cores`{listed}", UNLISTED),
            "cpu": derived(", ".join(map(_describe_tier, self.tiers)) or None, "the tiers in words", no_tiers),
            "topology": derived(topology, f"cores in each clock domain, the fastest first{listed}", no_clocks),
            "tiers": derived(_sizes(self.tiers), f"cores by design and top clock, the fastest first{listed}", no_tiers),
            "max_mhz": derived(max(clocks) / 1000 if clocked else None, "the highest cpuinfo_max_freq", no_clocks),
            "all_big_cores": self._all_big_cores(),
            "cpu_features": reported(" ".join(self.cpuinfo.features) or None, "cpuinfo: Features of every core"),
        }

    @cached_property
    def _domains(self) -> list[ClockDomain]:
        """The policies, and where that dump lacks one, what its cores say of it."""
        found: list[ClockDomain] = []
        for number, policy in sorted(self._policies.items()):
            own = self._cpus[number].policy if number in self._cpus else policy
            if cpus := policy.related or own.related or policy.affected:
                found.append(_domain(number, cpus, policy, own, "cpufreq_policies"))
        for number, cpu in sorted(self._cpus.items()):
            if (cpus := cpu.policy.related) and not any(number in domain.cpus for domain in found):
                found.append(_domain(cpus[0], cpus, cpu.policy, cpu.policy, "cpus"))
        return found

    @property
    def _all_listed(self) -> bool:
        """/proc/cpuinfo can't vouch for that: it may leave out the cores that are offline."""
        return bool(self._cpus or self._policies) and self.cores[-1].cpu == len(self.cores) - 1

    def _core(self, number: int) -> Core:
        cpu = self._cpus.get(number)
        domain = next((domain for domain in self._domains if number in domain.cpus), None)
        own_midr, own_khz = (cpu.midr, cpu.policy.max_khz) if cpu else (None, None)
        midr = own_midr or self.cpuinfo.cores.get(number)
        design = midr and midr.design
        sources = {
            "cpus": cpu is not None,
            "cpuinfo": not own_midr and number in self.cpuinfo.cores,
            "cpufreq_policies": not own_khz and bool(self._policies),
        }
        return Core(
            cpu=number,
            implementer=midr.implementer if midr else None,
            part=midr.part if midr else None,
            design=design.name if design else None,
            core_class=design.core_class if design else None,
            max_khz=own_khz or (domain.max_khz if domain else None),
            source=", ".join(name for name, used in sources.items() if used) or "cpus",
        )

    def _fastest_first(self, core: Core) -> tuple[int, bool, bool, int]:
        """Capacities of like cores differ by a point or two, so they only tell which core is the prime one."""
        is_prime = core.cpu in self._cpus and self._cpus[core.cpu].capacity == TOP_CAPACITY
        return -(core.max_khz or 0), core.core_class == "efficiency", not is_prime, core.cpu

    def _all_big_cores(self) -> Fact:
        classes = {core.core_class for core in self.cores}
        if unplaced := self.cpuinfo.unplaced and self.cpuinfo.unplaced.design:
            classes.add(unplaced.core_class)
        all_big = True if classes == {"performance"} and self._all_listed else None
        return derived(
            False if "efficiency" in classes else all_big,
            "no if any core's design is of the efficiency class, yes if all are of the performance class",
            "the class of a core's design is not known" if self._all_listed else UNLISTED,
        )


def _domain(number: int, cpus: tuple[int, ...], policy: Policy, fallback: Policy, source: str) -> ClockDomain:
    return ClockDomain(
        name=f"policy{number}",
        cpus=list(cpus),
        min_khz=policy.min_khz or fallback.min_khz,
        max_khz=policy.max_khz or fallback.max_khz,
        governor=policy.governor or fallback.governor,
        source=source,
    )


def _sizes(groups: Iterable[list[int] | list[Core]]) -> str | None:
    return "+".join(str(len(group)) for group in groups) or None


def _describe_tier(tier: list[Core]) -> str:
    core = tier[0]
    design = core.design or f"part {core.part} of implementer {core.implementer}"
    return f"{len(tier)} x {design} at {(core.max_khz or 0) / 1000:g} MHz"
