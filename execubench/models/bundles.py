"""Runs the program inside a bundled program (.bpte)."""

from pathlib import Path

from execubench.common.files import MIB, replacing
from execubench.common.hashing import sha256_file
from execubench.common.locations import cache_dir
from execubench.pte.bundle import bundled_program
from execubench.pte.source import open_file


def unbundled(path: Path) -> Path:
    """Return a copy of the .pte that a bundle holds, or else the file itself."""
    with open_file(path) as source:
        program = bundled_program(source)
        if program is None:
            return path
        copy = cache_dir("unbundled") / sha256_file(path) / f"{path.stem}.pte"
        copy.parent.mkdir(exist_ok=True)
        with replacing(copy) as draft, draft.open("wb") as file:
            for offset in range(0, program.size, MIB):
                file.write(program.read(offset, min(MIB, program.size - offset)))
    return copy
