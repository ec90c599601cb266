"""The nightly scan: pin again, show the difference, and measure only what is new."""

import json
import logging
from datetime import UTC, datetime
from pathlib import Path

from execubench.common.hashing import sha256_json
from execubench.devices.registry import kind_of
from execubench.errors import IncompleteRunError
from execubench.flows.benchmark import benchmark
from execubench.flows.parameters import StoreAddress
from execubench.flows.resilient import resilient_flow
from execubench.flows.scan import scan
from execubench.flows.units import HOOKS
from execubench.models.inventory.pins import DEFAULT_ORGANISATION, inventory_path
from execubench.models.inventory.scan import previous_inventory
from execubench.schemas.inventory import Inventory, ModelPin
from execubench.schemas.plan import FarmSettings, ModelEntry, Plan, WorkloadEntry
from execubench.store.base import Store
from execubench.store.opening import open_store

log = logging.getLogger(__name__)

WORKLOADS = (WorkloadEntry(name="speed", prompt_tokens=[128, 512], steps=[64], rows=5), WorkloadEntry(name="smoke"))


@resilient_flow(name="nightly-scan", flow_run_name="nightly scan of {organisation}", **HOOKS)
def nightly_scan(
    store: StoreAddress,
    organisation: str = DEFAULT_ORGANISATION,
    benchmark_new: bool = False,
    workloads: list[WorkloadEntry] | None = None,
    devices: list[str] | None = None,
    apk: str | None = None,
    max_device_minutes: float | None = None,
    allow_removed: bool = False,
    data_dir: Path | None = None,
    skip: list[str] | None = None,
) -> list[str]:
    """Pin every export of a Hub organisation, show what changed, and benchmark the files whose sha256 is new.

    Args:
        store: The folder or s3:// address whose inventory is brought up to date.
        organisation: The Hub organisation or user.
        benchmark_new: Benchmark each XNNPACK file that no earlier scan has seen. The first scan only takes note.
        workloads: By default, a short speed workload and smoke.
        devices: By default, this machine. Those in Device Farm are used only if there is a ceiling.
        apk: The worker's path of ExecuServe, for phones.
        max_device_minutes: The ceiling for one night.
        allow_removed: Drop the pins of exports that are no longer published.
        data_dir: A folder with local dataset files.
        skip: Repositories that are not read, and whose pins stay as they are.
    """
    opened = open_store(store)
    path = inventory_path(opened.root, organisation)
    note = f"nightly/{path.name}"
    if (before := previous_inventory(path)).files and opened.read_document(note) is None:
        _mark_seen(opened, note, before)
    for line in scan(opened.address, organisation, allow_removed=allow_removed, skip=skip, keep_going=True).kept:
        log.warning("Left as it was: %s", line)
    after = previous_inventory(path)
    seen = json.loads(opened.read_document(note) or "null")
    new = [pin for pin in after.files if seen is not None and pin.sha256 not in seen and pin.backend == "xnnpack"]
    if not (new and benchmark_new):
        _mark_seen(opened, note, after)
        return []
    try:
        benchmark(_plan(new, workloads, devices, max_device_minutes, apk), opened.address, data_dir)
    except IncompleteRunError as error:  # A job that fails has had its turn. All else is tried again tomorrow.
        unread = {gap.model for gap in error.outcome.grid.gaps if gap.state == "failed"}
        _mark_seen(opened, note, Inventory(files=[pin for pin in after.files if pin.name not in unread]))
        raise
    _mark_seen(opened, note, after)
    return [pin.name for pin in new]


def _plan(
    pins: list[ModelPin],
    workloads: list[WorkloadEntry] | None,
    devices: list[str] | None,
    ceiling: float | None,
    apk: str | None,
) -> Plan:
    allowed = [each for each in devices or [] if ceiling is not None or kind_of(each) != "farm"]
    if len(allowed) < len(devices or []):
        log.warning("There is no ceiling, so Device Farm is left out")
    on_phones = any(kind_of(each) != "host" for each in allowed)
    return Plan(
        models=[ModelEntry(model=pin.name) for pin in pins],
        workloads=workloads or list(WORKLOADS),
        devices=allowed or ["host"],
        apk=apk if on_phones else None,
        max_device_minutes=ceiling,
        # A campaign keeps its models, so other files need another campaign.
        farm=FarmSettings(campaign=f"nightly {sha256_json([pin.content for pin in pins])[:12]}"),
        label=f"nightly {datetime.now(UTC):%Y-%m-%d}",
    )


def _mark_seen(store: Store, note: str, inventory: Inventory) -> None:
    hashes = {pin.sha256 for pin in inventory.files}
    store.update_document(note, lambda text: json.dumps(sorted({*json.loads(text or "[]"), *hashes})))
