"""Dataset files: pinned on the Hub, or supplied in a local folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from execubench.errors import ExecubenchError, TransientError, UnavailableError
from execubench.files import MIB, read_user_text
from execubench.hashing import sha256_file, sha256_text
from execubench.locations import packaged
from execubench.schemas.workload import DatasetIdentity

MAX_DATASET_BYTES = 256 * MIB
UNKNOWN_FILE = "a local file that is neither the pinned one nor a known copy"


class SourcePin(BaseModel):
    licence: str
    repo: str
    revision: str
    path: str
    sha256: str
    local: list[str]
    alternatives: dict[str, str] = {}

    @property
    def origins(self) -> dict[str, str]:
        return {self.sha256: f"hf://datasets/{self.repo}@{self.revision}/{self.path}", **self.alternatives}


@dataclass(frozen=True)
class Source:
    path: Path
    identity: DatasetIdentity

    def records(self, required: Sequence[str]) -> list[dict[str, Any]]:
        """The rows of a Parquet or JSON Lines file, each with the required fields."""
        numbered = _parquet_rows(self.path) if self.path.suffix.lower() == ".parquet" else _json_lines(self.path)
        for number, record in numbered:
            if lacking := [key for key in required if not isinstance(record, dict) or record.get(key) is None]:
                raise ExecubenchError(f"{self.path}:{number}: {lacking[0]!r} is missing. Is it {self.identity.name}?")
        if not numbered:
            raise ExecubenchError(f"{self.path} has no rows. Fetch the file again.")
        return [record for _, record in numbered]


@cache
def source_pins() -> dict[str, SourcePin]:
    pins = yaml.safe_load(packaged("data", "datasets.yaml").read_text(encoding="utf-8"))
    return {name: SourcePin.model_validate(pin) for name, pin in pins.items()}


def find_source(name: str, data_dir: Path | None) -> Source:
    pin = source_pins()[name]
    local = (_find_any_case(data_dir, relative) for relative in pin.local) if data_dir else ()
    path = next(filter(None, local), None) or _download(pin)
    sha256 = _identify(path, pin)
    origin = pin.origins.get(sha256, UNKNOWN_FILE)
    return Source(path, DatasetIdentity(name=name, sha256=sha256, origin=origin, licence=pin.licence))


def _download(pin: SourcePin) -> Path:
    from execubench.hub import HubFile, fetch  # Slow to import, and a job never needs it.

    try:
        return fetch(HubFile(pin.repo, pin.revision, pin.path, pin.sha256, "dataset"))
    except (UnavailableError, TransientError) as error:
        raise type(error)(f"{error} To supply it, pass --data-dir DIR with the file at DIR/{pin.local[0]}.") from None


def _find_any_case(folder: Path, relative: str) -> Path | None:
    for part in relative.split("/"):
        matches = sorted(path for path in folder.glob("*") if path.name.casefold() == part.casefold())
        if not matches:
            return None
        folder = matches[0]
    return folder


def _identify(path: Path, pin: SourcePin) -> str:
    """A text file is still the same file after an editor has changed its encoding, its line ends or its last line."""
    exact = sha256_file(path)
    if exact in pin.origins or path.suffix.lower() == ".parquet":
        return exact
    body = read_user_text(path, MAX_DATASET_BYTES).strip("\n")
    hashes = [sha256_text(body.replace("\n", end) + last) for end in ("\n", "\r\n") for last in (end, "")]
    return next((found for found in hashes if found in pin.origins), hashes[0])


def _json_lines(path: Path) -> list[tuple[int, Any]]:
    rows = []
    for number, line in enumerate(read_user_text(path, MAX_DATASET_BYTES).split("\n"), 1):
        try:
            if line.strip():
                rows.append((number, json.loads(line)))
        except (ValueError, RecursionError) as error:
            raise ExecubenchError(f"{path}:{number}: not JSON ({error}). Each line must hold one object.") from None
    return rows


def _parquet_rows(path: Path) -> list[tuple[int, Any]]:
    import pyarrow.parquet  # The harness must run without pyarrow.

    try:
        return list(enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1))
    except pyarrow.ArrowException as error:
        raise ExecubenchError(f"{path} is not a Parquet file ({error}). Fetch it again.") from error
