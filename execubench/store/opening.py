"""A store by its address, and the store in a folder of this machine."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from execubench.common.files import write_text
from execubench.errors import ExecubenchError
from execubench.store.base import DOCUMENT_TIMEOUT_S, Store, listed_names
from execubench.store.records import seal

# In the local copy of a store in S3: its address.
REMOTE = ".remote"
# `execubench ui` sets this to the folder in which its worker runs flows.
LASTING_FOLDER = "EXECUBENCH_UI_FOLDER"


@dataclass(frozen=True)
class LocalStore(Store):
    root: Path

    @property
    def address(self) -> str:
        return str(self.root)

    def folder(self, name: str) -> Path:
        return self.root / name

    def folders(self, kind: str, containing: str = "") -> list[Path]:
        place = self.root / kind
        names = listed_names(str(place), containing, lambda: [each.name for each in place.glob("*/")])
        return [place / name for name in names]

    def seal(self, folder: Path) -> None:
        seal(folder)

    def share(self, file: Path) -> None:
        """Do nothing: whoever shares this folder sees the file already."""

    def read_document(self, name: str) -> str | None:
        try:
            return (self.root / name).read_text(encoding="utf-8")
        except FileNotFoundError:
            return None

    def update_document(self, name: str, change: Callable[[str | None], str]) -> None:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), DOCUMENT_TIMEOUT_S):
            before = self.read_document(name)
            after = change(before)
            if after != before:
                write_text(path, after)


def open_store(address: str | Path) -> Store:
    is_url = re.match(r"\w+:/", str(address))
    if not is_url:
        _require_lasting(str(address))
    root = Path(address).expanduser().absolute()
    is_copy = not is_url and (root / REMOTE).is_file()
    if not (is_copy or is_url):
        return LocalStore(root)
    remote = (root / REMOTE).read_text() if is_copy else str(address)
    if not (found := re.fullmatch(r"(?i:s3)://([a-z0-9.-]{3,63})/*(.*?)/*", remote)):
        raise ExecubenchError("A store is a folder, or an address such as s3://bucket/prefix.")
    from execubench.store.s3 import S3Store  # boto3 is slow to import.

    return S3Store(root, found[1], found[2]) if is_copy else S3Store.opened(found[1], found[2], REMOTE)


def _require_lasting(address: str) -> None:
    """A Prefect worker runs a flow in a temporary folder, and deletes that afterwards."""
    if not address.strip():
        raise ExecubenchError(
            "The store is empty. Name a folder or an s3:// address. For `prefect deploy`, set EXECUBENCH_STORE first."
        )
    is_under_a_worker = "PREFECT__FLOW_RUN_ID" in os.environ
    is_relative = not Path(address).expanduser().is_absolute()
    if is_under_a_worker and is_relative and os.environ.get(LASTING_FOLDER) != str(Path.cwd()):
        raise ExecubenchError(
            f"The store {address!r} is relative, so the worker could delete it with its results and its ledger. "
            "Give a whole path, or an s3:// address."
        )


def store_of(results: Path) -> Store:
    return open_store(results.parents[1])
