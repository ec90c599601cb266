"""Cores, clock domains and tiers, from whichever of the three CPU dumps there are."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

from execubench.devices.android.cpufreq import Policy, parse_cpus, parse_policies
from execubench.devices.android.cpuinfo import Midr, parse_cpuinfo
from execubench.devices.android.facts import derived, reported
from execubench.devices.specs import CoreDesign, design_of
from execubench.schemas.device import ClockDomain, Core, Fact

# The scheduler gives this to the fastest core.
TOP_CAPACITY = 1024
UNLISTED = "the dumps don't list every core; that takes the cpus or cpufreq_policies dump"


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
        listed = "; only those online, as affected_cpus lists them" if self._online_only else ""
        return {
            "cores": derived(len(self.cores) if self._all_listed else None, f"the count of `cores`{listed}", UNLISTED),
            "cpu": derived(", ".join(map(_in_words, self.tiers)) or None, "the tiers in words", no_tiers),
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

    @property
    def _online_only(self) -> bool:
        return not self._cpus and not all(policy.related for policy in self._policies.values())

    def _core(self, number: int) -> Core:
        cpu = self._cpus.get(number)
        domain = next((domain for domain in self._domains if number in domain.cpus), None)
        own_midr, own_khz = (cpu.midr, cpu.policy.max_khz) if cpu else (None, None)
        midr = own_midr or self.cpuinfo.cores.get(number)
        design = _design(midr)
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
        if unplaced := _design(self.cpuinfo.unplaced):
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


def _design(midr: Midr | None) -> CoreDesign | None:
    return design_of(midr.implementer, midr.part, midr.variant) if midr else None


def _sizes(groups: Iterable[list[int] | list[Core]]) -> str | None:
    return "+".join(str(len(group)) for group in groups) or None


def _in_words(tier: list[Core]) -> str:
    core = tier[0]
    design = core.design or f"part {core.part} of implementer {core.implementer}"
    return f"{len(tier)} x {design} at {(core.max_khz or 0) / 1000:g} MHz"
