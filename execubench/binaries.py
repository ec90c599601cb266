"""Compares two builds: files, folders or archives.

An ELF or Mach-O file is also hashed without the parts that differ between two builds of the same code. An archive's
files are unpacked under numbers, so a member's name is only ever text.
"""

import hashlib
import io
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

import arpy
from elftools.elf.elffile import ELFFile
from macholib import mach_o
from macholib.MachO import MachO

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError

SAME = ("identical", "identical_except_build_id")
HEADERS = "(headers or padding)"
Json = dict[str, Any]

BUILD_ID = "NT_GNU_BUILD_ID"
MACH_O_MAGICS = {
    bytes.fromhex(each) for each in ("cffaedfe", "cefaedfe", "feedfacf", "feedface", "cafebabe", "cafebabf")
}
ZERO_FILLED = (mach_o.S_ZEROFILL, mach_o.S_GB_ZEROFILL, 0x12)
SEGMENT_COMMANDS = (mach_o.LC_SEGMENT, mach_o.LC_SEGMENT_64)
LINK_EDIT = b"__LINKEDIT"

Members = dict[str, Path]

MAX_BYTES = 8192 * MIB
MAX_FILES = 200_000
MAX_FOLDERS = 50_000
"""Devices and pipes count among them."""
MAX_DEPTH = 4
MAX_ZIP_LIST_BYTES = 24 * MIB
MAX_TAR_NAMES_BYTES = 128 * MIB
# GNU's long name and long link, and pax's and Solaris's headers.
EXTENDED_HEADERS = (b"L", b"K", b"x", b"g", b"X")
ZIPS = (".zip", ".aar", ".apk", ".aab", ".jar", ".whl")
TARS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2")
TAR_MARK = slice(257, 262)
AR_MAGIC = b"!<arch>\n"
AR_INDEXES = ("__.SYMDEF", "/SYM64")
# zipfile raises a RuntimeError for encryption or an unknown compression.
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    arpy.ArchiveFormatError,
    arpy.ArchiveAccessError,
    ValueError,
    KeyError,  # A hard link to nothing.
)


def compare_binaries(a: Path, b: Path) -> Json:
    with tempfile.TemporaryDirectory(prefix="execubench-binaries-") as scratch:
        sides = [members_of(path, Path(scratch)) for path in (a, b)]
        if all(side.keys() == {""} for side in sides):
            sides = [{b.name: side[""]} for side in sides]
        else:
            sides = _without_roots(
                [{name or path.name: file for name, file in s.items()} for s, path in zip(sides, (a, b), strict=True)]
            )
        files = [_compared(name, *(side.get(name) for side in sides)) for name in sorted(sides[0] | sides[1])]
    counts = Counter(each["verdict"] for each in files)
    verdict = "changed" if counts.keys() - set(SAME) else SAME[SAME[1] in counts]
    totals = _sizes(*(sum(each[key] or 0 for each in files) for key in ("a_bytes", "b_bytes")))
    return {"verdict": verdict, "counts": dict(counts), **totals, "files": files}


def _without_roots(sides: list[Members]) -> list[Members]:
    """Drop a folder that holds all of a side.

    Release archives often wrap everything in a folder that bears the version.
    """
    roots = [{name.partition("/")[0] if "/" in name else None for name in side} for side in sides]
    stripped = [{name.partition("/")[2]: file for name, file in side.items()} for side in sides]
    wrapped = all(len(each) == 1 and None not in each for each in roots) and roots[0] != roots[1]
    return stripped if wrapped and stripped[0].keys() & stripped[1].keys() else sides


def _compared(name: str, a: Path | None, b: Path | None) -> Json:
    sizes = [file.stat().st_size if file else None for file in (a, b)]
    found: Json = {"path": name, "a_sha256": a and sha256_file(a), "b_sha256": b and sha256_file(b), **_sizes(*sizes)}
    if a is None or b is None:
        return found | {"verdict": "added" if a is None else "removed"}
    if found["a_sha256"] == found["b_sha256"]:
        return found | {"verdict": "identical"}
    x = read_code(a)
    y = read_code(b)
    if x is None or y is None:
        return found | {"verdict": "changed"}
    found |= {"a_build_id": x.build_id, "b_build_id": y.build_id}
    if x.sha256 == y.sha256:
        return found | {"verdict": "identical_except_build_id", "sha256_without_build_id": x.sha256}
    sections = [each for each in x.sections | y.sections if x.sections.get(each) != y.sections.get(each)]
    return found | {"verdict": "changed", "sections": sections or [HEADERS]}


def _sizes(a: int | None, b: int | None) -> Json:
    return {"a_bytes": a, "b_bytes": b, "change_bytes": (b or 0) - (a or 0)}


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
        segments = (listed for command, _, listed in header.commands if command.cmd in SEGMENT_COMMANDS)
        for section in chain.from_iterable(segments):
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


def _section(data: bytes | bytearray, start: int, size: int, is_empty: bool) -> object:
    return size if is_empty else hashlib.sha256(memoryview(data)[start : start + size]).digest()


def members_of(path: Path, scratch: Path) -> Members:
    """Return an archive's files by name.

    An archive within is opened too, as `outer.jar!/inner`. A plain file has the empty name.
    """
    unpacker = _Unpacker(scratch)
    found = Members()
    seen = Counter[str]()
    for name, file in unpacker.of_folder(path) if path.is_dir() else unpacker.opened("", path, 0):
        # An archive can list a name twice, and a static library often does.
        seen[name] += 1
        found[name if seen[name] == 1 else f"{name} (again, {seen[name]})"] = file
    return found


@dataclass
class _Unpacker:
    scratch: Path
    size: int = 0
    count: int = 0
    others: int = 0

    def of_folder(self, folder: Path) -> Iterator[tuple[str, Path]]:
        for parent, folders, files in os.walk(folder):
            for path in (Path(parent, name) for name in sorted(folders + files)):
                name = path.relative_to(folder).as_posix()
                if path.is_symlink():
                    yield name, self._kept(_link(str(path.readlink())), 0)
                elif path.is_file():
                    self._count(0)
                    yield from self.opened(name, path, 0)

    def opened(self, name: str, file: Path, depth: int) -> Iterator[tuple[str, Path]]:
        """Yield the files in a file. Within, a zip or tar file is opened only if it is named like one."""
        with file.open("rb") as source:
            start = source.read(TAR_MARK.stop)
        is_zip = start.startswith(b"PK") and (not name or name.lower().endswith(ZIPS))
        is_ar = start.startswith(AR_MAGIC)
        is_tar = (name or file.name).lower().endswith(TARS) or (not name and start[TAR_MARK] == b"ustar")
        if not (is_zip or is_tar or is_ar):
            yield name, file
            return
        if depth >= MAX_DEPTH:
            raise ExecubenchError(f"{name} nests archives over {MAX_DEPTH} deep. Unpack it first.")
        try:
            inner = list(self._of_ar(file) if is_ar else self._of_zip(file) if is_zip else self._of_tar(file))
        except DAMAGE:
            raise ExecubenchError(f"{name or file.name} is a damaged or encrypted archive. Fetch it again.") from None
        for member, kept in inner:
            yield from self.opened(f"{name}!/{member}" if name else member, kept, depth + 1)

    def _of_zip(self, file: Path) -> Iterator[tuple[str, Path]]:
        with _ShortReads(file) as listed, zipfile.ZipFile(listed) as archive:
            members = [each for each in archive.infolist() if not each.is_dir()]
            self._count(sum(each.file_size for each in members), len(members), len(archive.infolist()) - len(members))
            for member in members:
                with archive.open(member) as source:
                    yield member.filename, self._kept(source, 0, 0)

    def _of_tar(self, file: Path) -> Iterator[tuple[str, Path]]:
        with tarfile.open(file, tarinfo=_ShortHeader) as archive:
            names_bytes = 0
            for member in archive:  # All are counted before any is unpacked.
                is_file = member.isfile() or member.issym() or member.islnk()
                self._count(member.size, int(is_file), int(not is_file))
                names_bytes += member.offset_data - member.offset - tarfile.BLOCKSIZE
                _require_short(names_bytes, MAX_TAR_NAMES_BYTES)
            kept: dict[str, Path] = {}
            for member in archive:
                if member.islnk():
                    kept[member.name] = kept[member.linkname]
                elif source := _link(member.linkname) if member.issym() else archive.extractfile(member):
                    kept[member.name] = self._kept(source, 0, 0)
                else:
                    continue
                yield member.name.removeprefix("./"), kept[member.name]

    def _of_ar(self, file: Path) -> Iterator[tuple[str, Path]]:
        """Yield a static library's objects. Its index follows from them, and holds a date."""
        with file.open("rb") as source:
            for member in arpy.Archive(fileobj=source):
                kept = self._kept(member, member.header.size)
                if kept.stat().st_size != member.header.size:
                    raise EOFError
                name = member.header.name.decode(errors="replace").rstrip("\0")
                if not name.startswith(AR_INDEXES):
                    yield name, kept

    def _kept(self, source: IO[bytes], size: int, files: int = 1) -> Path:
        self._count(size, files)
        with tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as kept:
            shutil.copyfileobj(source, kept, MIB)
        return Path(kept.name)

    def _count(self, size: int, files: int = 1, others: int = 0) -> None:
        self.size += size
        self.count += files
        self.others += others
        if self.size > MAX_BYTES or self.count > MAX_FILES or self.others > MAX_FOLDERS:
            raise ExecubenchError(
                f"That is over {MAX_BYTES // MIB:,} MiB, {MAX_FILES:,} files or {MAX_FOLDERS:,} folders. "
                "Compare it in parts."
            )


class _ShortHeader(tarfile.TarInfo):
    """tarfile reads a long name, or any other extended header, into memory whole."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in EXTENDED_HEADERS:
            _require_short(self.size, MIB)
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


class _ShortReads(io.FileIO):
    """zipfile reads the list of members whole, in one call."""

    def read(self, size: int | None = -1) -> bytes:
        _require_short(size or 0, MAX_ZIP_LIST_BYTES)
        return super().read(size)


def _require_short(size: int, limit: int) -> None:
    if size > limit:
        raise ExecubenchError(f"An archive's names take over {limit // MIB} MiB. Unpack it, and compare it in parts.")


def _link(target: str) -> IO[bytes]:
    return io.BytesIO(b"a link to " + os.fsencode(target))
