"""Checks the set-up, and changes nothing on a phone."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from execubench import __version__
from execubench.common.locations import cache_dir
from execubench.devices.adb.device import AdbDevice
from execubench.devices.adb.link import attached, choose, server_is_running
from execubench.devices.android.probe import MOMENTARY, require_64_bit
from execubench.devices.base import unit_salt
from execubench.devices.host import Host, default_threads
from execubench.devices.registry import checked_device, kind_of
from execubench.devices.specs import GIB
from execubench.engines.builtin.build import runner_folder, runner_pins
from execubench.engines.execuserve.app import find_installed
from execubench.environments import is_built, pinned_version
from execubench.errors import ExecubenchError, in_words
from execubench.harness.recorder import heat_limits
from execubench.hub.client import require_hub
from execubench.schemas.device import DeviceRecord
from execubench.schemas.protocol import Protocol

# The runtime's environment, the default model and its export.
CACHE_NEEDS_GIB = 4

State = Literal["ok", "note", "problem"]


@dataclass(frozen=True)
class Finding:
    check: str
    state: State
    """A problem stops a run. A note only limits it."""
    detail: str


def examine(store: Path, device: str | None) -> list[Finding]:
    """Check the set-up. Without a device, phones are looked for only if an adb server is already running."""
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "this machine": _machine,
        "cache": lambda: _folder("cache", cache_dir(), CACHE_NEEDS_GIB),
        "store": partial(_folder, "store", store.absolute(), 1),
        "runtime": _runtime,
        "Hub": _hub,
        "phone": partial(_phones, device),
    }
    return [finding for name, check in checks.items() for finding in _guarded(name, check)]


def _guarded(name: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except (ExecubenchError, OSError) as error:
        yield Finding(name, "problem", in_words(error))


def _machine() -> Iterator[Finding]:
    yield Finding("execubench", "ok", f"{__version__} on Python {platform.python_version()}")
    yield Finding("this machine", "ok", f"{Host().probe().model}; {default_threads()} threads by default")
    if (load := os.getloadavg()[0]) > 1:
        yield Finding("load", "note", f"The load average is {load:.1f}. Other work slows what is measured here.")


def _folder(name: str, folder: Path, needs_gib: int) -> Iterator[Finding]:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    tempfile.TemporaryFile(dir=existing).close()
    free_gib = shutil.disk_usage(existing).free / GIB
    advice = "" if free_gib >= needs_gib else f" A first run can need {needs_gib} GiB."
    yield Finding(name, "note" if advice else "ok", f"{folder} can be written, with {free_gib:.1f} GiB free.{advice}")


def _runtime() -> Iterator[Finding]:
    name = f"ExecuTorch {pinned_version(None)}"
    has_builtin = platform.system() == "Linux" and platform.machine() in runner_pins().architectures
    ready = runner_folder(pinned_version(None), platform.machine()).exists() if has_builtin else is_built()
    engine = "the built-in engine" if has_builtin else "the Python worker"
    if ready:
        yield Finding("runtime", "ok", f"{name} is installed for {engine}")
    else:
        yield Finding("runtime", "note", f"{name} will be installed for {engine} at the first run on this machine.")


def _hub() -> Iterator[Finding]:
    try:
        require_hub()
        yield Finding("Hub", "ok", "It answers")
    except ExecubenchError as error:
        yield Finding("Hub", "note", str(error))


def _phones(device: str | None) -> Iterator[Finding]:
    if device:
        if kind_of(name := checked_device(device)) == "adb":
            yield from _phone(choose(name, unit_salt()).name)
    elif not server_is_running():
        yield Finding("phone", "note", "No adb server is running. `execubench doctor --device adb` starts one.")
    else:
        phones = attached(unit_salt())
        if not phones:
            yield Finding("phone", "note", "None is attached. docs/tasks/phone.md says how to prepare one.")
        for phone in phones:
            yield from _guarded(phone.name, partial(_phone, phone.name))


def _phone(name: str) -> Iterator[Finding]:
    device = AdbDevice(name)
    record = device.probe()
    require_64_bit(record)
    yield Finding(name, "ok", f"{record.model}, Android {record.os_version}")
    if (free := device.free_bytes()) is not None:
        advice = "" if free >= GIB else " Most models need more; `execubench devices clean` removes earlier ones."
        yield Finding("  storage", "note" if advice else "ok", f"{free / GIB:.1f} GiB free.{advice}")
    yield _heat(record)
    yield Finding("  engine", "ok", "aar, or else builtin. `execubench checkup` tries both")
    build = find_installed(device)
    if build and build.release:
        yield Finding("  app", "ok", f"ExecuServe {build.version}, on ExecuTorch {build.release.executorch}")
    elif build:
        yield Finding("  app", "note", f"ExecuServe {build.version} is an unknown build. To use it, pass --runtime.")


def _heat(record: DeviceRecord) -> Finding:
    read = {name: value for name in MOMENTARY if isinstance(value := record.facts[name].value, int | float)}
    if not read:
        return Finding("  heat", "note", "The phone gives no temperature, so jobs can't wait for it to cool.")
    warm = any(read[name] >= limit for name, limit in heat_limits(read, Protocol()).items())
    listed = ", ".join(f"{name} {value:g}" for name, value in read.items())
    return Finding("  heat", "note" if warm else "ok", listed + (". A job will wait for it to cool." if warm else ""))
