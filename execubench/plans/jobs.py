"""Jobs as a plan asks for them: a group of replicates, and each of those on a local or a paid device."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from execubench.harness.assignments import Assignment
from execubench.harness.job import LaunchSetup
from execubench.harness.measurement import is_spoiled
from execubench.models.files import ModelFiles
from execubench.plans.targets import Destination, Target
from execubench.plans.units import WorkUnit, reuses_contended
from execubench.schemas.grid import GridJob, GridPosition
from execubench.schemas.job import JobSpec, ShardOf
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.store.base import Store, new_job_id
from execubench.store.raw import RawJob


@dataclass(frozen=True)
class PlannedJob(WorkUnit):
    """One replicate on a local device."""

    entry: GridJob
    spec: JobSpec
    files: ModelFiles
    target: Target

    @property
    def label(self) -> str:
        return self.entry.label

    @property
    def activity(self) -> str:
        methods = self.spec.workloads[0].methods
        of_methods = f" of {' and '.join(methods)}" if methods else ""
        if pace := self.spec.workloads[0].pace:
            return f"measuring {pace.words}"
        return f"measuring {sum(len(workload.rows) for workload in self.spec.workloads)} rows{of_methods}"

    @property
    def key(self) -> str:
        return self.spec.work_key()

    @property
    def replicate(self) -> int:
        return self.spec.replicate

    @property
    def device_name(self) -> str:
        return self.target.name

    def stored_folder(self, store: Store) -> str | None:
        if self.entry.origin != "new":
            return f"raw/{self.entry.job_id}"
        job_id = dict(stored_replicates(store, self.spec)).get(self.replicate)
        return job_id and f"raw/{job_id}"

    def new_folder(self) -> str:
        return f"raw/{self.entry.job_id}"

    def assignment(self, folder: str) -> Assignment:
        return Assignment(
            folder=folder, spec=self.spec, setups=[LaunchSetup(files=self.files, engine=self.target.engine)]
        )

    def as_replicate(self, number: int) -> Self:
        spec = self.spec.model_copy(update={"replicate": number})
        entry = self.entry.model_copy(update={"job_id": new_job_id(spec), "replicate": number, "origin": "new"})
        return replace(self, entry=entry, spec=spec)


class StoredShard(NamedTuple):
    replicate: int
    positions: set[int]
    """Of the rows that it finished."""


@dataclass(frozen=True, eq=False)
class JobGroup:
    """The replicates of one workload of one model on one device."""

    position: GridPosition
    spec: JobSpec
    replicates: int
    files: ModelFiles
    target: Destination
    _shards: dict[str, StoredShard] = field(default_factory=dict, init=False)

    @cached_property
    def key(self) -> str:
        return self.spec.work_key()

    @property
    def work(self) -> WorkloadSpec:
        return self.spec.workloads[0]

    def entry(self, job_id: str, replicate: int, origin: str) -> GridJob:
        about = {"job_id": job_id, "replicate": replicate, "origin": origin}
        return GridJob.model_validate({**dict(self.position), **about, "thresholds": self.spec.protocol.thresholds})

    def shards(self, store: Store) -> dict[str, StoredShard]:
        """Return what paid runs have stored of it, by job id. A shard with no answer at all finished no row."""
        for folder in store.sound_folders("raw", self.key, besides=self._shards):
            raw = RawJob(folder)
            job = raw.job
            finished = set[int]()
            if job.job_id == folder.name and job.spec.part and job.spec.part.of == self.key and has_an_answer(raw):
                positions = {(row.bucket, row.id): at for at, row in enumerate(self.work.rows)}
                finished = {positions[row.bucket, row.id] for row in job.spec.workloads[0].rows[: job.rows_finished]}
            self._shards[folder.name] = StoredShard(job.spec.replicate, finished)
        return {job_id: shard for job_id, shard in self._shards.items() if shard.positions}

    def paid_jobs(self, count: int, store: Store, fresh: bool) -> Iterator["PaidJob"]:
        """Yield the first replicates. With ``fresh``, if the store has them all, add the next that it lacks."""
        jobs = [PaidJob(self, number) for number in range(1, count + 1)]
        yield from jobs
        if fresh and all(job.stored_folder(store) for job in jobs):
            further = PaidJob(self, count + 1)
            while further.stored_folder(store):
                further = PaidJob(self, further.replicate + 1)
            yield further


@dataclass(frozen=True)
class PaidJob(WorkUnit):
    """One replicate in Device Farm. Each run that takes some of its rows writes a folder of its own: a shard."""

    group: JobGroup
    number: int
    positions: tuple[int, ...] | None = None
    """Those of a shard's rows. None for the whole."""

    @property
    def label(self) -> str:
        return self.group.entry("-", self.number, "new").label

    @property
    def key(self) -> str:
        return self.group.key

    @property
    def replicate(self) -> int:
        return self.number

    @property
    def target(self) -> Destination:
        return self.group.target

    @property
    def device_name(self) -> str:
        return self.target.name

    def stored_folder(self, store: Store) -> str | None:
        """Return one of its shards, once they have all its rows between them."""
        is_done = len(self.finished_rows(store)) == len(self.group.work.rows)
        return f"raw/{max(self._shards(store))}" if is_done else None

    def finished_rows(self, store: Store) -> set[int]:
        done = {at for shard in self._shards(store).values() for at in shard.positions}
        if done and self.group.spec.protocol.killed_after_minutes:  # That experiment is over once it was cut short.
            return set(range(len(self.group.work.rows)))
        return done

    def part(self, positions: Collection[int]) -> Self:
        return replace(self, positions=tuple(sorted(positions)))

    def new_folder(self) -> str:
        return f"raw/{new_job_id(self.part([0])._spec())}"

    def assignment(self, folder: str) -> Assignment:
        setup = LaunchSetup(files=self.group.files, engine=self.target.engine)
        return Assignment(folder=folder, spec=self._spec(), setups=[setup])

    def _shards(self, store: Store) -> dict[str, StoredShard]:
        return {job_id: each for job_id, each in self.group.shards(store).items() if each.replicate == self.number}

    def _spec(self) -> JobSpec:
        work = self.group.work
        rows = work.rows if self.positions is None else [work.rows[at] for at in self.positions]
        used = {row.bucket for row in rows}
        buckets = [each for each in work.buckets if each.name in used or each.not_applicable]
        part = ShardOf(of=self.key, rows=Counter(row.bucket for row in work.rows))
        own = work.model_copy(update={"rows": rows, "buckets": buckets})
        return self.group.spec.model_copy(update={"workloads": [own], "replicate": self.number, "part": part})


def has_an_answer(raw: RawJob) -> bool:
    if raw.job.files_changed:
        return False
    return raw.job.state == "complete" or any(each.phase == "measure" and each.status == "ok" for each in raw.requests)


def stored_replicates(store: Store, spec: JobSpec) -> list[tuple[int, str]]:
    """Return the replicate number and id of each stored job that answers for this work."""
    answering = (raw.job for raw in store.complete_jobs(spec) if reuses_contended() or not is_spoiled(raw))
    return [(job.spec.replicate, job.job_id) for job in answering]


def with_modes_together(work: WorkloadSpec) -> WorkloadSpec:
    """Put the modes of each row side by side, for a paid device.

    The modes of one row are graded against each other, so they run together, and a cut falls between rows.
    """
    by_id: dict[str, list[Row]] = defaultdict(list)
    for row in work.rows:
        by_id[row.id].append(row)
    return work.model_copy(update={"rows": [row for group in by_id.values() for row in group]})
