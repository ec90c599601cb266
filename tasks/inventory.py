"""Gathers what a plan names: runtimes, models and rows."""

from pathlib import Path

from execubench.host.runtime import HostRuntime, ensure_runtime
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.plans.grid import choose_rows
from execubench.schemas.plan import ModelEntry, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.tasks.stage import stage


@stage("prepare_runtime", "runtime {version}")
def prepare_runtime(version: str) -> HostRuntime:
    return ensure_runtime(version)


@stage("inventory", "inventory {entry.model}")
def inventory(entry: ModelEntry, runtime: HostRuntime, store: Path | None = None) -> ResolvedModel:
    return resolve_model(entry, runtime, store)


@stage("select_rows", "rows of {entry.name} for {model.identity.name}")
def select_rows(entry: WorkloadEntry, model: ResolvedModel, seed: int, data_dir: Path | None) -> WorkloadSpec:
    return choose_rows(entry, model, seed, data_dir)
