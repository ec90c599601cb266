"""Walks a plan's tracks, models and workloads into a grid. The flow passes its tasks in as the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from execubench.errors import ExecubenchError, UnavailableError, in_words
from execubench.models.files import names_with_folders
from execubench.models.resolve import PinnedModel, ResolvedModel, pinned_model, plain_pin, resolve_model
from execubench.plans.grid import GridBuilder
from execubench.plans.rows import AnyModel, choose_rows, needs_the_model_file
from execubench.plans.sharing import first_round
from execubench.plans.targets import Destination, Target, find_targets
from execubench.schemas.inventory import ModelPin
from execubench.schemas.plan import ModelEntry, Plan, ThreadCount, Track, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.store.base import Store, grids_in, one_listing
from execubench.workloads import fingerprint
from execubench.workloads.registry import find_workload, outline_of

FindModel = Callable[[ModelEntry, set[str] | None, Path, bool, ModelPin | None], AnyModel]

RECENT_RUNS = 30
WHOLE = Track(name="all")


def tracks_of(plan: Plan) -> list[tuple[Track, Plan]]:
    """Return each track with its plan, once for each of the plan's thread counts."""
    return [
        (track, _plan_of(track, plan, threads)) for track in plan.tracks or [WHOLE] for threads in plan.thread_counts
    ]


def all_devices(plan: Plan) -> list[str]:
    return list(dict.fromkeys(device for _, each in tracks_of(plan) for device in each.devices))


def _plan_of(track: Track, plan: Plan, threads: ThreadCount | None) -> Plan:
    keys = ("models", "workloads", "devices", "replicates", "engine")
    own = {key: value for key in keys if (value := getattr(track, key))}
    changed = track.protocol.model_dump(exclude_unset=True) if track.protocol else {}
    protocol = plan.protocol.model_copy(update=changed)
    return plan.model_copy(update={**own, "protocol": protocol, "threads": threads, "tracks": []})


def find_model(
    entry: ModelEntry, backends: set[str] | None, store: Path | None, needs_file: bool, booked: ModelPin | None = None
) -> AnyModel:
    """Find a model. Unless its file is needed on this machine, one that has a pin is not downloaded.

    ``booked`` is what its name means in a campaign, whatever the inventory says.
    """
    pin = None if needs_file else plain_pin(entry, store, booked)
    return pinned_model(entry, pin, backends) if pin else resolve_model(entry, backends, store, booked)


@dataclass(frozen=True)
class PlanningSteps:
    targets: Callable[[str, Plan], Sequence[Destination]] = find_targets
    model: FindModel = find_model
    rows: Callable[[WorkloadEntry, AnyModel, int, Path | None], WorkloadSpec] = choose_rows


@one_listing()
def assemble(
    plan: Plan, store: Store, fresh: bool, data_dir: Path | None, steps: PlanningSteps, dry_run: bool = False
) -> GridBuilder:
    """Add a plan's work to a new grid. What goes wrong with one model or workload becomes a gap.

    In a dry run, paid work whose files can't be had is outlined instead, and the cause is a blocker.
    """
    builder = GridBuilder(plan, store, fresh, [])
    models = dict[tuple[str, bool], AnyModel]()
    unnamed = (entry.model for _, track in tracks_of(plan) for entry in track.models if not entry.name)
    names = names_with_folders(unnamed, partial(_recent_names, store))
    for _, track in tracks_of(plan):
        builder.plan = track
        targets = [(device, target) for device in track.devices for target in steps.targets(device, track)]
        builder.targets = [target for _, target in targets]
        builder.device_names |= {each.device_id: name for key, each in targets if (name := plan.device_names.get(key))}
        builder.blockers += filter(None, (target.blocker for target in builder.targets))
        is_local = any(isinstance(target, Target) for target in builder.targets)
        needs_file = is_local or any(map(needs_the_model_file, track.workloads))
        rows = _Rows(builder, data_dir, steps, may_outline=dry_run and not needs_file)
        for entry in track.models:
            try:
                if (key := (entry.model_dump_json(), needs_file)) not in models:
                    model = steps.model(entry, builder.backends, store.root, needs_file, None)
                    models[key] = builder.named(model, entry.name or names.get(entry.model))
            except Exception as error:  # noqa: BLE001
                for workload in track.workloads:
                    # Unlike a dataset, a model that can't be had is a failure.
                    builder.add_gap(
                        entry.name or names.get(entry.model) or Path(entry.model).name or entry.model,
                        workload,
                        ExecubenchError(in_words(error)),
                    )
            else:
                _add_model(builder, models[key], rows)
    for group in first_round(builder.shareable, builder.fingerprints):
        builder.add_group(group)
    return builder


def _recent_names(store: Store) -> list[str]:
    """Return the names of the models in the store's last runs, the newest first."""
    grids = grids_in(sorted(store.folders("results"), reverse=True)[:RECENT_RUNS])
    return list(dict.fromkeys(job.model for grid in grids for job in grid.jobs))


@dataclass(frozen=True)
class _Rows:
    """Chooses the rows of one track."""

    builder: GridBuilder
    data_dir: Path | None
    steps: PlanningSteps
    may_outline: bool

    def of(self, entry: WorkloadEntry, model: AnyModel) -> WorkloadSpec:
        try:
            if isinstance(model, PinnedModel) and model.text_error:  # No task could do better.
                raise model.text_error
            return self.steps.rows(entry, model, self.builder.plan.protocol.seed, self.data_dir)
        except UnavailableError as error:
            if not self.may_outline:
                raise
            work = outline_of(entry, model.identity.window)
            causes = [error, model.template_error if work.scores_answers else None]
            self.builder.blockers += [str(cause) for cause in causes if cause]
            return work


def _add_model(builder: GridBuilder, model: AnyModel, rows: _Rows) -> None:
    shareable_before = len(builder.shareable)
    for workload in builder.plan.workloads:
        try:
            work = rows.of(workload, model)
            found = find_workload(work.name)
            for part in found.split(work):
                builder.add_work(model, workload, part)
            if isinstance(model, ResolvedModel) and not found.needs_reference and not work.is_outline:
                builder.add_reference(model, work, partial(rows.of, workload))
        except Exception as error:  # noqa: BLE001
            builder.add_gap(model.identity.name, workload, error)
    if len(builder.shareable) > shareable_before:
        builder.add_fingerprint(model, rows.of(WorkloadEntry(name=fingerprint.NAME), model))
