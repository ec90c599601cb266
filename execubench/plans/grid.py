"""The jobs that a plan comes to, and the gaps where it comes to none."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

from execubench.analysis.precision import looks_up_to
from execubench.common.text import without_local_names
from execubench.devices.host import Host
from execubench.engines.registry import NoEngineError
from execubench.errors import ExecubenchError, NotApplicableError, TransientError, UnavailableError, in_words
from execubench.models.files import ModelFiles, ModelNames
from execubench.models.resolve import ResolvedModel
from execubench.options import Option
from execubench.plans.jobs import JobGroup, PaidJob, PlannedJob, stored_replicates, with_modes_together
from execubench.plans.references import RowsFor, reference_as_model
from execubench.plans.rows import AnyModel
from execubench.plans.targets import (
    Destination,
    Target,
    backend_refusal,
    engine_line,
    engine_refusal,
    possible_backends,
    serving,
)
from execubench.schemas.farm import PaidRun
from execubench.schemas.grid import Gap, Grid, GridJob, GridPosition, Limit, Precision, ReferenceLink
from execubench.schemas.job import JobSpec, ModelIdentity
from execubench.schemas.plan import Plan, WorkloadEntry
from execubench.schemas.protocol import Protocol, Thresholds
from execubench.schemas.workload import WorkloadSpec
from execubench.store.base import Store, new_job_id, new_run_id, one_listing
from execubench.workloads.registry import find_workload, names_a_file, recorded_name

log = logging.getLogger(__name__)


@dataclass
class GridBuilder:
    plan: Plan
    """The track that is being added."""
    store: Store
    fresh: bool
    targets: Sequence[Destination]
    paid_groups: list[JobGroup] = field(default_factory=list)
    """The work for paid devices."""
    shareable: list[JobGroup] = field(default_factory=list)
    """Quality work that waits for `QualitySharing` to say which device does it."""
    fingerprints: list[JobGroup] = field(default_factory=list)
    blockers: list[str] = field(default_factory=list)
    """In a dry run: what can't be had, so that some work is only outlined."""
    _jobs: dict[str, PlannedJob] = field(default_factory=dict)
    _gaps: list[Gap] = field(default_factory=list)
    _limits: list[Limit] = field(default_factory=list)
    device_names: dict[str, str] = field(default_factory=dict)
    """By device id."""
    _references: list[ReferenceLink] = field(default_factory=list)
    _engine_lines: set[str] = field(default_factory=set)
    _thresholds: dict[tuple[GridPosition, str], Thresholds] = field(default_factory=dict)
    _names: ModelNames = field(default_factory=ModelNames)

    @property
    def backends(self) -> set[str] | None:
        """Those that some target can run. None if only a run can tell."""
        return possible_backends(self.targets)

    def named(self, model: AnyModel, wanted: str | None = None) -> AnyModel:
        """Give a model its name in the results: ``wanted`` or its own, unless these files already have one."""
        wanted = wanted or model.identity.name
        name = self._names.of(model.identity.model_copy(update={"name": wanted}))
        if not name.startswith(wanted):
            log.warning("%s is the same file as %s, and is reported under that name", wanted, name)
        return replace(model, identity=model.identity.model_copy(update={"name": name}))

    def add_gap(self, model: str, workload: WorkloadEntry, error: Exception) -> None:
        state: Literal["not_applicable", "not_run", "failed"] = "failed"
        if isinstance(error, NotApplicableError):
            state = "not_applicable"
        elif isinstance(error, UnavailableError | TransientError):
            state = "not_run"
        for target in self.targets:
            position = _position(model, target, recorded_name(workload.name))
            self._limits += _limits(workload, position)
            self._gaps.append(Gap(**dict(position), state=state, reason=without_local_names(in_words(error))))

    def add_work(self, model: AnyModel, entry: WorkloadEntry, work: WorkloadSpec) -> None:
        if isinstance(model, ResolvedModel) and work.chains_methods:
            model = model.with_tokenizer()
        if isinstance(model, ResolvedModel) and _leaves_methods_out(model, work):
            log.info(
                "%s has more methods than %s. To run each, pass %s.",
                model.identity.name,
                work.methods[0],
                Option.METHOD.set_to("all"),
            )
        if names_a_file(entry.name):
            self.store.keep_file_name(work.buckets[0].name, Path(entry.name).name)
        count = entry.replicates or self.plan.replicates
        if self.plan.precision and work.is_timed and not work.pace:
            count = max(count, looks_up_to(self.plan.max_replicates)[0])
        for target in self._serving(model, work):
            group = _job_group(model, work, target, self.plan.protocol, count)
            if self._thresholds_at(group) != self.plan.protocol.thresholds:
                raise ExecubenchError(
                    f"Two tracks judge {work.name} of {model.identity.name} by different thresholds, and their jobs "
                    "would pool. Run them as two plans: neither measures again what the other has."
                )
            self._limits += _limits(entry, group.position)
            if reason := self._refusal(group.spec.model, group.files, target, work):
                self._gaps.append(Gap(**dict(group.position), state="not_applicable", reason=reason))
            elif not work.rows:
                self._add_empty_buckets(group.position, work)
            elif self.plan.share_quality and work.scores_answers and count == 1 and target.engine.scores_tokens:
                self.shareable.append(group)
            else:
                self.add_group(group)

    def add_fingerprint(self, model: AnyModel, work: WorkloadSpec) -> None:
        """Set a model's fingerprint aside for each target, in case it shares work with another."""
        protocol = self.plan.protocol.model_copy(update={"warmups": 0, "cooldown": "never"})
        self.fingerprints += [_job_group(model, work, target, protocol, 1) for target in self._serving(model, work)]

    def add_group(self, group: JobGroup) -> None:
        if not isinstance(group.target, Target):
            self.paid_groups.append(group)
            return
        for entry, spec in self._replicates(group):
            once = spec.cache_key() if entry.origin == "new" else entry.job_id
            if once not in self._jobs or self._jobs[once].entry.origin == "earlier":
                self._jobs[once] = PlannedJob(entry, spec, group.files, group.target)

    def add_reference(self, model: ResolvedModel, work: WorkloadSpec, rows_for: RowsFor) -> None:
        """Let the model's reference answer the same rows on this machine, if they are scored."""
        is_scored = work.rows and all(bucket.kind == "quality" for bucket in work.buckets)
        reference = reference_as_model(model, work, rows_for) if is_scored else None
        if reference is None or reference.identity.hashes == model.identity.hashes:
            return
        identity = reference.identity.model_copy(update={"name": self._names.of(reference.identity)})
        protocol = self.plan.protocol.model_copy(update={"fixed_performance": False})
        runtime = reference.engine.identity(None, protocol)
        host = Host().probe()
        target = Target("host", host.id, reference.engine, runtime, None, host)
        spec = JobSpec(
            model=identity,
            device_id=target.device_id,
            runtime=runtime,
            protocol=protocol,
            workloads=[reference.work],
            replicate=1,
        )
        self.add_group(JobGroup(_position(identity.name, target, work.name), spec, 1, reference.files, target))
        link = ReferenceLink(model=model.identity.name, reference=identity.name)
        if link not in self._references:
            self._references.append(link)

    @cached_property
    @one_listing()
    def paid_jobs(self) -> list[PaidJob]:
        """Each paid replicate, once all work is added. Tracks that ask for the same work share it."""
        groups = dict[str, JobGroup]()
        counts = Counter[str]()
        for group in self.paid_groups:
            groups.setdefault(group.key, group)
            counts[group.key] = max(counts[group.key], group.replicates)
        return [job for key, group in groups.items() for job in group.paid_jobs(counts[key], self.store, self.fresh)]

    def paid_entries(self, reserved: Sequence[PaidRun]) -> list[GridJob]:
        """List the shards that the store has of the paid jobs, and those that the reserved runs will add."""
        groups = {job.key: job.group for job in self.paid_jobs}
        asked = {(job.key, job.replicate) for job in self.paid_jobs}
        with one_listing():
            entries = {
                job_id: group.entry(job_id, replicate, "cached" if (key, replicate) in asked else "earlier")
                for key, group in groups.items()
                for job_id, (replicate, _) in group.shards(self.store).items()
            }
        for shard in (shard for run in reserved for shard in run.claims if shard.work in groups):
            job_id = shard.folder.removeprefix("raw/")
            entries[job_id] = groups[shard.work].entry(job_id, shard.replicate, "new")
        return list(entries.values())

    def finish(self, reserved: Sequence[PaidRun] = ()) -> tuple[Grid, list[PlannedJob]]:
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
            jobs=[*(job.entry for job in jobs), *self.paid_entries(reserved)],
            gaps=gaps,
            limits=self._limits,
            references=self._references,
            label=self.plan.label,
            title=self.plan.title,
            device_names=self.device_names,
            plan_limits=self.plan.limits,
            precision=Precision(target=self.plan.precision, looks=looks_up_to(self.plan.max_replicates))
            if self.plan.precision
            else None,
        )
        return grid, [job for job in jobs if job.entry.origin != "earlier"]

    def _thresholds_at(self, group: JobGroup) -> Thresholds:
        """Return the thresholds that were first asked for this work. Jobs that pool are judged alike."""
        return self._thresholds.setdefault((group.position, group.spec.protocol_sha256), group.spec.protocol.thresholds)

    def _serving(self, model: AnyModel, work: WorkloadSpec) -> Iterator[Destination]:
        """Yield each target with the engine for this model. One that has none gets a gap."""
        for default in self.targets:
            try:
                target = serving(default, model, work, self.plan)
            except NoEngineError as error:
                position = _position(model.identity.name, default, work.name)
                self._gaps.append(Gap(**dict(position), state="failed", reason=without_local_names(str(error))))
                continue
            line = engine_line(target)
            if line not in self._engine_lines:
                self._engine_lines.add(line)
                log.info("%s", line)
            yield target

    def _refusal(self, model: ModelIdentity, files: ModelFiles, target: Destination, work: WorkloadSpec) -> str | None:
        if why := backend_refusal(target, model, files):
            return why
        if not self.plan.force_fit and (misfit := target.misfit(model)):
            return f"The model is predicted not to fit. {misfit} To try it all the same, pass {Option.FORCE_FIT}."
        return engine_refusal(target, files, work)

    def _add_empty_buckets(self, position: GridPosition, work: WorkloadSpec) -> None:
        for bucket in work.buckets:
            why = {"reason": bucket.not_applicable, "bucket": bucket.name, "ineligible": bucket.ineligible}
            self._gaps.append(Gap.model_validate({**dict(position), **why, "state": "not_applicable"}))

    def _replicates(self, group: JobGroup) -> Iterator[tuple[GridJob, JobSpec]]:
        stored = stored_replicates(self.store, group.spec)
        # Two runs at once can each have measured a replicate. One of them answers for it, and both are pooled.
        answering = dict(stored)
        wanted = set(range(1, group.replicates + 1))
        if self.fresh:
            wanted = (wanted - answering.keys()) or {max(answering) + 1}
        thresholds = self._thresholds_at(group)
        new = [(number, "") for number in wanted - answering.keys()]
        for number, job_id in sorted(stored + new):
            spec = group.spec.model_copy(update={"replicate": number})
            origin = (
                "new" if not job_id else "cached" if number in wanted and job_id == answering[number] else "earlier"
            )
            entry = group.entry(job_id or new_job_id(spec), number, origin)
            yield entry.model_copy(update={"thresholds": thresholds}), spec


def _job_group(model: AnyModel, work: WorkloadSpec, target: Destination, protocol: Protocol, count: int) -> JobGroup:
    identity = model.identity_for(target.engine.holds_tokenizer, work)
    if identity.chat_template_sha256 and not work.uses_chat_template:
        # The key must not depend on whether this machine may read a gated template.
        identity = identity.model_copy(update={"chat_template_sha256": None})
    spec = JobSpec(
        model=identity,
        device_id=target.device_id,
        runtime=target.runtime,
        protocol=protocol,
        workloads=[work if isinstance(target, Target) else with_modes_together(work)],
        replicate=1,
    )
    return JobGroup(_position(identity.name, target, work.name), spec, count, model.files_for(work), target)


def _limits(entry: WorkloadEntry, position: GridPosition) -> list[Limit]:
    """Return the gates of a workload. Work that becomes no job has them too, and so misses them."""
    by_metric = {"kl_nats": {"at_most": entry.max_kl}, "cosine": {"at_least": entry.min_cosine}}
    stated = {metric: bound for metric, bound in by_metric.items() if None not in bound.values()}
    own = [metric for metric in stated if metric in find_workload(position.workload).scores] or stated
    return [Limit(**dict(position), metric=metric, **stated[metric]) for metric in own]


def _leaves_methods_out(model: ResolvedModel, work: WorkloadSpec) -> bool:
    return len(work.methods) == 1 and len(model.program.methods) > 1 and not model.entry.method


def _position(model: str, target: Destination, workload: str) -> GridPosition:
    return GridPosition(model=model, device=target.label, executorch=target.runtime.executorch, workload=workload)
