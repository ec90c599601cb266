"""Dataset files: pinned on the Hub, or supplied in a local folder."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from execubench.common.files import MIB, read_user_text
from execubench.common.hashing import sha256_file, sha256_text
from execubench.common.locations import packaged
from execubench.errors import ExecubenchError, TransientError, UnavailableError
from execubench.schemas.workload import DatasetIdentity
from execubench.workloads.rowfiles import Numbered, csv_table, json_rows

log = logging.getLogger(__name__)

MAX_DATASET_BYTES = 256 * MIB
UNKNOWN_FILE = "a local file that is neither the pinned one nor a known copy"
ARRAYS_AND_IMAGES = (".npy", ".bmp", ".jpeg", ".jpg", ".png", ".webp")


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
        raise type(error)(f"{error} To supply it, pass --data-dir DIR with the file at DIR/{pin.local[0]}.") from None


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


def input_files(folder: Path, suffixes: Collection[str] = ARRAYS_AND_IMAGES) -> dict[str, Path]:
    """Return the files below a folder, by their path from it.

    Hidden ones are left out, such as those that macOS puts beside others.
    """
    found = {}
    # The first level may be links, which rglob does not follow.
    for file in sorted(each for top in folder.glob("*") for each in (top, *top.rglob("*"))):
        name = file.relative_to(folder)
        is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.parts)
        if file.suffix.lower() in suffixes and file.is_file() and not is_hidden:
            found[name.as_posix()] = file
    return found
