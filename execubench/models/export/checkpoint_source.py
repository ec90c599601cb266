"""Where a checkpoint's files come from: a local folder or a Hub repository."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from execubench.errors import ExecubenchError
from execubench.hub.files import HubFile, fetch, list_files, parse_hf_url, resolve_revision

REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?")
SPELLINGS = "Give a checkpoint's folder, owner/repo or hf://owner/repo@revision."


@dataclass(frozen=True)
class LocalSource:
    folder: Path
    commit = None

    @property
    def id(self) -> str:
        return self.folder.name

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(path.name for path in self.folder.iterdir() if path.is_file())

    def get(self, name: str) -> Path:
        return self.folder / name


@dataclass(frozen=True)
class HubSource:
    repo: HubFile

    @property
    def id(self) -> str:
        return self.repo.repo

    @property
    def commit(self) -> str:
        return self.repo.revision

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name for name in list_files(self.repo) if "/" not in name)

    def get(self, name: str) -> Path:
        return fetch(self.repo.sibling(name))


Source = LocalSource | HubSource


def find_source(text: str) -> Source:
    """Find a checkpoint.

    A folder wins over a repository of the same name. An address with a commit costs no request.
    """
    if not text.startswith("hf://"):
        path = Path(text).expanduser()
        if text and path.is_dir():
            return LocalSource(path.resolve())
        if path.is_file():
            raise ExecubenchError(f"{text} is a file. {SPELLINGS}")
        if not REPO.fullmatch(text):
            raise ExecubenchError(f"There is no folder {text!r}. {SPELLINGS}")
    repo = parse_hf_url(f"hf://{text.removeprefix('hf://').rstrip('/')}")
    if repo.path:
        raise ExecubenchError(f"{text} names something inside a repository. {SPELLINGS}")
    return HubSource(resolve_revision(repo))
