"""Two builds' files against each other: files, folders or archives."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from execubench.binaries.formats import read_code
from execubench.binaries.members import Members, members_of
from execubench.common.hashing import sha256_file

SAME = ("identical", "identical_except_build_id")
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
    totals = _sizes(*(sum(each[key] or 0 for each in files) for key in ("a_bytes", "b_bytes")))
    return {"verdict": verdict, "counts": dict(counts), **totals, "files": files}


def _without_roots(sides: list[Members]) -> list[Members]:
    """Drop a folder that holds all of a side.

    Release archives often wrap everything in a folder that bears the version.
    """
    roots = [{name.partition("/")[0] if "/" in name else None for name in side} for side in sides]
    stripped = [{name.partition("/")[2]: file for name, file in side.items()} for side in sides]
    wrapped = all(len(each) == 1 and None not in each for each in roots) and roots[0] != roots[1]
    return stripped if wrapped and stripped[0].keys() & stripped[1].keys() else sides


def _compared(name: str, a: Path | None, b: Path | None) -> Json:
    sizes = [file.stat().st_size if file else None for file in (a, b)]
    found: Json = {"path": name, "a_sha256": a and sha256_file(a), "b_sha256": b and sha256_file(b), **_sizes(*sizes)}
    if a is None or b is None:
        return found | {"verdict": "added" if a is None else "removed"}
    if found["a_sha256"] == found["b_sha256"]:
        return found | {"verdict": "identical"}
    x = read_code(a)
    y = read_code(b)
    if x is None or y is None:
        return found | {"verdict": "changed"}
    found |= {"a_build_id": x.build_id, "b_build_id": y.build_id}
    if x.sha256 == y.sha256:
        return found | {"verdict": "identical_except_build_id", "sha256_without_build_id": x.sha256}
    sections = [each for each in x.sections | y.sections if x.sections.get(each) != y.sections.get(each)]
    return found | {"verdict": "changed", "sections": sections or [HEADERS]}


def _sizes(a: int | None, b: int | None) -> Json:
    return {"a_bytes": a, "b_bytes": b, "change_bytes": (b or 0) - (a or 0)}
