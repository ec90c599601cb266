"""The user's files in a data folder."""

from collections.abc import Collection
from pathlib import Path

ARRAYS_AND_IMAGES = (".npy", ".bmp", ".jpeg", ".jpg", ".png", ".webp")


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
