"""The GPU's name, and the NPU runtimes among the system's libraries."""

import re

from execubench.devices.android.lines import pairs, short_lines

DEVICE_NAME = re.compile(r'"deviceName"\s{0,9}:\s{0,9}"([^"\r\n]{1,200})"')
ANGLE = re.compile(r"ANGLE \(+([^(),]+)\)")
# Neither `npu` nor `eden` will do: they are in "input" and "credential", as `htp` is in "light" before a p.
NPU_RUNTIMES = {
    "Qualcomm": re.compile(r"qnn|snpe|(?<!g)htp|hexagon", re.IGNORECASE),
    "MediaTek": re.compile(r"neuron|apusys|apuware", re.IGNORECASE),
    "Google": re.compile(r"edgetpu|darwinn", re.IGNORECASE),
    "Samsung": re.compile(r"libenn|eden_|enn_aidl", re.IGNORECASE),
}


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
