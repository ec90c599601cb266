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
MAX_DEPTH = 4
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
        with zipfile.ZipFile(file) as archive:
            members = [each for each in archive.infolist() if not each.is_dir()]
            self._count(sum(each.file_size for each in members), len(members))
            for member in members:
                with archive.open(member) as source:
                    yield member.filename, self._kept(source, 0, 0)

    def _of_tar(self, file: Path) -> Iterator[tuple[str, Path]]:
        with tarfile.open(file) as archive:
            for member in archive:
                source = _link(member.linkname) if member.issym() else archive.extractfile(member)
                if source:
                    yield member.name.removeprefix("./"), self._kept(source, member.size)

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

    def _count(self, size: int, files: int = 1) -> None:
        self.size += size
        self.count += files
        if self.size > MAX_BYTES or self.count > MAX_FILES:
            raise ExecubenchError(f"That is over {MAX_BYTES // MIB:,} MiB or {MAX_FILES:,} files. Compare it in parts.")


def _link(target: str) -> IO[bytes]:
    return io.BytesIO(b"a link to " + os.fsencode(target))


def _has_tar_mark(file: Path) -> bool:
    with file.open("rb") as source:
        return source.read(262)[257:] == b"ustar"
