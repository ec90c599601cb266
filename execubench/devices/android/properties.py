"""``getprop``, through an allow-list: makers keep serials, IMEIs and MAC addresses under keys of their own."""

import re
from collections.abc import Iterator

from execubench.devices.android.lines import lines, short_lines

ALLOWED = frozenset(
    {
        "ro.board.platform",
        "ro.boot.ddr_size",
        "ro.boot.hardware.cpu.pagesize",
        "ro.boot.hardware.ddr",
        "ro.boot.hardware.sku",
        "ro.boot.qemu",
        "ro.build.fingerprint",
        "ro.build.version.release",
        "ro.build.version.sdk",
        "ro.build.version.security_patch",
        "ro.chipname",
        "ro.hardware",
        "ro.hardware.chipname",
        "ro.kernel.qemu",
        "ro.mediatek.platform",
        "ro.product.cpu.abilist",
        "ro.product.device",
        "ro.product.manufacturer",
        "ro.product.model",
        "ro.soc.manufacturer",
        "ro.soc.model",
    }
)
OPENING = re.compile(r"\[([^\[\]]{1,200})\]: \[(.*)")
# An allowed value with a bracket in it has run into the next property.
PLAIN_VALUE = re.compile(r"([^\[\]]{0,300})\]")


def filter_getprop(text: str) -> str:
    """Return the dump with only the allowed properties, which is all of it that may be stored."""
    return "".join(f"[{key}]: [{value}]\n" for key, value in parse_getprop(text).items())


def parse_getprop(text: str) -> dict[str, str]:
    """Return the allowed properties that have a value. Android gives `unknown` for some that a maker has not set."""
    allowed = ((key, value) for key, value in _one_line_properties(text) if key in ALLOWED)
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
