"""The jobs that a plan comes to, and the gaps where it comes to none."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from execubench.engines.base import ModelFiles
from execubench.errors import TransientError, UnavailableError, in_words
from execubench.models.names import ModelNames
from execubench.models.resolve import ResolvedModel
from execubench.plans.targets import Destination, Target, serving
from execubench.schemas.grid import Gap, Grid, GridJob, Place
from execubench.schemas.job import JobSpec, ModelIdentity
from execubench.schemas.plan import Plan, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.store.local import Store, new_job_id, new_run_id
from execubench.workloads.base import NotApplicableError, Subject
from execubench.workloads.registry import find_workload, recorded_name
from execubench.workloads.tensor import TENSOR, tensor_spec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedJob:
    entry: GridJob
    spec: JobSpec
    files: ModelFiles
    target: Target


@dataclass(frozen=True)
class Wanted:
    """Work for a paid device, which becomes jobs only when it is booked."""

    place: Place
    spec: JobSpec
    replicates: int
    files: ModelFiles
    target: Destination


def choose_rows(entry: WorkloadEntry, model: ResolvedModel, seed: int, data_dir: Path | None) -> WorkloadSpec:
    """The speed of a model that is no LLM is that of its method, so there `speed` stands for `tensor`."""
    if entry.name == TENSOR or (entry.name == "speed" and model.tokenizer is None):
        return tensor_spec(entry, model.tensor_task(seed))
    if model.tokenizer is None:
        raise NotApplicableError("The model is no LLM export: it has no `forward` with `get_max_seq_len` metadata.")
    subject = Subject(model.tokenizer, model.files.chat_template, model.identity.window, seed, data_dir)
    return find_workload(entry.name).plan(entry, subject)


@dataclass
class GridBuilder:
    plan: Plan
    """The track that is being added."""
    store: Store
    fresh: bool
    targets: Sequence[Destination]
    wanted: list[Wanted] = field(default_factory=list)
    _jobs: dict[str, PlannedJob] = field(default_factory=dict)
    _gaps: list[Gap] = field(default_factory=list)
    _names: ModelNames = field(default_factory=ModelNames)

    @property
    def backends(self) -> set[str] | None:
        """Those that some target can run. None if only a run can tell."""
        offered = [target.engine.backends for target in self.targets]
        return None if None in offered else {backend for each in offered for backend in each or ()}

    def named(self, model: ResolvedModel) -> ResolvedModel:
        name = self._names.of(model.identity)
        if not name.startswith(model.identity.name):
            log.warning("%s is the same file as %s, and is reported under that name", model.identity.name, name)
        return replace(model, identity=model.identity.model_copy(update={"name": name}))

    def add_gap(self, model: str, workload: str, error: Exception) -> None:
        state: Literal["not_applicable", "not_run", "failed"] = "failed"
        if isinstance(error, NotApplicableError):
            state = "not_applicable"
        elif isinstance(error, UnavailableError | TransientError):
            state = "not_run"
        for target in self.targets:
            place = _place(model, target, recorded_name(workload))
            self._gaps.append(Gap(**dict(place), state=state, reason=in_words(error)))

    def add_work(self, model: ResolvedModel, entry: WorkloadEntry, work: WorkloadSpec) -> None:
        files = model.files_for(work)
        for target in (serving(each, work, self.plan) for each in self.targets):
            place = _place(model.identity.name, target, work.name)
            if reason := self._refusal(model.identity, target, work):
                self._gaps.append(Gap(**dict(place), state="not_applicable", reason=reason))
                continue
            if not work.rows:
                self._add_empty_buckets(place, work)
                continue
            spec = JobSpec(
                model=model.identity,
                device_id=target.device_id,
                runtime=target.runtime,
                protocol=self.plan.protocol,
                workloads=[work],
                replicate=1,
            )
            count = entry.replicates or self.plan.replicates
            if not isinstance(target, Target):
                self.wanted.append(Wanted(place, spec, count, files, target))
                continue
            for job, replicate in self._replicates(place, spec, count):
                once = replicate.cache_key() if job.origin == "new" else job.job_id
                if once not in self._jobs or self._jobs[once].entry.origin == "earlier":
                    self._jobs[once] = PlannedJob(job, replicate, files, target)

    def finish(self, paid: Sequence[GridJob] = ()) -> tuple[Grid, list[PlannedJob]]:
        """Replicates take turns, so that a busy minute on the device does not fall on all those of one cell."""
        jobs = sorted(self._jobs.values(), key=lambda job: job.spec.replicate)
        created = datetime.now(UTC)
        grid = Grid(
            run_id=new_run_id(created), created=created, jobs=[*(job.entry for job in jobs), *paid], gaps=self._gaps
        )
        return grid, [job for job in jobs if job.entry.origin != "earlier"]

    def _refusal(self, model: ModelIdentity, target: Destination, work: WorkloadSpec) -> str | None:
        backends = target.engine.backends
        if backends is not None and (lacking := sorted(set(model.backends) - set(backends))):
            return f"The model needs {', '.join(lacking)}, which {target.runtime.engine} can't run here."
        if not self.plan.force_fit and (misfit := target.misfit(model)):
            return f"The model is predicted not to fit. {misfit} To try it all the same, pass --force-fit."
        return target.engine.refusal(work)

    def _add_empty_buckets(self, place: Place, work: WorkloadSpec) -> None:
        for bucket in work.buckets:
            why = {"reason": bucket.not_applicable, "bucket": bucket.name, "ineligible": bucket.ineligible}
            self._gaps.append(Gap.model_validate({**dict(place), **why, "state": "not_applicable"}))

    def _replicates(self, place: Place, first: JobSpec, count: int) -> Iterator[tuple[GridJob, JobSpec]]:
        stored = self.store.complete_replicates(first)
        # Two runs at once can each have measured a replicate. One of them answers for it, and both are pooled.
        answering, wanted = dict(stored), set(range(1, count + 1))
        if self.fresh:
            wanted = (wanted - answering.keys()) or {max(answering) + 1}
        new = [(number, "") for number in wanted - answering.keys()]
        for number, job_id in sorted(stored + new):
            spec = first.model_copy(update={"replicate": number})
            origin = (
                "new" if not job_id else "cached" if number in wanted and job_id == answering[number] else "earlier"
            )
            about = {"job_id": job_id or new_job_id(spec), "replicate": number, "origin": origin}
            yield GridJob.model_validate({**dict(place), **about}), spec


def _place(model: str, target: Destination, workload: str) -> Place:
    return Place(model=model, device=target.label, executorch=target.runtime.executorch, workload=workload)
