"""Carries out a job, a comparison or a probe. This machine and a test host both come through here."""

from pathlib import Path

from execubench.devices.base import Device, as_rehearsal
from execubench.harness.failure import recording_the_end
from execubench.harness.instructions import Assignment
from execubench.harness.job import run_job
from execubench.harness.pairs.comparison import run_comparison
from execubench.schemas.job import FarmOrigin
from execubench.store.raw import PROBE
from execubench.store.records import write_record

DEVICE = "device.json"


def run_assignment(assignment: Assignment, folder: Path, device: Device, farm: FarmOrigin | None = None) -> str | None:
    """Fill a new folder, ready to be sealed. Return why the work failed, if it did."""
    if assignment.spec:
        (setup,) = assignment.setups
        return run_job(assignment.spec, folder, setup.files, device, setup.engine, farm).failure
    if assignment.comparison:
        return run_comparison(assignment.comparison, folder, assignment.setups, device, farm).failure
    return _run_probe(folder, device, farm)


def _run_probe(folder: Path, device: Device, farm: FarmOrigin | None) -> str | None:
    folder.mkdir(parents=True)
    failures = []
    with recording_the_end(lambda _state, failure: failures.append(failure), device, "probe"):
        record = device.probe(folder / PROBE)
        write_record(folder / DEVICE, as_rehearsal(record) if farm and farm.rehearsal else record)
    return failures[0]
