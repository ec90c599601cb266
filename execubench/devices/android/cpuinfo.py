"""``/proc/cpuinfo``, and the MIDR register that it spells out."""

import re
from dataclasses import dataclass

from execubench.devices.android.lines import pairs, short_lines

PROCESSOR = re.compile(r"processor\s*:\s*([0-9]{1,2})")


@dataclass(frozen=True)
class Midr:
    implementer: str
    part: str
    variant: int | None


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
    found = short_lines(text)
    blocks = _blocks(found)
    cores = {cpu: _midr(block) for cpu, block in blocks.items()}
    described = [midr for midr in cores.values() if midr]
    shared = len(described) == 1 and len(cores) > 1
    features = [set(block["Features"].split()) for block in blocks.values() if "Features" in block]
    return CpuInfo(
        cores=dict.fromkeys(cores) if shared else cores,
        unplaced=described[0] if shared else None,
        features=sorted(set.intersection(*features)) if features else [],
        hardware=pairs(found, ":").get("Hardware"),
    )


def parse_midr(text: str | None) -> Midr | None:
    """Read a core's identity from ``regs/identification/midr_el1``."""
    if not (register := _hexadecimal(text, digits=16)) or register >> 32:
        return None
    return Midr(f"0x{register >> 24:02x}", f"0x{register >> 4 & 0xFFF:03x}", register >> 20 & 0xF)


def _blocks(found: list[str]) -> dict[int, dict[str, str]]:
    blocks: dict[int, list[str]] = {}
    current: list[str] = []
    for line in found:
        if heading := PROCESSOR.fullmatch(line):
            current = blocks.setdefault(int(heading[1]), [])
        else:
            current.append(line)
    return {cpu: pairs(block, ":") for cpu, block in blocks.items()}


def _midr(block: dict[str, str]) -> Midr | None:
    implementer = _hexadecimal(block.get("CPU implementer"), 2)
    part = _hexadecimal(block.get("CPU part"), 3)
    if not implementer or part is None:
        return None
    return Midr(f"0x{implementer:02x}", f"0x{part:03x}", _hexadecimal(block.get("CPU variant"), 1))


def _hexadecimal(text: str | None, digits: int) -> int | None:
    """Read a number of so many hexadecimal digits. The kernel pads these numbers, so a shorter one was cut off."""
    return int(text, 16) if text and re.fullmatch(rf"0[xX][0-9a-fA-F]{{{digits}}}", text) else None
