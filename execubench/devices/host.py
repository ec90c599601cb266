"""This machine as a device. Its cores, memory, clocks and heat come from /proc and /sys, or from macOS."""

import json
import os
import platform
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from execubench.common import macos
from execubench.common.child import signal_group, signalled_if_orphaned
from execubench.common.files import MIB, replacing, write_text
from execubench.common.hashing import file_stamp, sha256_file, sha256_json
from execubench.common.locations import cache_dir, machine_name
from execubench.common.text import without_local_names
from execubench.devices.android.processor import parse_cpuinfo
from execubench.devices.base import (
    SIGNALLED,
    Device,
    DeviceError,
    EnergyMeter,
    Sensors,
    Staged,
    Stream,
    Watched,
    device_id,
    require_unchanged,
    unit_hash,
    unit_salt,
)
from execubench.devices.procfs import MEMORY_KEYS, PROCESSOR_FIELDS, parse_kib, parse_schedstats, parse_stat
from execubench.devices.rapl import RaplMeter
from execubench.devices.specs import CoreDesign
from execubench.errors import ExecubenchError
from execubench.schemas.device import DeviceRecord, Fact
from execubench.schemas.job import Conditions

DUMP = "host.json"
# An allow-list: on some boards /proc/cpuinfo also holds a serial number.
CPUINFO_LINE = re.compile(r"^(model name|cpu family|model|flags|Features|CPU implementer|CPU part)\s*: (.+)$", re.M)

# Any other variable could change a runner's speed or memory, and is not in a job's key. A plan's `runner_env` is.
PASSED_ON = ("PATH", "HOME", "TMPDIR")

NOT_GIVEN = "the system did not give it; the engine may have ended"
ZONE_TYPES = {
    "soc_c": re.compile(r"cpu|soc|pkg|core", re.IGNORECASE),
    "skin_c": re.compile(r"skin", re.IGNORECASE),
    "battery_c": re.compile(r"^bat", re.IGNORECASE),
}
CLOCK_FILES = {"current_khz": "scaling_cur_freq", "ceiling_khz": "scaling_max_freq"}
# Zones also report placeholders, and values that are no temperature.
PLAUSIBLE_MILLIDEGREES = range(1_000, 150_001)

CPUINFO = Path("/proc/cpuinfo")
POLICIES = Path("/sys/devices/system/cpu/cpufreq")


class Host(Device):
    spellings = ("host",)
    system = sys.platform
    name = lock_name = "host"

    def __init__(self, name: str = "host") -> None:
        self.programs_folder = str(cache_dir("programs"))

    @classmethod
    def checked_address(cls, address: str) -> str:
        raise ExecubenchError("There is no such kind of device. Did you mean 'host'?")

    @property
    def architecture(self) -> str:
        return platform.machine()

    def _probe(self, dumps: Path | None) -> DeviceRecord:
        lines = CPUINFO_LINE.findall(read_or_empty(CPUINFO))
        cpuinfo = {key: ", ".join(sorted({value for other, value in lines if other == key})) for key, _ in lines}
        facts = {
            "cpu": cpuinfo.get("model name") or describe_arm_cores(),
            "architecture": platform.machine(),
            "kernel": platform.release(),
            "cores": psutil.cpu_count(logical=False),
            "usable_cpus": usable_cpus(),
            "memory_mib": psutil.virtual_memory().total // MIB,
        }
        if macos.is_here():
            facts |= {
                "cpu": macos.sysctl("machdep.cpu.brand_string"),  # The chip's name also gives its GPU.
                "mac_model": macos.sysctl("hw.model"),
                "performance_cores": macos.cores_of_level(0),
                "efficiency_cores": macos.cores_of_level(1),
            }
        system, version = _operating_system()
        dump = {**facts, "os": system, "os_version": version, "cpuinfo": cpuinfo}
        if dumps:
            dumps.mkdir(exist_ok=True)
            write_text(dumps / DUMP, json.dumps(dump, indent=2) + "\n")
        # The kernel's count of memory moves by a few pages from boot to boot.
        fingerprint = sha256_json({**dump, "memory_mib": round(psutil.virtual_memory().total / 2**30)})
        model = str(facts["cpu"] or f"{platform.machine()} host")
        return DeviceRecord(
            id=device_id(model, version, fingerprint),
            kind="host",
            model=model,
            os=system,
            os_version=version,
            fingerprint_sha256=fingerprint,
            unit=unit_hash(unit_salt(), machine_name()),
            facts={name: _fact(value) for name, value in facts.items()},
        )

    @contextmanager
    def stream(self, command: str) -> Iterator[Stream]:
        pipe = subprocess.PIPE
        variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        with subprocess.Popen(
            ["/bin/sh", "-c", command],
            env=variables,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            bufsize=0,
            start_new_session=True,
        ) as process:
            try:
                with signalled_if_orphaned(process.pid, "KILL"):
                    yield HostStream(process)
            finally:
                if process.returncode is None:
                    signal_group(process, signal.SIGKILL)

    def push(self, file: Path, to: str) -> None:
        _copy(file, Path(to))

    def pull(self, path: str, to: Path) -> None:
        _copy(Path(path), to)

    def forward(self, port: int) -> AbstractContextManager[int]:
        return nullcontext(port)

    def scratch(self) -> AbstractContextManager[str]:
        return tempfile.TemporaryDirectory(prefix="execubench-")

    def stage(self, file: Path, sha256: str, to: str | None = None) -> str:
        if to:
            self.push(file, to)
        path = to or str(file.absolute())
        (stamp,) = self.stamps([path])
        require_unchanged(Path(path), sha256)
        self.staged.append(Staged(path, sha256, stamp))
        return path

    def stamps(self, paths: Sequence[str]) -> list[str]:
        return list(map(_stamp, paths))

    def hashes_in(self, folder: str) -> dict[str, str]:
        return {file.name: sha256_file(file) for file in Path(folder).glob("[!.]*")}

    def sensors(self, watched: Watched) -> AbstractContextManager[Sensors]:
        return nullcontext(HostSensors(watched))

    def energy_meter(self, clock: Callable[[], int], is_rented: bool) -> AbstractContextManager[EnergyMeter]:
        return nullcontext(RaplMeter())

    def app_threads(self, for_llm: bool) -> int:
        return max(default_threads() - 1 if for_llm else usable_cpus() // 2, 1)

    def conditions(self, pid: int | None) -> Conditions:
        if macos.is_here():
            return Conditions(power=macos.power_supply(), low_power_mode=macos.is_in_low_power_mode())
        cpus = allowed_cpus(pid or 0)
        return Conditions(allowed_cpus=cpus, clock_domains=clock_domains_of(cpus or []) or None)

    def footprint_kib(self, pid: int) -> int | None:
        found = macos.footprint_kib(pid) if macos.is_here() else None
        return found[0] if found else None

    def scrubbed(self, text: str) -> str:
        return without_local_names(text)


def _stamp(path: str) -> str:
    try:
        return file_stamp(Path(path).stat())
    except OSError:
        return ""


def _copy(file: Path, to: Path) -> None:
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with replacing(to) as draft:
            shutil.copyfile(file, draft)
    except OSError as error:
        raise DeviceError(f"Can't copy {file} to {to}: {error.strerror}") from None


def _fact(value: object) -> Fact:
    if isinstance(value, int | str):
        return Fact(value=value, provenance="reported", source=f"probe/{DUMP}")
    return Fact(value=None, provenance="unknown", source="the system does not report it")


def _operating_system() -> tuple[str, str]:
    if mac_version := platform.mac_ver()[0]:
        return "macOS", f"macos {mac_version}"
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        return platform.system(), f"{release['ID']} {release.get('VERSION_ID', '')}".strip()
    return platform.system(), platform.release()


class HostStream(Stream):
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        super().__init__()
        assert process.stdin and process.stdout and process.stderr
        self.pid = process.pid
        self._process = process
        self._input = process.stdin
        self._open = {process.stdout.fileno(): self._stdout, process.stderr.fileno(): self._stderr}

    def write(self, data: bytes) -> None:
        with suppress(BrokenPipeError):
            self._input.write(data)

    def close_input(self) -> None:
        self._input.close()

    def _receive(self, timeout_s: float) -> None:
        if not self._open:
            with suppress(subprocess.TimeoutExpired):
                code = self._process.wait(timeout_s)
                self.code = SIGNALLED - code if code < 0 else code
            return
        for descriptor in select.select(list(self._open), [], [], timeout_s)[0]:
            if data := os.read(descriptor, 2**16):
                self._open[descriptor] += data
            else:
                del self._open[descriptor]


class HostSensors:
    def __init__(self, watched: Watched, root: Path = Path("/")) -> None:
        self.missing = dict[str, str]()
        self._pid = watched.pid
        self._proc = root / "proc"
        self._has_proc = (root / "proc").is_dir()
        policies = sorted(root.glob("sys/devices/system/cpu/cpufreq/policy*"))
        self._policies = {policy: _number(policy / "cpuinfo_max_freq") for policy in policies}
        zones = {zone: read_or_empty(zone / "type") for zone in root.glob("sys/class/thermal/thermal_zone*")}
        self._zones = {
            name: [zone / "temp" for zone, kind in zones.items() if pattern.search(kind)]
            for name, pattern in ZONE_TYPES.items()
        }

    def memory_and_clocks(self) -> dict[str, Any]:
        pid = self._pid()
        found = self._memory(pid)
        if macos.is_here():
            now, peak = (pid and macos.footprint_kib(pid)) or (None, None)
            found |= self._present({"footprint_kib": now, "peak_footprint_kib": peak}, NOT_GIVEN)
        return found | self._clocks()

    def _memory(self, pid: int | None) -> dict[str, Any]:
        if self._has_proc:
            found = parse_kib(read_or_empty(self._proc / f"{pid}/status"), MEMORY_KEYS)
            readings = {field: found.get(key) for key, field in MEMORY_KEYS.items()}
            return self._present(readings, "/proc/PID/status did not give it; the engine may have ended")
        self._present(dict.fromkeys(set(MEMORY_KEYS.values()) - {"rss_kib"}), "this system has no /proc")
        try:
            rss = (pid and psutil.Process(pid).memory_info().rss // 1024) or None
        except psutil.Error:
            rss = None
        return self._present({"rss_kib": rss}, NOT_GIVEN)

    def processor_times(self) -> dict[str, Any]:
        found = parse_stat(read_or_empty(self._proc / "stat"))
        if found:
            found["busy_ms"] = max(found["busy_ms"] - round(1000 * time.process_time()), 0)
        with suppress(OSError):  # The engine has ended.
            threads = (self._proc / f"{self._pid()}/task").iterdir()
            found |= parse_schedstats("\n".join(read_or_empty(thread / "schedstat") for thread in threads))
        readings = {name: found.get(name) for name in PROCESSOR_FIELDS}
        return self._present(readings, "/proc did not give it, or no engine was running between requests")

    def pss(self) -> dict[str, Any]:
        pss = parse_kib(read_or_empty(self._proc / f"{self._pid()}/smaps_rollup"), ["Pss"]).get("Pss") or None
        return self._present({"pss_kib": pss}, "/proc/PID/smaps_rollup can't be read")

    def _clocks(self) -> dict[str, Any]:
        clocks = [
            {"domain": policy.name, "hardware_max_khz": top}
            | {field: _number(policy / name) for field, name in CLOCK_FILES.items()}
            for policy, top in self._policies.items()
        ]
        readable = any(clock["current_khz"] for clock in clocks)
        return self._present({"clocks": clocks if readable else None}, "this system has no readable cpufreq policy")

    def heat(self) -> dict[str, Any]:
        hottest = {name: _hottest(files) for name, files in self._zones.items()}
        status = {"thermal_status": macos.thermal_pressure() if macos.is_here() else None}
        found = self._present(hottest, "this system has no readable thermal zone of that kind")
        return found | self._present(status, "this system reports no thermal status")

    def _present(self, readings: dict[str, Any], reason: str) -> dict[str, Any]:
        for name in readings.keys() - self.missing.keys():
            if readings[name] is None:
                self.missing[name] = reason
        return {name: value for name, value in readings.items() if value is not None}


def _hottest(files: list[Path]) -> float | None:
    readings = (_number(file) or 0 for file in files)
    return max((reading / 1000 for reading in readings if reading in PLAUSIBLE_MILLIDEGREES), default=None)


def _number(path: Path) -> int | None:
    text = read_or_empty(path)
    return int(text) or None if text.isdecimal() else None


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
    designs = {cpu: midr and midr.design for cpu, midr in cores.items()}
    return {cpu: design for cpu, design in designs.items() if design} if all(designs.values()) else {}
