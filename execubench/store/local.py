"""The store as a local folder."""

import logging
import re
import secrets
from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from execubench.errors import ExecubenchError
from execubench.files import write_text
from execubench.schemas.job import JobSpec
from execubench.store.raw import RawJob
from execubench.store.seal import MANIFEST, is_sealed, seal, seal_problems
from execubench.text import slug

log = logging.getLogger(__name__)

GRID = "grid.json"
SUMMARY = "summary.json"
COMPARISON = "compare.json"
KEY_LENGTH = 12
DOCUMENT_TIMEOUT_S = 600


@dataclass(frozen=True)
class Store:
    root: Path

    @property
    def address(self) -> str:
        return str(self.root)

    def raw(self, job_id: str) -> Path:
        return self.root / "raw" / job_id

    def raw_job(self, job_id: str) -> RawJob:
        """The last one that was asked for is kept, so that the stages of a job read its files once."""
        manifest = self.raw(job_id) / MANIFEST
        return (
            _last_job(self.raw(job_id), manifest.stat().st_mtime_ns) if manifest.exists() else RawJob(self.raw(job_id))
        )

    def tables(self, job_id: str) -> Path:
        """Made from the raw folder, and so free to delete."""
        return self.root / "tables" / job_id

    def results(self, run_id: str) -> Path:
        return self.root / "results" / run_id

    def job_ids(self) -> list[str]:
        self.fetch("raw")
        return sorted(path.name for path in self.root.glob("raw/*/"))

    def complete_replicates(self, spec: JobSpec) -> list[tuple[int, str]]:
        """The replicate number and id of each job that did this work to its end and still verifies."""
        work_key = spec.work_key()
        jobs = [(folder.name, RawJob(folder).job) for folder in self.sound_folders("raw", work_key)]
        return [
            (job.spec.replicate, job.job_id)
            for name, job in jobs
            if job.state == "complete" and (job.job_id, job.spec.work_key()) == (name, work_key)
        ]

    def sound_folders(self, kind: str, key: str, besides: Container[str] = ()) -> list[Path]:
        """The sealed folders that bear this key in their name and still verify."""
        mark, found = f"-{key[:KEY_LENGTH]}-r", []
        self.fetch(kind, mark)
        for folder in filter(is_sealed, sorted(self.root.glob(f"{kind}/*{mark}*/"))):
            if folder.name in besides:
                continue
            if problems := seal_problems(folder):
                log.warning("Not using a stored job. %s", problems[0])
            else:
                found.append(folder)
        return found

    def keep(self, folder: Path) -> None:
        """Seal a folder of this store, for good."""
        seal(folder)

    def fetch(self, kind: str, containing: str = "") -> None:
        """Bring here the sealed folders of a kind that other machines have kept. A local store has them all."""

    def fetch_folder(self, folder: Path) -> None:
        if not is_sealed(folder):
            self.fetch(folder.parent.name, folder.name)

    def share(self, file: Path) -> None:
        """Make a small file of this store, such as an inventory, known to other machines."""

    def read_document(self, name: str) -> str | None:
        try:
            return (self.root / name).read_text(encoding="utf-8")
        except FileNotFoundError:
            return None

    def update_document(self, name: str, change: Callable[[str | None], str]) -> None:
        """No other process writes between the read and the write. ``change`` may be called again."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), DOCUMENT_TIMEOUT_S):
            if (text := change(before := self.read_document(name))) != before:
                write_text(path, text)

    def find_results(self, name: str) -> Path:
        """A results folder, from its path, the path of a file in it, a run id, or ``latest``."""
        self.fetch("results", "" if name == "latest" else Path(name).name)
        runs = sorted(file for each in (SUMMARY, COMPARISON) for file in self.root.glob(f"results/*/{each}"))
        latest = [runs[-1].parent] if name == "latest" and runs else []
        given = Path(name).parent if Path(name).is_file() else Path(name)
        for folder in [*latest, given, self.results(name)]:
            if any((folder / each).exists() for each in (GRID, SUMMARY, COMPARISON)):
                return folder.resolve()
        raise ExecubenchError(
            f"There are no results at {name!r}. Give a folder of {self.root / 'results'}, a run id, or `latest`."
        )


@lru_cache(maxsize=1)
def _last_job(folder: Path, _sealed_ns: int) -> RawJob:
    return RawJob(folder)


def new_job_id(spec: JobSpec) -> str:
    """The key lets the cache find a job without opening every folder; the random end keeps attempts apart."""
    names = [slug(spec.model.name), slug(spec.workloads[0].name)]
    return "-".join(
        [
            *names,
            (spec.part.of if spec.part else spec.work_key())[:KEY_LENGTH],
            f"r{spec.replicate}",
            secrets.token_hex(3),
        ]
    )


def new_run_id(created: datetime) -> str:
    return f"{re.sub(r'[-:]', '', created.isoformat(timespec='milliseconds'))[:19]}Z-{secrets.token_hex(2)}"
