"""The jobs that a plan comes to, and the gaps where it comes to none."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

from execubench.analysis.statistics.precision import looks_up_to
from execubench.devices.host.device import Host
from execubench.engines.choice import NoEngineError
from execubench.errors import NotApplicableError, TransientError, UnavailableError, in_words
from execubench.harness.instructions import Assignment, LaunchSetup
from execubench.models.files import ModelFiles
from execubench.models.names import ModelNames
from execubench.models.resolve import ResolvedModel
from execubench.plans.references.opening import open_reference, open_tensor_reference, reference_as_model
from execubench.plans.targets import Destination, Target, engine_line, engine_refusal, possible_backends, serving
from execubench.plans.units import WorkUnit, reuses_contended
from execubench.schemas.grid import Gap, Grid, GridJob, GridPosition, Limit, Precision, ReferenceLink
from execubench.schemas.job import JobSpec, ModelIdentity
from execubench.schemas.plan import Plan, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.store.base import Store, new_job_id, new_run_id
from execubench.store.file_names import keep_file_name
from execubench.workloads.base import Subject
from execubench.workloads.registry import find_workload, names_a_file, recorded_name

log = logging.getLogger(__name__)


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
        job_id = dict(store.complete_replicates(self.spec, reuses_contended())).get(self.replicate)
        return job_id and f"raw/{job_id}"

    def new_folder(self) -> str:
        return f"raw/{self.entry.job_id}"

    def assignment(self, folder: str) -> Assignment:
        return Assignment(
            folder=folder, spec=self.spec, setups=[LaunchSetup(files=self.files, engine=self.target.engine)]
        )


@dataclass(frozen=True)
class JobPlan:
    """A workload of one model for a paid device. It is cut into jobs only when its minutes are reserved."""

    position: GridPosition
    spec: JobSpec
    replicates: int
    files: ModelFiles
    target: Destination


def choose_rows(entry: WorkloadEntry, model: ResolvedModel, seed: int, data_dir: Path | None) -> WorkloadSpec:
    """Return the rows of a workload for this model."""
    workload = find_workload(entry.name)
    if model.is_for_tensors and workload.tensor_counterpart:
        workload = find_workload(workload.tensor_counterpart)
    if workload.modality == "tensor_to_text":
        model = model.with_tokenizer()
    methods = [method.name for method in model.tensor_methods]
    if workload.modality in ("text", "tokens"):
        model.require_llm()  # Before any dataset is fetched.
    reference = model.entry.reference
    subject = Subject(
        llm_tokenizer=model.tokenizer,
        chat_template=model.files.chat_template,
        window=model.identity.window,
        seed=seed,
        data_dir=data_dir,
        make_task=model.tensor_task,
        methods=methods,
        vocabulary=model.vocabulary,
        program=model.program,
        open_reference=partial(open_reference, reference) if reference else None,
        open_tensor_reference=partial(open_tensor_reference, reference) if reference else None,
    )
    return workload.plan(entry, subject)


@dataclass
class GridBuilder:
    plan: Plan
    """The track that is being added."""
    store: Store
    fresh: bool
    targets: Sequence[Destination]
    job_plans: list[JobPlan] = field(default_factory=list)
    _jobs: dict[str, PlannedJob] = field(default_factory=dict)
    _gaps: list[Gap] = field(default_factory=list)
    _limits: list[Limit] = field(default_factory=list)
    _references: list[ReferenceLink] = field(default_factory=list)
    _engine_lines: set[str] = field(default_factory=set)
    _names: ModelNames = field(default_factory=ModelNames)

    @property
    def backends(self) -> set[str] | None:
        """Those that some target can run. None if only a run can tell."""
        return possible_backends(self.targets)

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
            position = _position(model, target, recorded_name(workload))
            self._gaps.append(Gap(**dict(position), state=state, reason=in_words(error)))

    def add_work(self, model: ResolvedModel, entry: WorkloadEntry, work: WorkloadSpec) -> None:
        if work.chains_methods:
            model = model.with_tokenizer()
        files = model.files_for(work)
        if len(work.methods) == 1 and len(model.program.methods) > 1 and not model.entry.method:
            log.info("%s has more methods than %s. `--method all` runs each.", model.identity.name, work.methods[0])
        if names_a_file(entry.name):
            keep_file_name(self.store, work.buckets[0].name, Path(entry.name).name)
        for target in self._serving(model, work):
            position = _position(model.identity.name, target, work.name)
            identity = model.identity_for(target.engine.holds_tokenizer, work)
            if reason := self._refusal(identity, files, target, work):
                self._gaps.append(Gap(**dict(position), state="not_applicable", reason=reason))
                continue
            if not work.rows:
                self._add_empty_buckets(position, work)
                continue
            spec = JobSpec(
                model=identity,
                device_id=target.device_id,
                runtime=target.runtime,
                protocol=self.plan.protocol,
                workloads=[work],
                replicate=1,
            )
            self._add_limit(position, entry)
            count = entry.replicates or self.plan.replicates
            if self.plan.precision and work.is_timed:
                count = max(count, looks_up_to(self.plan.max_replicates)[0])
            if not isinstance(target, Target):
                self.job_plans.append(JobPlan(position, spec, count, files, target))
                continue
            self._add_jobs(position, spec, count, files, target)

    def add_reference(self, model: ResolvedModel, work: WorkloadSpec) -> None:
        """Let the model's reference answer the same rows on this machine, if they are scored."""
        is_scored = work.rows and all(bucket.kind == "quality" for bucket in work.buckets)
        reference = reference_as_model(model, work) if is_scored else None
        if reference is None or reference.identity.hashes == model.identity.hashes:
            return
        identity = reference.identity.model_copy(update={"name": self._names.of(reference.identity)})
        protocol = self.plan.protocol.model_copy(update={"fixed_performance": False})
        runtime = reference.engine.identity(None, protocol)
        target = Target("host", Host().probe(), reference.engine, runtime)
        spec = JobSpec(
            model=identity,
            device_id=target.device_id,
            runtime=runtime,
            protocol=protocol,
            workloads=[work],
            replicate=1,
        )
        self._add_jobs(_position(identity.name, target, work.name), spec, 1, reference.files, target)
        link = ReferenceLink(model=model.identity.name, reference=identity.name)
        if link not in self._references:
            self._references.append(link)

    def finish(self, paid: Sequence[GridJob] = ()) -> tuple[Grid, list[PlannedJob]]:
        """Return the grid, and its local jobs in order.

        Replicates take turns, so that a busy minute on the device does not fall on all those of one cell.
        """
        jobs = sorted(self._jobs.values(), key=lambda job: job.spec.replicate)
        # Each thread count meets the same gaps.
        gaps = list({gap.model_dump_json(): gap for gap in self._gaps}.values())
        created = datetime.now(UTC)
        grid = Grid(
            run_id=new_run_id(created),
            created=created,
            jobs=[*(job.entry for job in jobs), *paid],
            gaps=gaps,
            limits=self._limits,
            references=self._references,
            precision=Precision(target=self.plan.precision, looks=looks_up_to(self.plan.max_replicates))
            if self.plan.precision
            else None,
        )
        return grid, [job for job in jobs if job.entry.origin != "earlier"]

    def _add_jobs(self, position: GridPosition, spec: JobSpec, count: int, files: ModelFiles, target: Target) -> None:
        for job, replicate in self._replicates(position, spec, count):
            once = replicate.cache_key() if job.origin == "new" else job.job_id
            if once not in self._jobs or self._jobs[once].entry.origin == "earlier":
                self._jobs[once] = PlannedJob(job, replicate, files, target)

    def _add_limit(self, position: GridPosition, entry: WorkloadEntry) -> None:
        if entry.max_kl is not None:
            self._limits.append(Limit(**dict(position), metric="kl_nats", at_most=entry.max_kl))

    def _serving(self, model: ResolvedModel, work: WorkloadSpec) -> Iterator[Destination]:
        """Yield each target with the engine for this model. One that has none gets a gap."""
        for default in self.targets:
            try:
                target = serving(default, model, work, self.plan)
            except NoEngineError as error:
                position = _position(model.identity.name, default, work.name)
                self._gaps.append(Gap(**dict(position), state="failed", reason=str(error)))
                continue
            line = engine_line(target)
            if line not in self._engine_lines:
                self._engine_lines.add(line)
                log.info("%s", line)
            yield target

    def _refusal(self, model: ModelIdentity, files: ModelFiles, target: Destination, work: WorkloadSpec) -> str | None:
        if lacking := target.engine.missing_backends(model.backends):
            return f"The model needs {', '.join(lacking)}, which {target.runtime.engine} can't run here."
        if not self.plan.force_fit and (misfit := target.misfit(model)):
            return f"The model is predicted not to fit. {misfit} To try it all the same, pass --force-fit."
        return engine_refusal(target, files, work)

    def _add_empty_buckets(self, position: GridPosition, work: WorkloadSpec) -> None:
        for bucket in work.buckets:
            why = {"reason": bucket.not_applicable, "bucket": bucket.name, "ineligible": bucket.ineligible}
            self._gaps.append(Gap.model_validate({**dict(position), **why, "state": "not_applicable"}))

    def _replicates(self, position: GridPosition, first: JobSpec, count: int) -> Iterator[tuple[GridJob, JobSpec]]:
        stored = self.store.complete_replicates(first, reuses_contended())
        # Two runs at once can each have measured a replicate. One of them answers for it, and both are pooled.
        answering = dict(stored)
        wanted = set(range(1, count + 1))
        if self.fresh:
            wanted = (wanted - answering.keys()) or {max(answering) + 1}
        new = [(number, "") for number in wanted - answering.keys()]
        for number, job_id in sorted(stored + new):
            spec = first.model_copy(update={"replicate": number})
            origin = (
                "new" if not job_id else "cached" if number in wanted and job_id == answering[number] else "earlier"
            )
            about = {"job_id": job_id or new_job_id(spec), "replicate": number, "origin": origin}
            yield GridJob.model_validate({**dict(position), **about}), spec


def _position(model: str, target: Destination, workload: str) -> GridPosition:
    return GridPosition(model=model, device=target.label, executorch=target.runtime.executorch, workload=workload)
