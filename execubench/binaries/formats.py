"""Hashes an ELF or Mach-O file without the parts that differ between two builds of the same code."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from macholib import mach_o
from macholib.MachO import MachO

BUILD_ID = "NT_GNU_BUILD_ID"
MACH_O_MAGICS = {
    bytes.fromhex(each) for each in ("cffaedfe", "cefaedfe", "feedfacf", "feedface", "cafebabe", "cafebabf")
}
ZERO_FILLED = (mach_o.S_ZEROFILL, mach_o.S_GB_ZEROFILL, 0x12)
LINK_EDIT = b"__LINKEDIT"


@dataclass(frozen=True)
class Code:
    build_id: str | None
    """Of a Mach-O file, its UUID. A fat file has one for each architecture."""
    sha256: str
    sections: dict[str, list[object]]
    """By name, each section's hash, or the size of one that the file does not hold."""


def read_code(path: Path) -> Code | None:
    """Return None for a file that is no readable ELF or Mach-O file."""
    with path.open("rb") as file:
        magic = file.read(4)
    try:
        if magic == b"\x7fELF":
            return _elf(path)
        return _mach_o(path) if magic in MACH_O_MAGICS else None
    except Exception:  # noqa: BLE001  The parsers raise whatever they run into.
        return None


def _elf(path: Path) -> Code:
    """Hash the file with its build-id set to zeros."""
    with path.open("rb") as file:
        elf = ELFFile(file)
        ids = set(_build_ids(elf))
        spans = [(s.name, s["sh_offset"], s["sh_size"], s["sh_type"] == "SHT_NOBITS") for s in elf.iter_sections()]
    data = bytearray(path.read_bytes())
    build_id = None
    for start, size in ids:
        build_id = data[start : start + size].hex()
        data[start : start + size] = bytes(len(build_id) // 2)
    sections = defaultdict(list)
    for name, start, size, is_empty in spans:
        sections[name].append(_section(data, start, size, is_empty))
    return Code(build_id, hashlib.sha256(data).hexdigest(), sections)


def _build_ids(elf: Any) -> Iterator[tuple[int, int]]:
    """Yield where each build-id lies.

    A stripped file may have only the segment, and an object file only the section.
    """
    for holder in (*elf.iter_segments("PT_NOTE"), *elf.iter_sections("SHT_NOTE")):
        for note in holder.iter_notes():
            if (note["n_type"], note["n_name"]) == (BUILD_ID, "GNU"):
                yield note["n_offset"] + 16, note["n_descsz"]  # After three words and the name.


def _mach_o(path: Path) -> Code | None:
    """Hash each architecture without its UUID and its signature. A fat file's table only says where they lie."""
    parsed = MachO(str(path), allow_unknown_load_commands=True)
    whole = path.read_bytes()
    digest = hashlib.sha256()
    uuids = []
    sections = defaultdict(list)
    for header in parsed.headers:
        data = whole[header.offset : header.offset + header.size]
        digest.update(hashlib.sha256(_without_identity(header, data)).digest())
        uuids += [bytes(body.uuid).hex() for command, body, _ in header.commands if command.cmd == mach_o.LC_UUID]
        architecture = mach_o.CPU_TYPE_NAMES.get(header.header.cputype, "unknown")
        for section in _mach_o_sections(header):
            name = ",".join(each.rstrip(b"\0").decode(errors="replace") for each in (section.segname, section.sectname))
            found = _section(data, section.offset, section.size, (section.flags & 0xFF) in ZERO_FILLED)
            sections[f"{architecture}:{name}" if parsed.fat else name].append(found)
    if not parsed.headers:
        return None
    digest.update(whole[max(header.offset + header.size for header in parsed.headers) :])
    return Code(" ".join(uuids) or None, digest.hexdigest(), sections)


def _without_identity(header: Any, whole: bytes) -> bytes:
    """Return one architecture with its UUID zeroed, and without its signature and the sizes that count that in."""
    data = bytearray(whole)
    signatures = [body for command, body, _ in header.commands if command.cmd == mach_o.LC_CODE_SIGNATURE]
    at = len(header.header.to_str())
    for command, body, _ in header.commands:
        start = at + len(command.to_str())
        at += command.cmdsize
        if command.cmd in (mach_o.LC_UUID, mach_o.LC_CODE_SIGNATURE):
            data[start:at] = bytes(at - start)
        elif signatures and getattr(body, "segname", b"").rstrip(b"\0") == LINK_EDIT:
            body.vmsize = 0
            body.filesize = 0
            data[start : start + len(body.to_str())] = body.to_str()
    for signature in signatures:
        del data[signature.dataoff : signature.dataoff + signature.datasize]
    return bytes(data)


def _mach_o_sections(header: Any) -> Iterator[Any]:
    for command, _, sections in header.commands:
        if command.cmd in (mach_o.LC_SEGMENT, mach_o.LC_SEGMENT_64):
            yield from sections


def _section(data: bytes | bytearray, start: int, size: int, is_empty: bool) -> object:
    return size if is_empty else hashlib.sha256(memoryview(data)[start : start + size]).digest()
