"""The store seam. Whatever a store hands out is on this machine: it fetches for its callers."""

import json
import logging
import re
import secrets
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from execubench.common.files import write_text
from execubench.common.text import printable, slug
from execubench.errors import EvidenceError, ExecubenchError
from execubench.schemas.grid import Grid
from execubench.schemas.job import JobSpec
from execubench.schemas.protocol import Thresholds
from execubench.store.raw import RawJob
from execubench.store.records import MANIFEST, is_copy, is_sealed, read_record, seal_problems

log = logging.getLogger(__name__)

GRID = "grid.json"
SUMMARY = "summary.json"
COMPARISON = "compare.json"
PUBLICATION = "publication.json"
FILE_NAMES = "file-names"
KEY_LENGTH = 12
DOCUMENT_TIMEOUT_S = 600
# Between the machines that share a store.
CLOCK_TOLERANCE = timedelta(minutes=5)


_listings = ContextVar[dict[str, list[str]] | None]("listings", default=None)


@contextmanager
def one_listing() -> Iterator[None]:
    """List each kind of folder once for the block, however many look-ups it makes. It sees no folder made since."""
    token = _listings.set({})
    try:
        yield
    finally:
        _listings.reset(token)


def listed_names(place: str, containing: str, list_all: Callable[[], list[str]]) -> list[str]:
    """Return the names in a folder, or under a prefix of S3, that contain some text."""
    listings = _listings.get()
    if listings is None:
        listings = {}
    if place not in listings:
        listings[place] = sorted(list_all())
    return [name for name in listings[place] if containing in name]


class Store(Protocol):
    """Folders that are sealed once, small shared files, and documents that change."""

    root: Path
    """The store's folder on this machine."""

    @property
    def address(self) -> str:
        """What ``open_store`` takes, on any machine."""

    def folder(self, name: str) -> Path:
        """Return the folder named `KIND/ID`. If no machine has made it, there is nothing at the path."""

    def folders(self, kind: str, containing: str = "") -> list[Path]:
        """List the folders of a kind whose names contain some text. Those of this machine need not be sealed."""

    def seal(self, folder: Path) -> None:
        """Seal a folder of this store for good, and make it known to other machines."""

    def share(self, file: Path) -> None:
        """Make a small file of this store, such as an inventory, known to other machines."""

    def read_document(self, name: str) -> str | None:
        """Return a document's text, or None if there is no such document."""

    def update_document(self, name: str, change: Callable[[str | None], str]) -> None:
        """Change a document, with no other write between the read and the write. ``change`` may be called again."""

    def raw(self, job_id: str) -> Path:
        return self.folder(f"raw/{job_id}")

    def raw_job(self, job_id: str, thresholds: Thresholds | None = None) -> RawJob:
        """Return a job. The last one that was asked for is kept, so that the stages of a job read its files once."""
        folder = self.raw(job_id)
        if not is_sealed(folder):
            return RawJob(folder, thresholds)
        return _last_job(folder, thresholds, (folder / MANIFEST).stat().st_mtime_ns)

    def tables(self, job_id: str) -> Path:
        """Return the folder of a job's tables. They are made from its raw folder, and each machine has its own."""
        return self.root / "tables" / job_id

    def results(self, run_id: str) -> Path:
        return self.folder(f"results/{run_id}")

    def seal_results(self, folder: Path) -> None:
        """Seal a run's or a comparison's results. If that fails, as on a full disk, they count as never finished."""
        try:
            self.seal(folder)
        finally:
            for name in () if is_sealed(folder) else (SUMMARY, COMPARISON):
                (folder / name).unlink(missing_ok=True)

    def keep_file_name(self, bucket: str, name: str) -> None:
        """Note the name of a user's file of questions. No record holds it, so that it is never published."""
        (self.root / FILE_NAMES).mkdir(parents=True, exist_ok=True)
        write_text(self.root / FILE_NAMES / bucket, printable(name))

    def file_names(self) -> dict[str, str]:
        """Return the names of users' files of questions, by their bucket."""
        return {file.name: file.read_text("utf-8", "replace") for file in (self.root / FILE_NAMES).glob("[!.]*")}

    def job_ids(self) -> list[str]:
        return [folder.name for folder in self.folders("raw")]

    def complete_jobs(self, spec: JobSpec) -> Iterator[RawJob]:
        """Yield each job that did this work to its end and still verifies, to be judged by the spec's thresholds."""
        work_key = spec.work_key()
        for folder in self.sound_folders("raw", work_key):
            raw = RawJob(folder, spec.protocol.thresholds)
            if raw.job.state == "complete" and raw.job.job_id == folder.name and raw.job.spec.work_key() == work_key:
                yield raw

    def sound_folders(self, kind: str, key: str, besides: Container[str] = ()) -> list[Path]:
        """List the sealed folders that bear this key in their name and still verify."""
        found = []
        for folder in self.folders(kind, f"-{key[:KEY_LENGTH]}-r"):
            if folder.name in besides or not is_sealed(folder):
                continue
            if problems := seal_problems(folder):
                log.warning("Not using a stored job. %s", problems[0])
            elif not is_copy(folder):
                found.append(folder)
        return found

    def find_results(self, name: str) -> Path:
        """Return a results folder, from its path, a file in it, its published folder, a run id, or ``latest``."""
        known = self.folders("results", "" if name == "latest" else Path(name).name)
        latest = newest_results(known) if name == "latest" else []
        given = Path(name).parent if Path(name).is_file() else Path(name)
        published = list(given.glob("results/*")) if (given / PUBLICATION).exists() else []
        for folder in [*latest, *published, given, self.root / "results" / name]:
            if any((folder / each).exists() for each in (GRID, SUMMARY, COMPARISON)):
                return folder.resolve()
        raise ExecubenchError(
            f"There are no results at {name!r}. Give a folder of {self.root / 'results'}, a run id, or `latest`."
        )


def newest_results(folders: list[Path]) -> list[Path]:
    """Return the newest finished run's folder, if there is one. Of copies, the one under the run's own id counts.

    A run that a wrong clock has dated in the future comes after all others.
    """
    now = new_run_id(datetime.now(UTC) + CLOCK_TOLERANCE)
    runs = [
        (run_id <= now, run_id, run_id == folder.name, folder) for folder in folders if (run_id := run_id_of(folder))
    ]
    if ahead := [run_id for is_past, run_id, _, _ in runs if not is_past]:
        log.warning("`latest` prefers any other run to %s, which is dated in the future. Check the clock", max(ahead))
    for _, run_id, _, folder in sorted(runs, reverse=True):
        if (folder / SUMMARY).exists() or (folder / COMPARISON).exists():
            return [folder]
        if is_sealed(folder):
            raise EvidenceError(f"{folder} is the newest run, and has lost its results. Restore it, or name another.")
        log.warning("Passing over the newer run %s, which is still going or was stopped", run_id)
    return []


def run_id_of(folder: Path) -> str | None:
    """Return the id in a folder's own record, which starts with its time. If none can be read, its name must do."""
    for name in (GRID, COMPARISON, SUMMARY):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads((folder / name).read_bytes())["run_id"])
    return folder.name if re.match(r"[0-9]{8}T", folder.name) else None


@lru_cache(maxsize=1)
def _last_job(folder: Path, thresholds: Thresholds | None, _sealed_ns: int) -> RawJob:
    return RawJob(folder, thresholds)


def new_folder_name(subject: str, key: str, replicate: int) -> str:
    """Name a folder of work. The key lets the cache find it unopened, and the random end keeps attempts apart."""
    return f"{subject}-{key[:KEY_LENGTH]}-r{replicate}-{secrets.token_hex(3)}"


def new_job_id(spec: JobSpec) -> str:
    subject = f"{slug(spec.model.name)}-{slug(spec.workloads[0].name)}"
    return new_folder_name(subject, spec.part.of if spec.part else spec.work_key(), spec.replicate)


def new_run_id(created: datetime) -> str:
    return f"{re.sub(r'[-:]', '', created.isoformat(timespec='milliseconds'))[:19]}Z-{secrets.token_hex(2)}"


def grids_in(results: Iterable[Path]) -> Iterator[Grid]:
    """Yield the grids of some results folders. A comparison has none."""
    for folder in results:
        with suppress(EvidenceError):
            yield read_record(folder / GRID, Grid)
