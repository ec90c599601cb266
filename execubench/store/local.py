"""A store in a folder of this machine."""

from collections.abc import Callable
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from filelock import FileLock

from execubench.common.files import write_text
from execubench.store.base import DOCUMENT_TIMEOUT_S, Store
from execubench.store.seal import seal


@dataclass(frozen=True)
class LocalStore(Store):
    root: Path

    @property
    def address(self) -> str:
        return str(self.root)

    def folder(self, name: str) -> Path:
        return self.root / name

    def folders(self, kind: str, containing: str = "") -> list[Path]:
        return sorted(self.root.glob(f"{kind}/*{escape(containing)}*/" if containing else f"{kind}/*/"))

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
