"""A manifest lists every file of a folder with its size and hash. A folder that has one never changes."""

from pathlib import Path

from execubench.common.hashing import sha256_file
from execubench.errors import EvidenceError
from execubench.schemas.manifest import Manifest, ManifestEntry
from execubench.store.records import read_record, write_record

MANIFEST = "manifest.json"
# File managers drop these into any folder that is looked at.
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def is_sealed(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def is_copy(folder: Path) -> bool:
    """Say whether a folder was sealed under another name."""
    try:
        return read_record(folder / MANIFEST, Manifest).id != folder.name
    except EvidenceError:
        return False


def seal(folder: Path) -> None:
    if not is_sealed(folder):
        files = [_entry(folder, name) for name in file_names_in(folder)]
        write_record(folder / MANIFEST, Manifest(id=folder.name, files=files))


def seal_problems(folder: Path) -> list[str]:
    """List every way in which a folder differs from its manifest."""
    if not is_sealed(folder):
        state = (
            "it was never sealed, so the job may be running or was killed" if folder.is_dir() else "so is its folder"
        )
        return [f"{folder / MANIFEST}: is missing; {state}"]
    try:
        manifest = read_record(folder / MANIFEST, Manifest)
    except EvidenceError as error:
        return [str(error)]
    listed = {entry.path: entry for entry in manifest.files}
    present = set(file_names_in(folder))
    return [
        *(f"{folder / name}: is missing" for name in sorted(listed.keys() - present)),
        *(f"{folder / name}: was added after sealing" for name in sorted(present - listed.keys())),
        *(
            f"{folder / name}: was changed after sealing (its size or sha256 differs from the manifest's)"
            for name in sorted(present & listed.keys())
            if _entry(folder, name) != listed[name]
        ),
    ]


def file_names_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in LITTER)
    return sorted({path.relative_to(folder).as_posix() for path in files} - {MANIFEST})


def _entry(folder: Path, name: str) -> ManifestEntry:
    return ManifestEntry(path=name, bytes=(folder / name).stat().st_size, sha256=sha256_file(folder / name))
