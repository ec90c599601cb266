"""A job as a plan asks for it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from execubench.harness.assignments import Assignment
from execubench.harness.disturbance import is_spoiled
from execubench.harness.job import LaunchSetup
from execubench.models.files import ModelFiles
from execubench.plans.targets import Destination, Target
from execubench.plans.units import WorkUnit, reuses_contended
from execubench.schemas.grid import GridJob, GridPosition
from execubench.schemas.job import JobSpec, ModelIdentity
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.store.base import Store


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


@dataclass(frozen=True, eq=False)
class JobPlan:
    """A workload of one model on one device. On a paid one, it is cut into jobs only when its minutes are reserved."""

    position: GridPosition
    spec: JobSpec
    replicates: int
    files: ModelFiles
    target: Destination
    former_model: ModelIdentity | None = None
    """The model as version 0.1 had it in this work's key, with a chat template that the work does not use."""

    @cached_property
    def key(self) -> str:
        return self.spec.work_key()

    @property
    def work(self) -> WorkloadSpec:
        return self.spec.workloads[0]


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
