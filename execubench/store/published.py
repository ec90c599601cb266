"""A published folder's files, against its own list of them."""

from collections.abc import Iterator
from pathlib import Path

from execubench.common.hashing import sha256_file
from execubench.schemas.manifest import Publication
from execubench.store.base import PUBLICATION
from execubench.store.records import LITTER


def signature_file(file: Path) -> Path:
    """Return where ssh-keygen puts a file's signature."""
    return file.with_name(f"{file.name}.sig")


def is_checked(path: Path) -> bool:
    """Say whether a file counts as part of a published folder. git and the Hub add some that start with a dot."""
    return not path.parts[0].startswith(".") and path.name not in LITTER


def unlisted_files(folder: Path) -> tuple[Path, Path]:
    """Return the two files that a folder's list leaves out: itself, and its signature."""
    return folder / PUBLICATION, signature_file(folder / PUBLICATION)


def file_problems(folder: Path, publication: Publication) -> Iterator[str]:
    """Check a published folder's files against its list."""
    paths = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    present = {path.as_posix() for path in filter(is_checked, paths)} - {each.name for each in unlisted_files(folder)}
    yield from (f"{folder / path}: was added" for path in sorted(present - {each.path for each in publication.files}))
    for each in publication.files:
        file = folder / each.path
        if each.path not in present or (file.stat().st_size, sha256_file(file)) != (each.bytes, each.sha256):
            yield f"{file}: is missing, or was changed after publishing"
