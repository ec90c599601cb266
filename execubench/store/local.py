"""The store as a local folder."""

import logging
import re
import secrets
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from execubench.errors import ExecubenchError
from execubench.schemas.job import JobSpec
from execubench.store.raw import RawJob
from execubench.store.seal import is_sealed, seal_problems
from execubench.text import slug

log = logging.getLogger(__name__)

GRID = "grid.json"
SUMMARY = "summary.json"
KEY_LENGTH = 12


@dataclass(frozen=True)
class Store:
    root: Path

    def raw(self, job_id: str) -> Path:
        return self.root / "raw" / job_id

    def tables(self, job_id: str) -> Path:
        """Made from the raw folder, and so free to delete."""
        return self.root / "tables" / job_id

    def results(self, run_id: str) -> Path:
        return self.root / "results" / run_id

    def job_ids(self) -> list[str]:
        return sorted(path.name for path in self.root.glob("raw/*/"))

    def complete_replicates(self, spec: JobSpec) -> list[tuple[int, str]]:
        """The replicate number and id of each job that did this work to its end and still verifies."""
        work_key, found = spec.work_key(), []
        for folder in filter(is_sealed, sorted(self.root.glob(f"raw/*-{work_key[:KEY_LENGTH]}-r*/"))):
            if problems := seal_problems(folder):
                log.warning("Not using a stored job. %s", problems[0])
                continue
            job = RawJob(folder).job
            if job.state == "complete" and (job.job_id, job.spec.work_key()) == (folder.name, work_key):
                found.append((job.spec.replicate, job.job_id))
        return found

    def find_results(self, name: str) -> Path:
        """A results folder, from its path, the path of a file in it, a run id, or ``latest``."""
        runs = sorted(self.root.glob(f"results/*/{SUMMARY}"), key=lambda summary: summary.parent.name)
        latest = [runs[-1].parent] if name == "latest" and runs else []
        given = Path(name).parent if Path(name).is_file() else Path(name)
        for folder in [*latest, given, self.results(name)]:
            if (folder / GRID).exists() or (folder / SUMMARY).exists():
                return folder.resolve()
        raise ExecubenchError(
            f"There are no results at {name!r}. Give a folder of {self.root / 'results'}, a run id, or `latest`."
        )


def store_of(results: Path) -> Store:
    return Store(results.parents[1])


def new_job_id(spec: JobSpec) -> str:
    """The key lets the cache find a job without opening every folder; the random end keeps attempts apart."""
    names = [slug(spec.model.name), slug(spec.workloads[0].name)]
    return "-".join([*names, spec.work_key()[:KEY_LENGTH], f"r{spec.replicate}", secrets.token_hex(3)])


def new_run_id(created: datetime) -> str:
    return f"{re.sub(r'[-:]', '', created.isoformat(timespec='milliseconds'))[:19]}Z-{secrets.token_hex(2)}"
