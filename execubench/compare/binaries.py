"""Two builds' files against each other: files, folders or archives."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from execubench.compare.members import Members, members_of
from execubench.hashing import sha256_file

SAME = ("identical", "identical_except_build_id")
BUILD_ID = "NT_GNU_BUILD_ID"
HEADERS = "(headers or padding)"
Json = dict[str, Any]


def compare_binaries(a: Path, b: Path) -> Json:
    with tempfile.TemporaryDirectory(prefix="execubench-binaries-") as scratch:
        sides = [members_of(path, Path(scratch)) for path in (a, b)]
        if all(side.keys() == {""} for side in sides):
            sides = [{b.name: side[""]} for side in sides]
        else:
            sides = _without_roots(
                [{name or path.name: file for name, file in s.items()} for s, path in zip(sides, (a, b), strict=True)]
            )
        files = [_compared(name, *(side.get(name) for side in sides)) for name in sorted(sides[0] | sides[1])]
    counts = Counter(each["verdict"] for each in files)
    verdict = "changed" if counts.keys() - set(SAME) else SAME[SAME[1] in counts]
    return {"verdict": verdict, "counts": dict(counts), "files": files}


def _without_roots(sides: list[Members]) -> list[Members]:
    """Release archives often wrap everything in a folder that bears the version."""
    roots = [{name.partition("/")[0] if "/" in name else None for name in side} for side in sides]
    stripped = [{name.partition("/")[2]: file for name, file in side.items()} for side in sides]
    wrapped = all(len(each) == 1 and None not in each for each in roots) and roots[0] != roots[1]
    return stripped if wrapped and stripped[0].keys() & stripped[1].keys() else sides


def _compared(name: str, a: Path | None, b: Path | None) -> Json:
    found: Json = {"path": name, "a_sha256": a and sha256_file(a), "b_sha256": b and sha256_file(b)}
    if a is None or b is None:
        return found | {"verdict": "added" if a is None else "removed"}
    if found["a_sha256"] == found["b_sha256"]:
        return found | {"verdict": "identical"}
    x, y = _elf(a), _elf(b)
    if x is None or y is None:
        return found | {"verdict": "changed"}
    found |= {"a_build_id": x["build_id"], "b_build_id": y["build_id"]}
    if x["sha256"] == y["sha256"]:
        return found | {"verdict": "identical_except_build_id", "sha256_without_build_id": x["sha256"]}
    sections = [each for each in x["sections"] | y["sections"] if x["sections"].get(each) != y["sections"].get(each)]
    return found | {"verdict": "changed", "sections": sections or [HEADERS]}


def _elf(path: Path) -> Json | None:
    """Its hashes with the build-id set to zeros. None for a file that is no readable ELF."""
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return None
        try:
            elf = ELFFile(file)
            ids = set(_build_ids(elf))
            spans = [(s.name, s["sh_offset"], s["sh_size"], s["sh_type"] == "SHT_NOBITS") for s in elf.iter_sections()]
        except Exception:  # noqa: BLE001  The parser raises whatever it runs into.
            return None
    data, build_id = bytearray(path.read_bytes()), None
    for start, size in ids:
        build_id = data[start : start + size].hex()
        data[start : start + size] = bytes(len(build_id) // 2)
    sections: dict[str, list[object]] = {}
    for name, start, size, empty in spans:
        sections.setdefault(name, []).append(
            size if empty else hashlib.sha256(memoryview(data)[start : start + size]).digest()
        )
    return {"build_id": build_id, "sha256": hashlib.sha256(data).hexdigest(), "sections": sections}


def _build_ids(elf: Any) -> Iterator[tuple[int, int]]:
    """Where each lies. A stripped file may have only the segment, and an object file only the section."""
    for holder in (*elf.iter_segments("PT_NOTE"), *elf.iter_sections("SHT_NOTE")):
        for note in holder.iter_notes():
            if (note["n_type"], note["n_name"]) == (BUILD_ID, "GNU"):
                yield note["n_offset"] + 16, note["n_descsz"]  # After three words and the name.
