"""This machine."""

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
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Literal, Self

import psutil

from execubench.common import macos
from execubench.common.child import signal_group, signalled_if_orphaned
from execubench.common.files import MIB, replacing, write_text
from execubench.common.hashing import file_stamp, sha256_file, sha256_json
from execubench.common.locations import cache_dir, machine_name
from execubench.common.privacy import without_local_names
from execubench.devices.base import Device, Sensors, Staged, Watched, device_id, require_unchanged, unit_hash, unit_salt
from execubench.devices.host import cores
from execubench.devices.host.sensors import HostSensors
from execubench.devices.shell import SIGNALLED, DeviceError, Stream
from execubench.errors import ExecubenchError
from execubench.schemas.device import DeviceRecord, Fact
from execubench.schemas.job import Conditions, PerformanceMode

ANDROID_ONLY = "Only Android has a fixed-performance mode. Leave it out for this machine."
DUMP = "host.json"
# An allow-list: on some boards /proc/cpuinfo also holds a serial number.
CPUINFO_LINE = re.compile(r"^(model name|cpu family|model|flags|Features|CPU implementer|CPU part)\s*: (.+)$", re.M)

# Any other variable could change a runner's speed or memory, and is not in a job's key. A plan's `runner_env` is.
PASSED_ON = ("PATH", "HOME", "TMPDIR")


class Host(Device):
    spellings = ("host",)
    name = lock_name = "host"

    def __init__(self) -> None:
        self.programs_folder = str(cache_dir("programs"))

    @classmethod
    def open(cls, name: str) -> Self:
        return cls()

    @classmethod
    def checked_address(cls, address: str) -> str:
        raise ExecubenchError("There is no such kind of device. Did you mean 'host'?")

    @property
    def system(self) -> str:
        return sys.platform

    @property
    def architecture(self) -> str:
        return platform.machine()

    def _probe(self, dumps: Path | None) -> DeviceRecord:
        cpuinfo = _cpuinfo()
        facts = {
            "cpu": cpuinfo.get("model name") or cores.describe_arm_cores(),
            "architecture": platform.machine(),
            "kernel": platform.release(),
            "cores": psutil.cpu_count(logical=False),
            "usable_cpus": cores.usable_cpus(),
            "memory_mib": psutil.virtual_memory().total // MIB,
        }
        if macos.is_here():
            facts |= _mac_facts()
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

    def conditions(self, pid: int | None) -> Conditions:
        if macos.is_here():
            return _mac_conditions()
        cpus = cores.allowed_cpus(pid or 0)
        return Conditions(allowed_cpus=cpus, clock_domains=cores.clock_domains_of(cpus or []) or None)

    def footprint_kib(self, pid: int) -> int | None:
        found = macos.footprint_kib(pid) if macos.is_here() else None
        return found[0] if found else None

    def fixed_performance(self, report: Callable[[PerformanceMode], None]) -> AbstractContextManager[None]:
        raise DeviceError(ANDROID_ONLY)

    def undo_leftovers(self) -> None:
        """Do nothing: a job changes nothing on this machine."""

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


def _cpuinfo() -> dict[str, str]:
    lines = CPUINFO_LINE.findall(cores.read_or_empty(cores.CPUINFO))
    return {key: ", ".join(sorted({value for other, value in lines if other == key})) for key, _ in lines}


def _mac_facts() -> dict[str, int | str | None]:
    """The chip's name also gives its GPU."""
    return {
        "cpu": macos.sysctl("machdep.cpu.brand_string"),
        "mac_model": macos.sysctl("hw.model"),
        "performance_cores": macos.cores_of_level(0),
        "efficiency_cores": macos.cores_of_level(1),
    }


def _mac_conditions() -> Conditions:
    on_battery = macos.is_on_battery()
    supply: Literal["battery", "external"] = "battery" if on_battery else "external"
    return Conditions(power=None if on_battery is None else supply, low_power_mode=macos.is_in_low_power_mode())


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
