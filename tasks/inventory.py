"""Gathers what a plan names: devices with their engines, models and rows."""

from execubench.devices.phones import keep_record
from execubench.harness.assignments import DEVICE
from execubench.plans.assembly import PlanningSteps, find_model
from execubench.plans.rows import choose_rows
from execubench.plans.targets import find_targets
from execubench.schemas.device import DeviceRecord
from execubench.store.base import Store
from execubench.store.records import read_record
from execubench.tasks.stage import stage

PLANNING_TASKS = PlanningSteps(
    targets=stage("prepare_device", "prepare {name}")(find_targets),
    model=stage("inventory", "inventory {entry.model}")(find_model),
    rows=stage("select_rows", "rows of {entry.name} for {model.identity.name}")(choose_rows),
)


@stage("record_device", "record {folder}")
def record_device(folder: str, store: Store) -> DeviceRecord:
    """Add the device of a probe's folder to the store's registry."""
    record = read_record(store.folder(folder) / DEVICE, DeviceRecord)
    keep_record(record, store.root)
    return record
