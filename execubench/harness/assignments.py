"""What the harness is told to do, and doing it. This machine and a test host both come through here."""

from pathlib import Path

from pydantic import Field

from execubench.devices.base import Device, as_rehearsal
from execubench.harness.job import LaunchSetup, recording_the_end, run_job
from execubench.harness.pairs import run_comparison
from execubench.schemas.base import Model, Positive, Sha256, Text
from execubench.schemas.farm import Folder
from execubench.schemas.job import FarmOrigin, JobSpec
from execubench.schemas.pairs import ComparisonSpec
from execubench.store.raw import PROBE
from execubench.store.records import write_record

DEVICE = "device.json"


class Assignment(Model):
    """One folder to fill. With neither a job's spec nor a comparison, it is a probe."""

    folder: Folder
    spec: JobSpec | None = None
    comparison: ComparisonSpec | None = None
    setups: list[LaunchSetup] = Field(default_factory=list)
    """One for a job, or one for each arm."""

    @property
    def job_specs(self) -> list[JobSpec]:
        if self.comparison:
            return [spec for arm in self.comparison.arms for spec in arm.jobs]
        return [self.spec] if self.spec else []


class Download(Model):
    path: Path
    url: Text = Field(repr=False)
    sha256: Sha256
    bytes: Positive


class RunInstructions(Model):
    """All that a test host is told. Its paths start from the test package's folder."""

    origin: FarmOrigin
    assignments: list[Assignment]
    downloads: list[Download] = Field(default_factory=list)
    stop_after_s: Positive | None
    """From the start of the test spec. Null lets Device Farm end the job."""
    device: Text = "adb"
    unit_salt: Text = Field(repr=False)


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
