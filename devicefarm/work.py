"""What can be booked: rows that are shared among runs, each row paid for once."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby

from execubench.devicefarm.rates import Rates, launch_seconds, rates_for, row_seconds
from execubench.devicefarm.target import FarmTarget
from execubench.devices.farm import FarmPhone
from execubench.harness.order import Errand, Kit
from execubench.plans.grid import Wanted
from execubench.schemas.grid import Place
from execubench.schemas.job import JobSpec, ModelIdentity, Part
from execubench.schemas.workload import Row
from execubench.store.local import Store, new_job_id
from execubench.store.raw import RawJob


class Work(ABC):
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
        """The positions that the store has now."""

    @abstractmethod
    def new_folder(self) -> str: ...

    @abstractmethod
    def errand(self, folder: str, positions: Collection[int]) -> Errand: ...


@dataclass
class Whole:
    """One workload of one model on one phone, with the parts of it that the store has."""

    place: Place
    spec: JobSpec
    kit: Kit
    phone: FarmPhone
    rates: Rates
    store: Store
    _parts: dict[str, tuple[int, set[int]]] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        return self.spec.work_key()

    @cached_property
    def pieces(self) -> list[dict[int, float]]:
        (work,) = self.spec.workloads
        timed = enumerate(row_seconds(self.spec, work, self.rates))
        return [dict(group) for _, group in groupby(timed, lambda each: work.rows[each[0]].id)]

    def parts(self) -> dict[str, tuple[int, set[int]]]:
        """By job id, the replicate and the positions that it finished. A job with no answer at all finished none."""
        positions = {(row.bucket, row.id): at for at, row in enumerate(self.spec.workloads[0].rows)}
        for folder in self.store.sound_folders("raw", self.key, besides=self._parts):
            job, finished = (raw := RawJob(folder)).job, set[int]()
            if job.job_id == folder.name and job.spec.part and job.spec.part.of == self.key and has_an_answer(raw):
                finished = {positions[row.bucket, row.id] for row in job.spec.workloads[0].rows[: job.rows_finished]}
            self._parts[folder.name] = (job.spec.replicate, finished)
        return {job_id: part for job_id, part in self._parts.items() if part[1]}


def has_an_answer(raw: RawJob) -> bool:
    return raw.job.state == "complete" or any(each.phase == "measure" and each.status == "ok" for each in raw.requests)


class JobWork(Work):
    def __init__(self, whole: Whole, replicate: int) -> None:
        self.whole, self.replicate, self.key = whole, replicate, whole.key
        self.phone, self.models = whole.phone, [whole.spec.model]
        self.launch_seconds = launch_seconds(whole.spec, whole.rates)
        self.killed_after_minutes = whole.spec.protocol.killed_after_minutes

    @property
    def pieces(self) -> list[dict[int, float]]:
        return self.whole.pieces

    def done(self) -> set[int]:
        done = {at for replicate, found in self.whole.parts().values() if replicate == self.replicate for at in found}
        # The experiment is over once its job has been cut short.
        return set(range(len(self.whole.spec.workloads[0].rows))) if done and self.killed_after_minutes else done

    def is_done(self) -> bool:
        return len(self.done()) == len(self.whole.spec.workloads[0].rows)

    def new_folder(self) -> str:
        return f"raw/{new_job_id(self._spec([0]))}"

    def errand(self, folder: str, positions: Collection[int]) -> Errand:
        return Errand(folder=folder, spec=self._spec(sorted(positions)), kits=[self.whole.kit])

    def _spec(self, positions: Sequence[int]) -> JobSpec:
        (work,) = self.whole.spec.workloads
        rows = [work.rows[at] for at in positions]
        used = {row.bucket for row in rows}
        buckets = [each for each in work.buckets if each.name in used or each.not_applicable]
        part = Part(of=self.key, rows=Counter(row.bucket for row in work.rows))
        own = work.model_copy(update={"rows": rows, "buckets": buckets})
        return self.whole.spec.model_copy(update={"workloads": [own], "replicate": self.replicate, "part": part})


def job_works(wanted: Iterable[Wanted], store: Store, fresh: bool) -> list[JobWork]:
    wholes, counts = dict[str, Whole](), Counter[str]()
    rates = cache(lambda sha256, phone: rates_for(models[sha256], phone, store))
    models: dict[str, ModelIdentity] = {}
    for each in wanted:
        assert isinstance(each.target, FarmTarget)
        models[each.spec.model.sha256], phone = each.spec.model, each.target.phone
        kit = Kit.model_validate({"files": each.files, "engine": each.target.engine})
        whole = Whole(each.place, _by_row(each.spec), kit, phone, rates(each.spec.model.sha256, phone), store)
        wholes.setdefault(whole.key, whole)
        counts[whole.key] = max(counts[whole.key], each.replicates)
    return [work for key, whole in wholes.items() for work in _replicates(whole, counts[key], fresh)]


def _replicates(whole: Whole, count: int, fresh: bool) -> Iterator[JobWork]:
    works = [JobWork(whole, number) for number in range(1, count + 1)]
    yield from works
    if fresh and all(work.is_done() for work in works):
        while (further := JobWork(whole, count := count + 1)).is_done():
            pass
        yield further


def _by_row(spec: JobSpec) -> JobSpec:
    """The modes of one row are graded against each other, so they run together, and a cut falls between rows."""
    (work,) = spec.workloads
    by_id: dict[str, list[Row]] = defaultdict(list)
    for row in work.rows:
        by_id[row.id].append(row)
    rows = [row for group in by_id.values() for row in group]
    return spec.model_copy(update={"workloads": [work.model_copy(update={"rows": rows})]})
