"""Gathers what a plan names: devices with their engines, models and rows."""

from collections.abc import Sequence
from pathlib import Path

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.target import any_targets
from execubench.devices.build import keep_record
from execubench.harness.assignments import DEVICE
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.plans.assembly import find_model
from execubench.plans.rows import AnyModel, choose_rows
from execubench.plans.targets import Destination
from execubench.schemas.device import DeviceRecord
from execubench.schemas.plan import ModelEntry, Plan, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.store.base import Store
from execubench.store.records import read_record
from execubench.tasks.stage import stage


@stage("prepare_device", "prepare {name}")
def prepare_device(name: str, plan: Plan, site: Site | None = None) -> Sequence[Destination]:
    return any_targets(name, plan, site or Site.from_environment())


@stage("record_device", "record {folder}")
def record_device(folder: str, store: Store) -> DeviceRecord:
    """Add the device of a probe's folder to the store's registry."""
    record = read_record(store.folder(folder) / DEVICE, DeviceRecord)
    keep_record(record, store.root)
    return record


@stage("inventory", "inventory {entry.model}")
def inventory(entry: ModelEntry, backends: set[str] | None, store: Path | None = None) -> ResolvedModel:
    return resolve_model(entry, backends, store)


@stage("inventory", "inventory {entry.model}")
def inventory_or_pin(entry: ModelEntry, backends: set[str] | None, store: Path, needs_file: bool) -> AnyModel:
    return find_model(entry, backends, store, needs_file)


@stage("select_rows", "rows of {entry.name} for {model.identity.name}")
def select_rows(entry: WorkloadEntry, model: AnyModel, seed: int, data_dir: Path | None) -> WorkloadSpec:
    return choose_rows(entry, model, seed, data_dir)
