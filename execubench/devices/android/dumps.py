"""Folders of dumps: a text file for each command, under the names that people and probes give them."""

import re
from collections import defaultdict
from pathlib import Path

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError

DUMPS = (
    "battery",
    "capabilities",
    "cpufreq_policies",
    "cpuinfo",
    "cpus",
    "getprop",
    "meminfo",
    "npu_libs",
    "surfaceflinger_gles",
    "thermal_zones",
    "thermalservice",
    "uname",
    "vkjson",
)
FILE_NAME = re.compile(rf"({'|'.join(DUMPS)})(\.excerpt)?(?:\.txt|\.log|\.json){{0,2}}")
MAX_BYTES = 4 * MIB
MAX_DEPTH = 4
MAX_FOLDERS = 5_000


def dump_folders(root: Path) -> list[Path]:
    """Return ``root`` if it is one phone's, or else the phones' folders under it."""
    found: list[Path] = []
    level = [root]
    seen = 0
    for _ in range(MAX_DEPTH + 1):
        if (seen := seen + len(level)) > MAX_FOLDERS:
            raise ExecubenchError(f"{root} holds over {MAX_FOLDERS:,} folders. Name one that is nearer to the dumps.")
        phones = {folder for folder in level if _candidates(folder)}
        found += phones
        level = [child for folder in level if folder not in phones for child in folder.glob("[!.]*/")]
    if not found:
        raise ExecubenchError(
            f"There are no dumps in {root} or up to {MAX_DEPTH} folders below it. A phone's folder holds files such "
            "as getprop.txt, cpus.txt and meminfo.txt; `execubench devices probe` takes them."
        )
    return sorted(found)


def read_dumps(folder: Path) -> dict[str, str]:
    """Return the text of each dump that is there."""
    return {name: _read(_only_one(name, paths)) for name, paths in _candidates(folder).items()}


def _candidates(folder: Path) -> dict[str, list[Path]]:
    """Return the files that may hold each dump. A whole dump is preferred to an excerpt of it."""
    whole: dict[str, list[Path]] = defaultdict(list)
    excerpts: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if (name := FILE_NAME.fullmatch(re.sub("[- ]", "_", path.name.lower()))) and path.is_file():
            (excerpts if name[2] else whole)[name[1]].append(path)
    return {**excerpts, **whole}


def _only_one(name: str, paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise ExecubenchError(f"{paths[0]} and {paths[1].name} are both the {name} dump. Keep one.")
    return paths[0]


def _read(path: Path) -> str:
    try:
        return read_user_text(path, MAX_BYTES)
    except ExecubenchError as error:
        if not isinstance(cause := error.__cause__, UnicodeDecodeError):
            raise
        # Phones print stray bytes, in an operator's name for one. They spoil only their own line.
        return cause.object.decode(cause.encoding, errors="replace")
