"""Gathers what a plan names: devices with their engines, models and rows."""

from collections.abc import Sequence
from pathlib import Path

from execubench.devicefarm.site import Site
from execubench.devicefarm.target import any_targets
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.plans.grid import choose_rows
from execubench.plans.targets import Destination
from execubench.schemas.plan import ModelEntry, Plan, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.tasks.stage import stage


@stage("prepare_device", "prepare {name}")
def prepare_device(name: str, plan: Plan, site: Site | None = None) -> Sequence[Destination]:
    return any_targets(name, plan, site or Site.from_environment())


@stage("inventory", "inventory {entry.model}")
def inventory(entry: ModelEntry, backends: set[str] | None, store: Path | None = None) -> ResolvedModel:
    return resolve_model(entry, backends, store)


@stage("select_rows", "rows of {entry.name} for {model.identity.name}")
def select_rows(entry: WorkloadEntry, model: ResolvedModel, seed: int, data_dir: Path | None) -> WorkloadSpec:
    return choose_rows(entry, model, seed, data_dir)
