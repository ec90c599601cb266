"""A phone's dumps: a text file for each command. They are taken over its shell, and read back from folders.

Of those that can hold an identifier, only what an allow-list names is kept.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from execubench.common.files import MIB, read_user_text, write_text
from execubench.devices.android.parsing import UNREADABLE, keep_lines
from execubench.devices.android.system import NPU_RUNTIMES, filter_getprop, filter_uname
from execubench.devices.android.thermal import filter_battery, filter_thermalservice
from execubench.devices.base import Device
from execubench.devices.shell import DeviceTimeoutError
from execubench.errors import ExecubenchError

DUMP_TIMEOUT_S = 20
CPUS = "/sys/devices/system/cpu"
CPUINFO_KEYS = (
    r"[Pp]rocessor|model name|BogoMIPS|Features|CPU (?:implementer|architecture|variant|part|revision)|Hardware"
)
POLICY_FILES = (
    "related_cpus affected_cpus cpuinfo_min_freq cpuinfo_max_freq scaling_max_freq scaling_cur_freq scaling_governor"
)
CPU_FILES = "regs/identification/midr_el1 cpu_capacity topology/core_siblings_list " + " ".join(
    f"cpufreq/{name}" for name in POLICY_FILES.split()
)

MAX_BYTES = 4 * MIB
MAX_DEPTH = 4
MAX_FOLDERS = 5_000


class Dump(NamedTuple):
    command: str
    keep: Callable[[str], str] = str


def _tree(folders: str, files: str) -> Dump:
    return Dump(
        f'for d in {folders}; do echo "== ${{d##*/}}"; for f in {files}; do '
        f'v=; read -r v 2>/dev/null <$d/$f; print -r -- "$f=${{v:-{UNREADABLE}}}"; done; done'
    )


def _matching(command: str, pattern: str) -> Dump:
    return Dump(command, lambda text: keep_lines(text, re.compile(pattern)))


DUMPS = {
    "getprop": Dump("getprop", filter_getprop),
    "uname": Dump("uname -a", filter_uname),
    "cpuinfo": _matching("cat /proc/cpuinfo", rf"^(?:{CPUINFO_KEYS})\s*:"),
    "meminfo": _matching("cat /proc/meminfo", r"^[\w()-]+:\s*\d+ kB$"),
    "cpus": _tree(f"{CPUS}/cpu[0-9]*", CPU_FILES),
    "cpufreq_policies": _tree(f"{CPUS}/cpufreq/policy*", POLICY_FILES),
    "battery": Dump("dumpsys battery", filter_battery),
    "thermalservice": Dump("dumpsys thermalservice", filter_thermalservice),
    "thermal_zones": _matching(
        "for z in /sys/class/thermal/thermal_zone*; do k=; v=; "
        '{ read -r k <$z/type; read -r v <$z/temp; } 2>/dev/null; print -r -- "${z##*/} $k $v"; done',
        r"^thermal_zone\d+ \S+ -?\d+$",
    ),
    "vkjson": _matching("cmd gpu vkjson", r'^"(?:deviceName|driverVersion|apiVersion|vendorID|deviceID)"\s*:'),
    "surfaceflinger_gles": _matching("dumpsys SurfaceFlinger | grep GLES:", "^GLES:"),
    # libc.so stays, to tell a list with no NPU runtime from no list.
    "npu_libs": _matching(
        "ls /vendor/lib64 /system/lib64 /system_ext/lib64",
        rf"(?i)^(?:libc|(?=.*(?:{'|'.join(each.pattern for each in NPU_RUNTIMES.values())}))\S+)\.so$",
    ),
    "capabilities": Dump(
        'echo "== simpleperf"; simpleperf --version 2>&1; '
        'echo "== perf_event_paranoid"; cat /proc/sys/kernel/perf_event_paranoid; echo "== id"; id'
    ),
}
# The names that people and probes give them.
FILE_NAME = re.compile(rf"({'|'.join(DUMPS)})(\.excerpt)?(?:\.txt|\.log|\.json){{0,2}}")


def take_dumps(device: Device) -> dict[str, str]:
    """Return the dumps that gave something. The probe only reads: it changes nothing on the phone."""
    dumps = {name: _take(device, dump) for name, dump in DUMPS.items()}
    return {name: text for name, text in dumps.items() if text.strip()}


def write_dumps(folder: Path, dumps: Mapping[str, str]) -> None:
    """Write dumps into a folder. No dump of an earlier probe stays among them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in DUMPS:
        if name in dumps:
            write_text(folder / f"{name}.txt", dumps[name])
        else:
            (folder / f"{name}.txt").unlink(missing_ok=True)


def _take(device: Device, dump: Dump) -> str:
    try:
        return device.scrubbed(dump.keep(device.run(dump.command, DUMP_TIMEOUT_S).stdout))
    except DeviceTimeoutError:
        return ""


def dump_folders(root: Path) -> list[Path]:
    """Return ``root`` if it is one phone's, or else the phones' folders under it."""
    found: list[Path] = []
    level = [root]
    seen = 0
    for _ in range(MAX_DEPTH + 1):
        if (seen := seen + len(level)) > MAX_FOLDERS:
            raise ExecubenchError(f"{root} holds over {MAX_FOLDERS:,} folders. Name one that is nearer to the dumps.")
        phones = {folder for folder in level if _candidates(folder)}
        found += phones
        level = [child for folder in level if folder not in phones for child in folder.glob("[!.]*/")]
    if not found:
        raise ExecubenchError(
            f"There are no dumps in {root} or up to {MAX_DEPTH} folders below it. A phone's folder holds files such "
            "as getprop.txt, cpus.txt and meminfo.txt; `execubench devices probe` takes them."
        )
    return sorted(found)


def read_dumps(folder: Path) -> dict[str, str]:
    """Return the text of each dump that is there."""
    return {name: _read(_only_one(name, paths)) for name, paths in _candidates(folder).items()}


def _candidates(folder: Path) -> dict[str, list[Path]]:
    """Return the files that may hold each dump. A whole dump is preferred to an excerpt of it."""
    whole: dict[str, list[Path]] = defaultdict(list)
    excerpts: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if (name := FILE_NAME.fullmatch(re.sub("[- ]", "_", path.name.lower()))) and path.is_file():
            (excerpts if name[2] else whole)[name[1]].append(path)
    return {**excerpts, **whole}


def _only_one(name: str, paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise ExecubenchError(f"{paths[0]} and {paths[1].name} are both the {name} dump. Keep one.")
    return paths[0]


def _read(path: Path) -> str:
    # Phones print stray bytes, in an operator's name for one. They spoil only their own line.
    return read_user_text(path, MAX_BYTES, errors="replace")
