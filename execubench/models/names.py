"""Within one set of results, a name stands for one .pte file with one .ptd file."""

import os
from collections.abc import Iterable
from pathlib import Path

from execubench.common.privacy import without_local_names
from execubench.common.text import shared_length
from execubench.schemas.job import ModelIdentity


class ModelNames:
    def __init__(self) -> None:
        self._by_hashes: dict[tuple[str, str | None], str] = {}

    def of(self, model: ModelIdentity) -> str:
        """Return the first name that these files were seen under. Other files of that name get a hash added."""
        hashes = model.hashes
        if hashes not in self._by_hashes:
            self._by_hashes[hashes] = self._unused_name(model)
        return self._by_hashes[hashes]

    def _unused_name(self, model: ModelIdentity) -> str:
        if model.name not in self._by_hashes.values():
            return model.name
        name = f"{model.name}@{model.sha256[:8]}"
        return f"{name}+{model.data_sha256[:8]}" if model.data_sha256 else name


def is_name_of(label: str, model: ModelIdentity) -> bool:
    """Say whether a name in results is a model's own, with or without the hash that tells it from another's."""
    return _without_hash(label, model) == _without_hash(model.name, model)


def _without_hash(name: str, model: ModelIdentity) -> str:
    return name.removesuffix(f"+{(model.data_sha256 or '')[:8]}").removesuffix(f"@{model.sha256[:8]}")


def file_label(path: str, other: str | None, shown: int = 1) -> str:
    """Name a file by the last parts of its path, and by the first folder that tells it from another of that name."""
    ours = Path(path).parts[::-1]
    shared = shared_length(ours, Path(other).parts[::-1]) if other else 0
    name = "/".join(reversed(ours[:shown]))
    if not shown <= shared < len(ours):
        return name
    folder = "home" if Path(*reversed(ours[shared:])) == Path.home() else ours[shared]
    return f"{folder}/{name}" if shared == shown else f"{folder}/.../{name}"


def names_with_folders(spellings: Iterable[str]) -> dict[str, str]:
    """Name the local files that share their name with another, as in `v1/model` and `v2/model`."""
    files = {each: Path(each).expanduser().absolute() for each in spellings}
    files = {each: file for each, file in files.items() if os.path.isfile(file)}  # noqa: PTH113
    names = {}
    for spelling, file in files.items():
        if alike := [other for other in files.values() if other.name == file.name and other != file]:
            nearest = max(alike, key=lambda other: shared_length(file.parts[::-1], other.parts[::-1]))
            label = file_label(str(file), str(nearest)).removesuffix(file.suffix)
            names[spelling] = "/".join(map(without_local_names, label.split("/")))
    return names
