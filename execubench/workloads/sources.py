"""Datasets and NLTK's sentence model: pinned and fetched, or supplied in a local folder."""

import hashlib
import io
import logging
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from execubench.common.files import MIB, read_user_text, write_text
from execubench.common.hashing import sha256_file, sha256_text
from execubench.common.locations import cache_dir, packaged
from execubench.common.transfer import Pace, TransferError, UnreachableError, download
from execubench.errors import ExecubenchError, TransientError, UnavailableError
from execubench.options import Option
from execubench.schemas.workload import DatasetIdentity
from execubench.workloads.rowfiles import Numbered, csv_table, json_rows

log = logging.getLogger(__name__)

MAX_DATASET_BYTES = 256 * MIB
UNKNOWN_FILE = "a local file that is neither the pinned one nor a known copy"
# What file managers, archivers and git put into a folder. Names that start with "._" are macOS's too.
SYSTEM_FILES = (".ds_store", "__macosx", "thumbs.db", "desktop.ini", ".git", ".gitattributes", ".gitignore", ".cache")
MAX_NAMED = 3

# NLTK's English sentence model is part of the IFEval grader: only the pinned bytes will do.
MIRROR_VARIABLE = "EXECUBENCH_PUNKT_URL"
ENGLISH = "tokenizers/punkt_tab/english"
LOCAL_FOLDER = f"punkt_tab/{ENGLISH}"
LOCAL_ARCHIVE = "punkt_tab.zip"
MAX_ARCHIVE_BYTES = 16 * MIB
MAX_FILE_BYTES = MIB
PACE = Pace(silence_s=20, slowest_bytes_per_s=25_000)


class SourcePin(BaseModel):
    licence: str
    repo: str
    revision: str
    path: str
    sha256: str
    text_sha256: str | None = None
    """Of its text with LF after every line, where the pinned file is not written so."""
    local: list[str]
    alternatives: dict[str, str] = {}

    @property
    def origins(self) -> dict[str, str]:
        return {self.sha256: f"hf://datasets/{self.repo}@{self.revision}/{self.path}", **self.alternatives}


@dataclass(frozen=True)
class DatasetFile:
    path: Path
    identity: DatasetIdentity

    def records(self, required: Sequence[str]) -> list[dict[str, Any]]:
        """Return the rows of a Parquet, CSV or JSON Lines file, each with the required fields."""
        return [record for _, record in self.numbered(required)]

    def numbered(self, required: Sequence[str]) -> Numbered:
        """Return the rows as ``records`` does, each with its line."""
        numbered = self._read(required)
        for number, record in numbered:
            if lacking := [key for key in required if record.get(key) is None]:
                raise ExecubenchError(f"{self.path}:{number}: {lacking[0]!r} is missing. Is it {self.identity.name}?")
        if not numbered:
            raise ExecubenchError(f"{self.path} has no rows. Fetch the file again.")
        return numbered

    def described(self) -> dict[str, str]:
        """Say which file a dataset's figures were counted in."""
        return self.identity.model_dump(exclude={"name"})

    def _read(self, required: Sequence[str]) -> Numbered:
        if self.path.suffix.lower() == ".parquet":
            return _parquet_rows(self.path)
        text = read_user_text(self.path, MAX_DATASET_BYTES)
        if self.path.suffix.lower() == ".csv":
            return csv_table(text, self.path, set(required).issubset, f"the columns {', '.join(required)}").rows
        return json_rows(text, self.path)


def read_pins() -> dict[str, Any]:
    return dict(yaml.safe_load(packaged("data", "datasets.yaml").read_text(encoding="utf-8")))


@cache
def source_pins() -> dict[str, SourcePin]:
    """Return the sources that are on the Hub."""
    return {name: SourcePin.model_validate(pin) for name, pin in read_pins().items() if name != "punkt"}


def find_source(name: str, data_dir: Path | None) -> DatasetFile:
    pin = source_pins()[name]
    local = (find_any_case(data_dir, relative) for relative in pin.local) if data_dir else ()
    path = next(filter(None, local), None) or _download(pin)
    sha256 = _identify(path, pin)
    origin = pin.origins.get(sha256, UNKNOWN_FILE)
    if origin == UNKNOWN_FILE:
        log.warning("%s is not the pinned %s file or a known copy, so its results stand apart", path, name)
    licence = "unknown" if origin == UNKNOWN_FILE else pin.licence
    return DatasetFile(path, DatasetIdentity(name=name, sha256=sha256, origin=origin, licence=licence))


def _download(pin: SourcePin) -> Path:
    from execubench.hub.files import HubFile, fetch  # Slow to import, and a job never needs it.

    try:
        return fetch(HubFile(pin.repo, pin.revision, pin.path, pin.sha256, "dataset"))
    except (UnavailableError, TransientError) as error:
        raise type(error)(
            f"{error} To supply it, pass {Option.DATA_DIR.set_to('DIR')} with the file at DIR/{pin.local[0]}."
        ) from None


def find_any_case(folder: Path, relative: str) -> Path | None:
    for part in relative.split("/"):
        matches = sorted(path for path in folder.glob("*") if path.name.casefold() == part.casefold())
        if not matches:
            return None
        folder = matches[0]
    return folder


def _identify(path: Path, pin: SourcePin) -> str:
    """Hash a dataset's file.

    A text file is still the same file after an editor has changed its byte-order mark, its line ends or its last line.
    """
    exact = sha256_file(path)
    if exact in pin.origins or path.suffix.lower() == ".parquet":
        return exact
    tidy = sha256_text(read_user_text(path, MAX_DATASET_BYTES).strip("\n") + "\n")
    return pin.sha256 if tidy == pin.text_sha256 else tidy


def _parquet_rows(path: Path) -> Numbered:
    import pyarrow.parquet  # The harness must run without pyarrow.

    try:
        return list(enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1))
    except pyarrow.ArrowException as error:
        raise ExecubenchError(f"{path} is not a Parquet file ({error}). Fetch it again.") from error


def data_files(folder: Path) -> dict[str, Path]:
    """Return every file below a folder, by its path from there. A link that leads nowhere counts as a file.

    Whoever calls this uses each one, or gives it to ``warn_left_out``.
    """
    files = _files_below(folder, ()) if folder.is_dir() else ()
    return {file.relative_to(folder).as_posix(): file for file in files}


def _files_below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Follow links, but not back to a folder that is being listed."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise ExecubenchError(f"Can't list {folder}: {error.strerror}. Check its permissions.") from None
    for entry in entries:
        if not (entry.name.lower() in SYSTEM_FILES or entry.name.startswith("._")):
            yield from _files_below(entry, (*above, real)) if entry.is_dir() else [entry]


def warn_left_out(folder: Path, reasons: Mapping[str, str]) -> None:
    """Warn once for each reason. ``reasons`` has, by a file's name, a clause such as "there is no transcript"."""
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        count = "1 file" if len(names) == 1 else f"{len(names):,} files"
        log.warning("Leaving out %s of %s (%s): %s.", count, folder.name or folder, first_few(names), reason)


def first_few(names: Sequence[str]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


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
    texts = _obtain_punkt(pin, data_dir)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        write_text(folder / name, text)
    return root


def _obtain_punkt(pin: PunktPin, data_dir: Path | None) -> dict[str, str]:
    if data_dir and (folder := find_any_case(data_dir, LOCAL_FOLDER)):
        return {name: _local_text(folder, name, sha256) for name, sha256 in pin.files.items()}
    if data_dir and (archive := find_any_case(data_dir, LOCAL_ARCHIVE)):
        with archive.open("rb") as file:
            return _unpack(file.read(MAX_ARCHIVE_BYTES), pin, str(archive))
    log.info("Fetching NLTK's sentence model (once)")
    *earlier, last = [mirror] if (mirror := os.environ.get(MIRROR_VARIABLE)) else pin.urls
    for url in earlier:
        try:
            return _unpack(_download_archive(url), pin, "The download")
        except (UnavailableError, TransientError) as error:
            log.debug("Trying the next address: %s", error)
    return _unpack(_download_archive(last), pin, "The download")


def _local_text(folder: Path, name: str, sha256: str) -> str:
    path = find_any_case(folder, name)
    # NLTK's files lack their last line end, which an editor may add.
    if path and sha256_text(text := read_user_text(path, MAX_FILE_BYTES).strip("\n")) == sha256:
        return text
    raise UnavailableError(f"{folder / name} is missing, or is not NLTK's pinned file. {_how_to_supply()}")


def _unpack(archive: bytes, pin: PunktPin, called: str) -> dict[str, str]:
    """Unpack the sentence model. Nothing is read from an archive before its hash is known to be the pinned one."""
    if hashlib.sha256(archive).hexdigest() != pin.sha256:
        raise UnavailableError(f"{called} is not NLTK's sentence model with sha256 {pin.sha256}. {_how_to_supply()}")
    with zipfile.ZipFile(io.BytesIO(archive)) as packed:
        return {name: packed.read(f"punkt_tab/english/{name}").decode() for name in pin.files}


def _download_archive(url: str) -> bytes:
    received = io.BytesIO()
    try:
        download(url, received, MAX_ARCHIVE_BYTES, PACE)
    except TransferError as error:
        # A machine with no network stays without one, and can be given the file.
        kind = TransientError if error.transient and not isinstance(error, UnreachableError) else UnavailableError
        raise kind(
            f"Grading needs NLTK's sentence model, which can't be fetched ({error}). {_how_to_supply()}"
        ) from None
    return received.getvalue()


def _how_to_supply() -> str:
    return (
        f"To supply it, pass {Option.DATA_DIR.set_to('DIR')} with NLTK's archive at DIR/{LOCAL_ARCHIVE}, "
        f"or its four English files in DIR/{LOCAL_FOLDER}."
    )
