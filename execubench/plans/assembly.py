"""Walks a plan's tracks, models and workloads into a grid. The flow passes its tasks in as the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from execubench.errors import ExecubenchError, in_words
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.plans.grid import GridBuilder, choose_rows
from execubench.plans.targets import Destination, find_targets
from execubench.plans.tracks import tracks_of
from execubench.schemas.plan import ModelEntry, Plan, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.store.base import Store
from execubench.workloads.registry import find_workload


@dataclass(frozen=True)
class PlanningSteps:
    targets: Callable[[str, Plan], Sequence[Destination]] = find_targets
    model: Callable[[ModelEntry, set[str] | None, Path], ResolvedModel] = resolve_model
    rows: Callable[[WorkloadEntry, ResolvedModel, int, Path | None], WorkloadSpec] = choose_rows


def assemble(plan: Plan, store: Store, fresh: bool, data_dir: Path | None, steps: PlanningSteps) -> GridBuilder:
    """Add a plan's work to a new grid. What goes wrong with one model or workload becomes a gap."""
    builder = GridBuilder(plan, store, fresh, [])
    models = dict[str, ResolvedModel]()
    for _, track in tracks_of(plan):
        builder.plan = track
        builder.targets = [target for device in track.devices for target in steps.targets(device, track)]
        for entry in track.models:
            try:
                if (key := entry.model_dump_json()) not in models:
                    models[key] = builder.named(steps.model(entry, builder.backends, store.root))
            except Exception as error:  # noqa: BLE001
                for workload in track.workloads:
                    # Unlike a dataset, a model that can't be had is a failure.
                    builder.add_gap(
                        Path(entry.model).name or entry.model, workload.name, ExecubenchError(in_words(error))
                    )
            else:
                _add_model(builder, models[key], data_dir, steps)
    return builder


def _add_model(builder: GridBuilder, model: ResolvedModel, data_dir: Path | None, steps: PlanningSteps) -> None:
    for workload in builder.plan.workloads:
        try:
            work = steps.rows(workload, model, builder.plan.protocol.seed, data_dir)
            found = find_workload(work.name)
            for part in found.split(work):
                builder.add_work(model, workload, part)
            if not found.needs_reference:
                builder.add_reference(model, work)
        except Exception as error:  # noqa: BLE001
            builder.add_gap(model.identity.name, workload.name, error)
