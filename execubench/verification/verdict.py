"""What a verification found, and the checks that runs, comparisons and published folders share."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from execubench import __version__
from execubench.analysis.differences import differences, is_of_first_release, release_of
from execubench.errors import ExecubenchError
from execubench.report.results import pages_sha256
from execubench.schemas.job import JobRecord
from execubench.store.base import new_run_id
from execubench.store.records import read_bytes
from execubench.workloads.base import GRADING_VERSION


@dataclass
class Verification:
    problems: list[str] = field(default_factory=list)
    derived: list[str] = field(default_factory=list)
    """What was computed again, and compared whole."""
    only_hashed: list[str] = field(default_factory=list)
    """What is as it was sealed, and follows from nothing else."""
    signer: str | None = None
    """The fingerprint of the key that signed it, if that was checked."""

    def add(self, file: Path, problems: Iterable[str]) -> None:
        self.problems += [f"{file}: {problem}" for problem in problems]

    def compare(self, file: Path, derived: Any, version: str) -> None:
        """Hold a JSON file against what it should be."""
        self.add(file, differences(json.loads(read_bytes(file)), derived, version))

    def check_version(self, file: Path, version: str, grading: int, jobs: Iterable[JobRecord]) -> None:
        """Check the version that results name, since an older one is held to less."""
        if release_of(version) > release_of(__version__):
            raise ExecubenchError(f"execubench {version} made these results, and this is {__version__}. Upgrade.")
        if newer := {job.execubench for job in jobs if release_of(job.execubench) > release_of(version)}:
            self.add(file, [f"it names execubench {version}, but {max(newer)} measured some of its jobs"])
        if not is_of_first_release(version) and grading != GRADING_VERSION:
            self.add(file, [f"execubench {version} does not grade by the rules of version {grading}"])

    def check_run_id(self, file: Path, run_id: str, created: datetime) -> None:
        if run_id.partition("-")[0] != new_run_id(created).partition("-")[0]:
            self.add(file, ["its run_id is not of the time at which it was created"])

    def check_pages(
        self, folder: Path, pages: Collection[str], drawn_by: str | None, draw: Callable[[Path], object]
    ) -> None:
        """Draw pages again, if this code drew them. ``pages`` are the files there, and ``draw`` takes a folder."""
        if drawn_by != pages_sha256():
            self.only_hashed.append(f"{_listed(pages)}: another version of execubench drew them")
            return
        with TemporaryDirectory(prefix="execubench-verify-") as name:
            draw(Path(name))
            drawn = {file.relative_to(name).as_posix(): file for file in Path(name).rglob("*") if file.is_file()}
            for page in sorted({*pages, *drawn}):
                if page not in pages or page not in drawn:
                    self.add(folder / page, ["is missing" if page in drawn else "is no part of such results"])
                elif read_bytes(folder / page) != drawn[page].read_bytes():
                    self.add(folder / page, ["is not what the results give when it is drawn again"])
        self.derived.append(_listed(pages))


def _listed(pages: Collection[str]) -> str:
    return ", ".join(sorted({f"{page.partition('/')[0]}/" if "/" in page else page for page in pages}))
