"""Splits a phone's dumps, and parses those of its build, memory, accelerators and shell permissions.

A value gets its provenance, or a reason for its absence.
"""

import re
from collections.abc import Iterator

from execubench.schemas.device import Fact

PROPERTIES = {
    "manufacturer": "ro.product.manufacturer",
    "model": "ro.product.model",
    "device": "ro.product.device",
    "android": "ro.build.version.release",
    "sdk": "ro.build.version.sdk",
    "security_patch": "ro.build.version.security_patch",
    "fingerprint": "ro.build.fingerprint",
    "abilist": "ro.product.cpu.abilist",
    "page_size": "ro.boot.hardware.cpu.pagesize",
    "hardware": "ro.hardware",
    "board_platform": "ro.board.platform",
    "soc_manufacturer": "ro.soc.manufacturer",
    "soc_model": "ro.soc.model",
}
# ro.board.platform is not among them: it names a family, and at times another chip.
OLDER_CHIP_PROPERTIES = ("ro.hardware.chipname", "ro.chipname", "ro.mediatek.platform")

MAX_LINE = 2_000
HEADING = re.compile(r"== \s*(.*)")
UNREADABLE = "<unreadable>"

Value = bool | int | float | str | None

# An allow-list: makers keep serials, IMEIs and MAC addresses under keys of their own.
ALLOWED_PROPERTIES = {
    *PROPERTIES.values(),
    *OLDER_CHIP_PROPERTIES,
    "ro.boot.ddr_size",
    "ro.boot.hardware.ddr",
    "ro.boot.hardware.sku",
    "ro.boot.qemu",
    "ro.kernel.qemu",
}
OPENING = re.compile(r"\[([^\[\]]{1,200})\]: \[(.*)")
# An allowed value with a bracket in it has run into the next property.
PLAIN_VALUE = re.compile(r"([^\[\]]{0,300})\]")

MEMINFO_LINE = re.compile(r"([\w()-]+):\s*([0-9]{1,12}) kB")
RAM_SIZE = re.compile(r"([0-9]{1,15}) ?(?:[GM]i?B?)?", re.IGNORECASE)
RAM_TYPE = re.compile(r"\bLPDDR[0-9][A-Z]?\b", re.IGNORECASE)

DEVICE_NAME = re.compile(r'"deviceName"\s{0,9}:\s{0,9}"([^"\r\n]{1,200})"')
ANGLE = re.compile(r"ANGLE \(+([^(),]+)\)")
# Neither `npu` nor `eden` will do: they are in "input" and "credential", as `htp` is in "light" before a p.
NPU_RUNTIMES = {
    "Qualcomm": re.compile(r"qnn|snpe|(?<!g)htp|hexagon", re.IGNORECASE),
    "MediaTek": re.compile(r"neuron|apusys|apuware", re.IGNORECASE),
    "Google": re.compile(r"edgetpu|darwinn", re.IGNORECASE),
    "Samsung": re.compile(r"libenn|eden_|enn_aidl", re.IGNORECASE),
}

FIXED_PERFORMANCE = "cmd power set-fixed-performance-mode-enabled true"


def lines(text: str) -> list[str]:
    """Split text into stripped lines, without empty ones.

    adb's old shell ends a line in CR LF, or on Windows in CR CR LF.
    """
    return [line for raw in re.split(r"[\r\n]+", text.lstrip("\ufeff")) if (line := raw.strip())]


def short_lines(text: str) -> list[str]:
    """Split text into lines, and drop the long ones.

    No line that a parser wants is long, so its patterns need never see one that is.
    """
    return [line for line in lines(text) if len(line) <= MAX_LINE]


def keep_lines(text: str, pattern: re.Pattern[str]) -> str:
    return "".join(f"{line}\n" for line in short_lines(text) if pattern.search(line))


def integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?[0-9]{1,15}", text) else None


def positive(text: str | None) -> int | None:
    number = integer(text)
    return number if number and number > 0 else None


def sections(text: str, heading: re.Pattern[str] = HEADING) -> dict[str, list[str]]:
    """Return the lines under each heading, by the pattern's first group."""
    found: dict[str, list[str]] = {}
    current: list[str] = []
    for line in short_lines(text):
        if match := heading.fullmatch(line):
            current = found.setdefault(match[1], [])
        else:
            current.append(line)
    return found


def pairs(found: list[str], separator: str) -> dict[str, str]:
    """Return whole keys with their first value. An empty or unreadable value is left out."""
    values: dict[str, str] = {}
    for line in found:
        key, _, value = (part.strip() for part in line.partition(separator))
        if value and value != UNREADABLE:
            values.setdefault(key, value)
    return values


def unknown(reason: str) -> Fact:
    return Fact(value=None, provenance="unknown", source=reason)


def reported(value: Value, source: str) -> Fact:
    """Make a fact that the device reported. ``source`` starts with the name of the dump."""
    if value is None:
        return unknown(f"the dumps don't give it ({source})")
    return Fact(value=value, provenance="reported", source=source)


def derived(value: Value, formula: str, reason: str) -> Fact:
    return unknown(reason) if value is None else Fact(value=value, provenance="derived", source=formula)


def published(value: Value, url: str | None) -> Fact:
    if value is None or url is None:
        return unknown("execubench has no page on which the maker gives it")
    return Fact(value=value, provenance="published", source=url)


def first_known(*facts: Fact) -> Fact:
    """Return the first fact that is known. Where none is known, the first one's reason stands."""
    return next((fact for fact in facts if fact.value is not None), facts[0])


def filter_getprop(text: str) -> str:
    """Return the dump with only the allowed properties, which is all of it that may be stored."""
    return "".join(f"[{key}]: [{value}]\n" for key, value in parse_getprop(text).items())


def parse_getprop(text: str) -> dict[str, str]:
    """Return the allowed properties that have a value. Android gives `unknown` for some that a maker has not set."""
    allowed = ((key, value) for key, value in _one_line_properties(text) if key in ALLOWED_PROPERTIES)
    return {key: value for key, value in allowed if value and value != "unknown"}


def filter_uname(text: str) -> str:
    """Return the dump without the host name."""
    found = parse_uname(text)
    return f"Linux - {found['kernel']} {found['architecture']}\n" if found else ""


def parse_uname(text: str) -> dict[str, str]:
    """Read the kernel's release and the architecture from ``uname -a``, without the host name."""
    words = next((line.split() for line in short_lines(text) if line.startswith("Linux ")), [])
    machines = [word for word in words[3:] if re.fullmatch(r"aarch64|armv\d\w|x86_64|i\d86|riscv64", word)]
    return {"kernel": words[2], "architecture": machines[-1]} if machines else {}


def _one_line_properties(text: str) -> Iterator[tuple[str, str]]:
    """Yield the properties whose value has one line.

    A value may run over several lines, and those can look like properties themselves.
    """
    inside_value = False
    for line in lines(text):
        opening = None if inside_value else OPENING.fullmatch(line)
        if opening and (value := PLAIN_VALUE.fullmatch(opening[2])):
            yield opening[1], value[1].strip()
        inside_value = (inside_value or opening is not None) and not line.endswith("]")


def parse_meminfo(text: str) -> dict[str, int]:
    """Read /proc/meminfo, in KiB."""
    return {match[1]: int(match[2]) for line in short_lines(text) if (match := MEMINFO_LINE.fullmatch(line))}


def ram_sizes_gb(value: str) -> list[int]:
    """List what a bootloader's size can mean. Its unit is not fixed: `12GiB`, `12884901888` and `8` all occur."""
    size = RAM_SIZE.fullmatch(value.partition(",")[0].strip())
    return [int(size[1]) // unit for unit in (1, 2**10, 2**20, 2**30) if int(size[1]) % unit == 0] if size else []


def ram_type(value: str) -> str | None:
    """Read the RAM's type from ``ro.boot.hardware.ddr``, as in `12GiB,Samsung,LPDDR5,0109`."""
    return match[0].upper() if (match := RAM_TYPE.search(value)) else None


def parse_vulkan_device(text: str) -> str | None:
    """Read the GPU's name from ``cmd gpu vkjson``, whole or only some of its lines."""
    return (match[1].strip() or None) if (match := DEVICE_NAME.search(text)) else None


def parse_gles(text: str) -> str | None:
    """Read the vendor, renderer and version that ``dumpsys SurfaceFlinger`` gives, unless it draws with Vulkan."""
    return pairs(short_lines(text), ":").get("GLES")


def gles_renderer(gles: str) -> str | None:
    """Pick the renderer out of the GLES line.

    Commas don't mark the three parts: a vendor's name can hold one, and so can ANGLE's wrapping.
    """
    before_version, found, _ = gles.partition(", OpenGL ES")
    if not found:
        return None
    if "ANGLE (" in before_version:
        wrapped = before_version[before_version.index("ANGLE (") :]
        return match[1] if (match := ANGLE.match(wrapped)) else wrapped
    return before_version.rpartition(", ")[2].strip() or None


def parse_npu_libraries(text: str) -> dict[str, list[str]] | None:
    """List the NPU libraries by maker. None where the text lists no library at all, as when `ls` failed."""
    words = {word.rpartition("/")[2] for line in short_lines(text) for word in line.split()}
    libraries = sorted(word for word in words if word.endswith(".so"))
    found = {maker: list(filter(pattern.search, libraries)) for maker, pattern in NPU_RUNTIMES.items()}
    return {maker: names for maker, names in found.items() if names} if libraries else None


def parse_capabilities(text: str) -> dict[str, bool | int | None]:
    """Read what the shell user may do, from each tried command's output under its ``== heading``. None if untried."""
    found = sections(text)
    fixed, simpleperf, user = (found.get(heading, []) for heading in (FIXED_PERFORMANCE, "simpleperf", "id"))
    return {
        # Accepted, which does not show that it has an effect. Some commands print their refusal and still exit 0.
        "fixed_performance_mode": fixed == ["exit=0"] if "exit" in pairs(fixed, "=") else None,
        "simpleperf": any("simpleperf version" in line.lower() for line in simpleperf) if simpleperf else None,
        "perf_event_paranoid": integer("".join(found.get("perf_event_paranoid", []))),
        # This group may see other processes in /proc.
        "readproc": any("(readproc)" in line for line in user) if "uid" in pairs(user, "=") else None,
    }
