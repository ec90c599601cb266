"""What can be reserved: rows that are shared among runs, each row paid for once."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from execubench.devicefarm.budget.cost import Rates, launch_seconds, row_seconds
from execubench.devicefarm.budget.history import History
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.devicefarm.target import FarmTarget
from execubench.devices.farm import FarmPhone
from execubench.harness.assignments import Assignment
from execubench.harness.job import LaunchSetup
from execubench.plans.jobs import JobPlan
from execubench.plans.units import WorkUnit
from execubench.schemas.grid import GridPosition
from execubench.schemas.job import JobSpec, ModelIdentity, ShardOf
from execubench.store.base import KEY_LENGTH, Store, new_job_id
from execubench.store.raw import RawJob


class PaidWork(ABC):
    """A unit of work for a phone in Device Farm, with the time that it needs."""

    key: str
    replicate: int = 1
    phone: FarmPhone
    models: Sequence[ModelIdentity] = ()
    launch_seconds: float = 0
    """Paid again in each run that takes a part of it."""
    killed_after_minutes: int | None = None

    @property
    @abstractmethod
    def pieces(self) -> Sequence[dict[int, float]]:
        """The seconds of each row by its position, in groups that should stay in one run."""

    @abstractmethod
    def done(self) -> set[int]:
        """Return the positions that the store has now."""

    @abstractmethod
    def new_folder(self) -> str: ...

    @abstractmethod
    def assignment(self, folder: str, positions: Collection[int]) -> Assignment: ...


class PaidUnit(PaidWork):
    """A unit of work that one run must do whole."""

    def __init__(
        self, unit: WorkUnit, store: Store, phone: FarmPhone, seconds: float, models: Sequence[ModelIdentity] = ()
    ) -> None:
        self.unit = unit
        self.store = store
        self.phone = phone
        self.seconds = seconds
        self.models = models
        self.key = unit.key
        self.replicate = unit.replicate

    @property
    def pieces(self) -> list[dict[int, float]]:
        return [{0: self.seconds}]

    def done(self) -> set[int]:
        return {0} if self.unit.stored_folder(self.store) else set()

    def new_folder(self) -> str:
        return self.unit.new_folder()

    def assignment(self, folder: str, positions: Collection[int]) -> Assignment:
        return self.unit.assignment(folder)


@dataclass
class ShardedJob:
    """One workload of one model on one phone, with the shards of it that the store has."""

    position: GridPosition
    spec: JobSpec
    setup: LaunchSetup
    phone: FarmPhone
    rates: Rates
    store: Store
    _shards: dict[str, tuple[int, set[int]]] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        return self.spec.work_key()

    @cached_property
    def pieces(self) -> list[dict[int, float]]:
        (work,) = self.spec.workloads
        timed = enumerate(row_seconds(self.spec, work, self.rates))
        return [dict(group) for _, group in groupby(timed, lambda each: work.rows[each[0]].id)]

    def shards(self) -> dict[str, tuple[int, set[int]]]:
        """Return each stored shard's replicate and finished positions, by job id.

        One with no answer at all finished none.
        """
        positions = {(row.bucket, row.id): at for at, row in enumerate(self.spec.workloads[0].rows)}
        for folder in self.store.sound_folders("raw", self.key, besides=self._shards):
            raw = RawJob(folder)
            job = raw.job
            finished = set[int]()
            if job.job_id == folder.name and job.spec.part and job.spec.part.of == self.key and has_an_answer(raw):
                finished = {positions[row.bucket, row.id] for row in job.spec.workloads[0].rows[: job.rows_finished]}
            self._shards[folder.name] = (job.spec.replicate, finished)
        return {job_id: part for job_id, part in self._shards.items() if part[1]}


def has_an_answer(raw: RawJob) -> bool:
    if raw.job.files_changed:
        return False
    return raw.job.state == "complete" or any(each.phase == "measure" and each.status == "ok" for each in raw.requests)


class PaidJob(PaidWork):
    """One replicate of a job. Each run that takes some of its rows writes a folder of its own: a shard."""

    def __init__(self, job: ShardedJob, replicate: int) -> None:
        self.job = job
        self.replicate = replicate
        self.key = job.key
        self.phone = job.phone
        self.models = [job.spec.model]
        self.launch_seconds = launch_seconds(job.spec, job.rates)
        self.killed_after_minutes = job.spec.protocol.killed_after_minutes

    @property
    def pieces(self) -> list[dict[int, float]]:
        return self.job.pieces

    def done(self) -> set[int]:
        done = {at for replicate, found in self.job.shards().values() if replicate == self.replicate for at in found}
        # The experiment is over once its job has been cut short.
        return set(range(len(self.job.spec.workloads[0].rows))) if done and self.killed_after_minutes else done

    def is_done(self) -> bool:
        return len(self.done()) == len(self.job.spec.workloads[0].rows)

    def new_folder(self) -> str:
        return f"raw/{new_job_id(self._spec([0]))}"

    def assignment(self, folder: str, positions: Collection[int]) -> Assignment:
        return Assignment(folder=folder, spec=self._spec(sorted(positions)), setups=[self.job.setup])

    def _spec(self, positions: Sequence[int]) -> JobSpec:
        (work,) = self.job.spec.workloads
        rows = [work.rows[at] for at in positions]
        used = {row.bucket for row in rows}
        buckets = [each for each in work.buckets if each.name in used or each.not_applicable]
        part = ShardOf(of=self.key, rows=Counter(row.bucket for row in work.rows))
        own = work.model_copy(update={"rows": rows, "buckets": buckets})
        return self.job.spec.model_copy(update={"workloads": [own], "replicate": self.replicate, "part": part})


def paid_jobs(plans: Iterable[JobPlan], store: Store, fresh: bool) -> list[PaidJob]:
    """Return each replicate that the plans ask for. Tracks that ask for the same work share it."""
    history = History(store)
    jobs: dict[str, ShardedJob] = {}
    replicates = Counter[str]()
    for plan in plans:
        assert isinstance(plan.target, FarmTarget)
        phone = plan.target.phone
        setup = LaunchSetup(files=plan.files, engine=plan.target.engine)
        spec = _as_first_paid_for(plan, store)
        job = ShardedJob(plan.position, spec, setup, phone, history.rates(spec.model, phone), store)
        jobs.setdefault(job.key, job)
        replicates[job.key] = max(replicates[job.key], plan.replicates)
    return [work for key, job in jobs.items() for work in _replicates(job, replicates[key], fresh)]


def _replicates(job: ShardedJob, count: int, fresh: bool) -> Iterator[PaidJob]:
    works = [PaidJob(job, number) for number in range(1, count + 1)]
    yield from works
    if fresh and all(work.is_done() for work in works):
        further = PaidJob(job, count + 1)
        while further.is_done():
            further = PaidJob(job, further.replicate + 1)
        yield further


def _as_first_paid_for(plan: JobPlan, store: Store) -> JobSpec:
    """Return a plan's spec, or the one by which version 0.1 has paid for some of the same work."""
    if plan.former_model is None:
        return plan.spec
    former = plan.spec.model_copy(update={"model": plan.former_model})
    key = former.work_key()
    runs = LedgerFile(store, rehearsal=False).read().runs.values()
    is_claimed = any(shard.work == key for run in runs if run.is_open for shard in run.claims)
    return former if is_claimed or store.folders("raw", key[:KEY_LENGTH]) else plan.spec
