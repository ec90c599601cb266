"""Identifies a phone: takes its dumps, or reads them from folders, and builds its device record.

A dump is one command's output. Of those that can hold an identifier, only what an allow-list names is kept.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from execubench.common.files import MIB, read_user_text, write_text
from execubench.common.hashing import sha256_json, sha256_text
from execubench.devices.android import parsing, readings
from execubench.devices.android.parsing import PROPERTIES, derived, first_known, published, reported, unknown
from execubench.devices.android.processor import Processor
from execubench.devices.base import Device, DeviceTimeoutError, device_id
from execubench.devices.specs import Product, chip_of, product_named, size_holding
from execubench.errors import ExecubenchError
from execubench.schemas.device import DeviceRecord, Fact, Temperature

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

UNNAMED = "unknown"
CHIP_MAKER = re.compile(r"^Qualcomm Technologies, Inc\.? ")
USUAL_RAM_GB = (1, 2, 3, 4, 6, 8, 10, 12, 16, 18, 24, 32)
# These tell of the moment of the probe, and not of the device.
MOMENTARY = ("thermal_status", "battery_c", "skin_c", "soc_c")


class Dump(NamedTuple):
    command: str
    keep: Callable[[str], str] = str


def _tree(folders: str, files: str) -> Dump:
    return Dump(
        f'for d in {folders}; do echo "== ${{d##*/}}"; for f in {files}; do '
        f'v=; read -r v 2>/dev/null <$d/$f; print -r -- "$f=${{v:-{parsing.UNREADABLE}}}"; done; done'
    )


def _matching(command: str, pattern: str) -> Dump:
    return Dump(command, lambda text: parsing.keep_lines(text, re.compile(pattern)))


DUMPS = {
    "getprop": Dump("getprop", parsing.filter_getprop),
    "uname": Dump("uname -a", parsing.filter_uname),
    "cpuinfo": _matching("cat /proc/cpuinfo", rf"^(?:{CPUINFO_KEYS})\s*:"),
    "meminfo": _matching("cat /proc/meminfo", r"^[\w()-]+:\s*\d+ kB$"),
    "cpus": _tree(f"{CPUS}/cpu[0-9]*", CPU_FILES),
    "cpufreq_policies": _tree(f"{CPUS}/cpufreq/policy*", POLICY_FILES),
    "battery": Dump("dumpsys battery", readings.filter_battery),
    "thermalservice": Dump("dumpsys thermalservice", readings.filter_thermalservice),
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
        rf"(?i)^(?:libc|(?=.*(?:{'|'.join(each.pattern for each in parsing.NPU_RUNTIMES.values())}))\S+)\.so$",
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
    dumps = {}
    for name, dump in DUMPS.items():
        with suppress(DeviceTimeoutError):
            dumps[name] = device.scrubbed(dump.keep(device.run(dump.command, DUMP_TIMEOUT_S).stdout))
    return {name: text for name, text in dumps.items() if text.strip()}


def write_dumps(folder: Path, dumps: Mapping[str, str]) -> None:
    """Write dumps into a folder. No dump of an earlier probe stays among them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in DUMPS:
        if name in dumps:
            write_text(folder / f"{name}.txt", dumps[name])
        else:
            (folder / f"{name}.txt").unlink(missing_ok=True)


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
    dumps = {}
    for name, (path, *others) in _candidates(folder).items():
        if others:
            raise ExecubenchError(f"{path} and {others[0].name} are both the {name} dump. Keep one.")
        # Phones print stray bytes, in an operator's name for one. They spoil only their own line.
        dumps[name] = read_user_text(path, MAX_BYTES, errors="replace")
    return dumps


def _candidates(folder: Path) -> dict[str, list[Path]]:
    """Return the files that may hold each dump. A whole dump is preferred to an excerpt of it."""
    whole: dict[str, list[Path]] = defaultdict(list)
    excerpts: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if (name := FILE_NAME.fullmatch(re.sub("[- ]", "_", path.name.lower()))) and path.is_file():
            (excerpts if name[2] else whole)[name[1]].append(path)
    return {**excerpts, **whole}


def device_record(dumps: Mapping[str, str], unit: str | None = None) -> DeviceRecord:
    """Build a phone's record from its dumps.

    Any dump may be missing or damaged: what it would have told is then unknown.
    """
    properties = parsing.parse_getprop(dumps.get("getprop", ""))
    processor = Processor(dumps)
    product = product_named(properties.get("ro.product.model"), properties.get("ro.boot.hardware.sku"))
    libraries = parsing.parse_npu_libraries(dumps.get("npu_libs", ""))
    heat = readings.parse_thermalservice(dumps.get("thermalservice", ""))
    lasting = {
        "name": published(product.name if product else None, product.url if product else None),
        **_system_facts(properties, dumps.get("uname", "")),
        **_chip_facts(properties, processor.cpuinfo.hardware, product),
        **processor.facts(),
        **_memory_facts(parsing.parse_meminfo(dumps.get("meminfo", "")), properties, product),
        **_accelerator_facts(dumps, libraries),
    }
    model, android = (properties.get(PROPERTIES[name], UNNAMED) for name in ("model", "android"))
    real = not _is_stand_in(properties, lasting)
    model = model if real else f"Stand-in for {model}"
    fingerprint = _fingerprint_sha256(lasting)
    shell = parsing.parse_capabilities(dumps.get("capabilities", ""))
    return DeviceRecord(
        id=device_id(model, android, fingerprint),
        kind="phone" if real else "stand-in",
        model=model,
        os="Android",
        os_version=android,
        fingerprint_sha256=fingerprint,
        unit=unit,
        facts=lasting | {name: reported(shell[name], "capabilities") for name in shell} | _heat_facts(heat, dumps),
        cores=processor.cores,
        clock_domains=processor.domains,
        npu_libraries=libraries or {},
        temperatures=[Temperature(**asdict(sensor)) for sensor in heat.sensors],
    )


def require_64_bit(record: DeviceRecord) -> None:
    abis = record.facts["abilist"].value if "abilist" in record.facts else None
    if abis and "64" not in str(abis):
        raise ExecubenchError(
            f"The {record.model} has a 32-bit system ({abis}), and every engine needs a 64-bit one: the built-in "
            "engine, ExecuServe and ExecuTorch's runners. Use another phone."
        )


def _is_stand_in(properties: dict[str, str], facts: dict[str, Fact]) -> bool:
    """Say whether a device only poses as a phone.

    An emulator says so. Anything else that poses as a phone gives itself away by a PC's kernel.
    """
    on_a_pc = "86" in str(facts["architecture"].value) and "x86" not in str(facts["abilist"].value)
    return on_a_pc or "1" in (properties.get("ro.boot.qemu"), properties.get("ro.kernel.qemu"))


def _fingerprint_sha256(facts: dict[str, Fact]) -> str:
    """Hash what identifies a build.

    Without the build's fingerprint, all else that is known keeps unlike devices apart.
    """
    build = facts["fingerprint"].value
    return sha256_text(str(build)) if build else sha256_json({name: fact.value for name, fact in facts.items()})


def _property(properties: dict[str, str], key: str) -> Fact:
    return reported(properties.get(key), f"getprop: {key}")


def _system_facts(properties: dict[str, str], uname: str) -> dict[str, Fact]:
    abis = properties.get(PROPERTIES["abilist"])
    system = parsing.parse_uname(uname)
    arm64 = "arm64-v8a" in abis.split(",") if abis else None
    return {
        **{name: _property(properties, key) for name, key in PROPERTIES.items()},
        "arm64_userspace": derived(arm64, "abilist holds arm64-v8a", "the dumps don't give the abilist"),
        **{name: reported(system.get(name), "uname") for name in ("kernel", "architecture")},
    }


def _chip_facts(properties: dict[str, str], hardware: str | None, product: Product | None) -> dict[str, Fact]:
    soc = first_known(
        _property(properties, PROPERTIES["soc_model"]),
        reported(CHIP_MAKER.sub("", hardware) if hardware else None, "cpuinfo: Hardware"),
        *(_property(properties, key) for key in parsing.OLDER_CHIP_PROPERTIES),
    )
    chip = chip_of(str(soc.value), product)
    sheet = chip.model_dump() if chip else {}
    as_sold = published(product.chip, product.url) if product else published(None, None)
    return {
        "soc": soc,
        "soc_name": first_known(as_sold, published(sheet.get("name"), sheet.get("url"))),
        **{name: published(sheet.get(name), sheet.get("url")) for name in ("process", "memory_supported", "npu")},
        "bf16_tflops": unknown("no maker's page that execubench has gives it, and the device does not report it"),
    }


def _memory_facts(meminfo: dict[str, int], properties: dict[str, str], product: Product | None) -> dict[str, Fact]:
    total_kib = meminfo.get("MemTotal") or None
    ddr = "ro.boot.hardware.ddr"
    return {
        "mem_total_kib": reported(total_kib, "meminfo: MemTotal"),
        "marketed_ram_gb": _marketed_ram(total_kib, properties, product),
        "memory_type": first_known(
            reported(parsing.ram_type(properties.get(ddr, "")), f"getprop: {ddr}"),
            published(product.memory_type, product.url) if product else published(None, None),
        ),
        "memory_bandwidth_gb_s": unknown("it takes the width of the memory bus, which neither makers nor devices give"),
    }


def _marketed_ram(total_kib: int | None, properties: dict[str, str], product: Product | None) -> Fact:
    """Return the RAM that the phone is sold with.

    One model is sold in several sizes, so a size counts only if this unit's MemTotal fits it.
    """
    if total_kib is None:
        return unknown("the dumps don't give MemTotal, which tells a model's sizes apart")
    total = total_kib * 1024
    booted = [
        reported(size_holding(total, parsing.ram_sizes_gb(properties.get(key, ""))), f"getprop: {key}")
        for key in ("ro.boot.ddr_size", "ro.boot.hardware.ddr")
    ]
    sold = [published(size_holding(total, product.ram_gb), product.url)] if product else []
    usual = derived(
        size_holding(total, USUAL_RAM_GB),
        f"the smallest of {', '.join(map(str, USUAL_RAM_GB))} GiB that holds MemTotal",
        "MemTotal is near no usual size of RAM",
    )
    return next((fact for fact in (*sold, *booted) if fact.value), usual)


def _accelerator_facts(dumps: Mapping[str, str], libraries: dict[str, list[str]] | None) -> dict[str, Fact]:
    gles = parsing.parse_gles(dumps.get("surfaceflinger_gles", ""))
    gles_source = "surfaceflinger_gles: GLES"
    makers = None if libraries is None else ", ".join(libraries) or "none found"
    return {
        "gpu": first_known(
            reported(parsing.parse_vulkan_device(dumps.get("vkjson", "")), "vkjson: deviceName"),
            reported(parsing.gles_renderer(gles or ""), gles_source),
        ),
        "gles": reported(gles, gles_source),
        "npu_runtimes": derived(makers, "the makers in `npu_libraries`, from npu_libs", "the dumps list no libraries"),
    }


def _heat_facts(heat: readings.Thermal, dumps: Mapping[str, str]) -> dict[str, Fact]:
    zones = readings.parse_thermal_zones(dumps.get("thermal_zones", ""))

    def hottest(sensor_type: int) -> list[Fact]:
        name = readings.ZONE_TYPES[sensor_type]
        return [
            reported(readings.hottest(heat.sensors, sensor_type), f"thermalservice: the hottest current {name} sensor"),
            reported(readings.hottest(zones, sensor_type), f"thermal_zones: the hottest with {name} in its name"),
        ]

    battery = reported(readings.battery_celsius(dumps.get("battery", "")), "battery: temperature")
    return {
        "thermal_status": reported(heat.status, "thermalservice: Thermal Status"),
        "battery_c": first_known(battery, *hottest(readings.BATTERY)),
        "skin_c": first_known(*hottest(readings.SKIN)),
        "soc_c": first_known(*hottest(readings.CPU)),
    }
