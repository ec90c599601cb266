"""NLTK's English sentence model, which is part of the IFEval grader: only the pinned bytes will do."""

import hashlib
import io
import logging
import os
import zipfile
from pathlib import Path

from pydantic import BaseModel

from execubench.common.files import MIB, read_user_text, write_text
from execubench.common.hashing import sha256_file, sha256_text
from execubench.common.locations import cache_dir
from execubench.common.transfer import Pace, TransferError, UnreachableError, download
from execubench.errors import TransientError, UnavailableError
from execubench.workloads.sources import find_any_case, read_pins

log = logging.getLogger(__name__)

MIRROR_VARIABLE = "EXECUBENCH_PUNKT_URL"
ENGLISH = "tokenizers/punkt_tab/english"
LOCAL_FOLDER = f"punkt_tab/{ENGLISH}"
LOCAL_ARCHIVE = "punkt_tab.zip"
MAX_ARCHIVE_BYTES = 16 * MIB
MAX_FILE_BYTES = MIB
PACE = Pace(silence_s=20, slowest_bytes_per_s=25_000)
HOW_TO_SUPPLY = (
    f"To supply it, pass --data-dir DIR with NLTK's archive at DIR/{LOCAL_ARCHIVE}, "
    f"or its four English files in DIR/{LOCAL_FOLDER}."
)


class PunktPin(BaseModel):
    urls: list[str]
    sha256: str
    files: dict[str, str]


def punkt_pin() -> PunktPin:
    return PunktPin.model_validate(read_pins()["punkt"])


def ensure_punkt(data_dir: Path | None) -> Path:
    """Return a folder for NLTK_DATA. It is always in the cache, so that a run can be regraded without ``data_dir``."""
    pin = punkt_pin()
    root = cache_dir("datasets", f"punkt-{pin.sha256[:12]}")
    folder = root / ENGLISH
    if all((folder / name).is_file() and sha256_file(folder / name) == sha256 for name, sha256 in pin.files.items()):
        return root
    texts = _obtain(pin, data_dir)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        write_text(folder / name, text)
    return root


def _obtain(pin: PunktPin, data_dir: Path | None) -> dict[str, str]:
    if data_dir and (folder := find_any_case(data_dir, LOCAL_FOLDER)):
        return {name: _local_text(folder, name, sha256) for name, sha256 in pin.files.items()}
    if data_dir and (archive := find_any_case(data_dir, LOCAL_ARCHIVE)):
        with archive.open("rb") as file:
            return _unpack(file.read(MAX_ARCHIVE_BYTES), pin, str(archive))
    log.info("Fetching NLTK's sentence model (once)")
    *earlier, last = [mirror] if (mirror := os.environ.get(MIRROR_VARIABLE)) else pin.urls
    for url in earlier:
        try:
            return _unpack(_download(url), pin, "The download")
        except (UnavailableError, TransientError) as error:
            log.debug("Trying the next address: %s", error)
    return _unpack(_download(last), pin, "The download")


def _local_text(folder: Path, name: str, sha256: str) -> str:
    path = find_any_case(folder, name)
    # NLTK's files lack their last line end, which an editor may add.
    if path and sha256_text(text := read_user_text(path, MAX_FILE_BYTES).strip("\n")) == sha256:
        return text
    raise UnavailableError(f"{folder / name} is missing, or is not NLTK's pinned file. {HOW_TO_SUPPLY}")


def _unpack(archive: bytes, pin: PunktPin, called: str) -> dict[str, str]:
    """Unpack the sentence model. Nothing is read from an archive before its hash is known to be the pinned one."""
    if hashlib.sha256(archive).hexdigest() != pin.sha256:
        raise UnavailableError(f"{called} is not NLTK's sentence model with sha256 {pin.sha256}. {HOW_TO_SUPPLY}")
    with zipfile.ZipFile(io.BytesIO(archive)) as packed:
        return {name: packed.read(f"punkt_tab/english/{name}").decode() for name in pin.files}


def _download(url: str) -> bytes:
    received = io.BytesIO()
    try:
        download(url, received, MAX_ARCHIVE_BYTES, PACE)
    except TransferError as error:
        # A machine with no network stays without one, and can be given the file.
        kind = TransientError if error.transient and not isinstance(error, UnreachableError) else UnavailableError
        raise kind(f"Grading needs NLTK's sentence model, which can't be fetched ({error}). {HOW_TO_SUPPLY}") from None
    return received.getvalue()
