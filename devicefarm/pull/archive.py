"""Downloads and unpacks a job's artifacts. An archive with one odd member is not trusted at all."""

import re
import shutil
import stat
import zipfile
import zlib
from pathlib import Path

from execubench.common.files import MIB
from execubench.common.transfer import TooLargeError, TransferError, download
from execubench.devicefarm.aws.uploads import PACE
from execubench.errors import EvidenceError, TransientError
from execubench.harness.remote import OURS

# Device Farm keeps no more than 1 GB.
MAX_BYTES = 1024 * MIB
MAX_MEMBERS = 20_000
MAX_DEPTH = 12
# The log folder is named by its variable, unexpanded.
INSIDE = re.compile(rf"Host_Machine_Files/(?:[^/]*/)*?{OURS}/(.+)")


def download_archive(url: str, to: Path) -> None:
    try:
        with to.open("wb") as file:
            download(url, file, MAX_BYTES, PACE)
    except TooLargeError:
        raise EvidenceError(f"The archive is over {MAX_BYTES // MIB:,} MiB, which no job writes.") from None
    except TransferError as error:  # An address that has expired gives 400 or 403, and is listed anew.
        raise TransientError(f"The download from AWS failed ({error}).") from None


def unpack(archive_file: Path, to: Path) -> None:
    """Unpack only what the harness wrote."""
    try:
        with zipfile.ZipFile(archive_file) as archive:
            members = archive.infolist()
            _require_plain(members)
            to.mkdir()
            for member in members:
                if not member.is_dir() and (inside := INSIDE.fullmatch(member.filename)):
                    (target := to / inside[1]).parent.mkdir(parents=True, exist_ok=True)
                    # zipfile gives no more than the size that a member states, and checks its CRC.
                    with archive.open(member) as source, target.open("xb") as kept:
                        shutil.copyfileobj(source, kept)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        raise TransientError("The archive is cut short or damaged.") from None
    except (FileExistsError, NotADirectoryError, RuntimeError):  # The last is for encryption or unknown compression.
        raise EvidenceError("The archive has members that clash, or that can't be read.") from None


def _require_plain(members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_BYTES:
        raise EvidenceError(
            f"The archive has over {MAX_MEMBERS:,} members or {MAX_BYTES // MIB:,} MiB, which no job writes."
        )
    for member in members:
        parts = member.orig_filename.removesuffix("/").split("/")
        odd_name = len(parts) > MAX_DEPTH or any(part in ("", ".", "..") or len(part) > 240 for part in parts)
        odd_kind = stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR)
        if odd_name or odd_kind or re.search(r"[\\\x00-\x1f]|^\w:", member.orig_filename):
            raise EvidenceError(f"The archive's member {member.orig_filename[:100]!r} is no plain file in its folder.")
