"""The files in a folder or an archive. They are unpacked under numbers, so a member's name is only ever text."""

import io
import lzma
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import arpy

from execubench.common.files import MIB
from execubench.errors import ExecubenchError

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
            start = source.read(len(AR_MAGIC))
        is_zip = start.startswith(b"PK") and (not name or name.lower().endswith(ZIPS))
        is_ar = start == AR_MAGIC
        is_tar = name.lower().endswith(TARS) if name else file.name.lower().endswith(TARS) or _has_tar_mark(file)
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
            while block := source.read(MIB):
                kept.write(block)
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


def _has_tar_mark(file: Path) -> bool:
    with file.open("rb") as source:
        return source.read(262)[257:] == b"ustar"
