"""One comparison: both arms on one unit, in ABBA order, until a look gives a verdict."""

import secrets
import shutil
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import cycle
from pathlib import Path
from typing import Any

from execubench.devices.base import Device
from execubench.errors import ExecubenchError
from execubench.harness.job import STEPS_BEFORE_ROWS, Job, LaunchSetup, recording_the_end, run_job
from execubench.harness.pairs.launches import (
    Launch,
    first_difference,
    is_settled,
    launch_name,
    profile_name,
    quality_name,
    replies_of,
    side_at,
    transient_failure,
)
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.comparison import SIDES, ComparisonRecord, ComparisonSpec, Side
from execubench.schemas.job import FarmOrigin, JobSpec
from execubench.store.raw import OUTPUTS, RawJob
from execubench.store.records import write_record
from execubench.store.seal import seal

RECORD = "comparison.json"
Steps = Generator[None, None, None]


def run_comparison(
    spec: ComparisonSpec, folder: Path, setups: Sequence[LaunchSetup], device: Device, farm: FarmOrigin | None = None
) -> ComparisonRecord:
    """Fill a new folder, ready to be sealed. Failures are handled as by ``run_job``."""
    folder.mkdir(parents=True)
    comparison = _Comparison(spec, folder, dict(zip(SIDES, setups, strict=True)), device, farm)
    with recording_the_end(comparison.write, device, "comparison"):
        comparison.run()
    return comparison.record


@dataclass
class _Comparison:
    spec: ComparisonSpec
    folder: Path
    setups: dict[Side, LaunchSetup]
    device: Device
    farm: FarmOrigin | None

    def __post_init__(self) -> None:
        self.arms = dict(zip(SIDES, self.spec.arms, strict=True))
        self.first = secrets.choice(SIDES)
        self.launches: dict[Side, list[Launch]] = {side: [] for side in SIDES}
        self.facts: dict[str, Any] = {"id": self.folder.name, "started": datetime.now(UTC), "first": self.first}
        self.write("running")

    def run(self) -> None:
        for pairs in range(1, max(self.spec.design.critical_t) + 1):
            # Both arms are tried even if the first fails: a model that only one can load is a finding.
            pair = self._launch_pair(2 * pairs - 2)
            if any(launch.error for launch in pair):
                self._require_a_finding()
                return
            if pairs == 1:
                self._answer()
                self._profile()
            if pairs in self.spec.design.critical_t and is_settled(
                self.launches["a"], self.launches["b"], self.spec.design
            ):
                return

    def write(self, state: str, failure: str | None = None) -> None:
        known = {**self.facts, "farm": self.farm, "spec": self.spec, "state": state, "failure": failure}
        self.record = ComparisonRecord.model_validate(known)
        write_record(self.folder / RECORD, self.record)

    def _require_a_finding(self) -> None:
        """Fail the comparison if a launch failed through no fault of its arm, so that it is not cached."""
        self.device.run("true")  # Raises if the device has gone.
        if launch := transient_failure(self.launches["a"], self.launches["b"]):
            name = launch.raw.folder.name
            self.facts["failed_launch"] = name
            raise ExecubenchError(f"Launch {name} failed, and the cause may be transient. Run again. {launch.error}")

    def _launch_pair(self, first_number: int) -> list[Launch]:
        sides = {number: side_at(number, self.first) for number in (first_number, first_number + 1)}
        folders = {side: self.folder / launch_name(number, side) for number, side in sides.items()}
        with ExitStack() as stack:
            for folder in folders.values():
                stack.callback(_close_folder, folder, keep_outputs=first_number == 0)
            if self.spec.design.order == "turns":
                self._run_in_turns(folders)
            else:
                for side, folder in folders.items():
                    self._run(self.arms[side].launch, folder, side)
        pair = {side: Launch(RawJob(folder)) for side, folder in folders.items()}
        for side, launch in pair.items():
            self.launches[side].append(launch)
        return list(pair.values())

    def _run_in_turns(self, folders: Mapping[Side, Path]) -> None:
        def steps(side: Side, is_second: bool) -> Steps:
            setup = self.setups[side]
            job = Job(self.arms[side].launch, folders[side], self.farm)
            yield from job.steps(setup.files, self.device, setup.engine, is_second)

        first, second = folders
        rows = len(self.arms[first].launch.workloads[0].rows)
        take_turns(steps(first, is_second=False), steps(second, is_second=True), STEPS_BEFORE_ROWS + rows)

    def _answer(self) -> None:
        """Run the quality rows.

        They come between the first two pairs, so that a job that runs out of time has its answers.
        """
        replies = []
        for side in SIDES:
            jobs = [self._job(quality_name(n, side), each, side) for n, each in enumerate(self.arms[side].quality)]
            replies.append(replies_of([self.launches[side][0].raw, *jobs]))
        if tokenizer := self.setups["a"].files.tokenizer:
            self.facts["first_difference"] = first_difference(replies[0], replies[1], Tokenizer(tokenizer))

    def _profile(self) -> None:
        for side, arm in self.arms.items():
            if arm.profile:
                self._job(profile_name(side), arm.profile, side)

    def _job(self, name: str, spec: JobSpec, side: Side) -> RawJob:
        folder = self.folder / name
        try:
            self._run(spec, folder, side)
        finally:
            _close_folder(folder, keep_outputs=False)
        raw = RawJob(folder)
        if raw.job.files_changed:
            self.facts["failed_launch"] = name
            raise ExecubenchError(raw.job.failure)
        return raw

    def _run(self, spec: JobSpec, folder: Path, side: Side) -> None:
        setup = self.setups[side]
        run_job(spec, folder, setup.files, self.device, setup.engine, self.farm)


def _close_folder(folder: Path, keep_outputs: bool) -> None:
    if folder.exists():
        if not keep_outputs:
            shutil.rmtree(folder / OUTPUTS, ignore_errors=True)
        seal(folder)


def take_turns(first: Steps, second: Steps, steps: int) -> None:
    """Take two jobs through their steps in ABBA order, both loaded, so that both meet the same noise.

    If one fails, the other goes on alone. The first ends last, since it keeps the device's settings for both.
    """
    with closing(first), closing(second):
        orders = cycle([(first, second), (second, first)])
        for _ in range(steps):
            for job in next(orders):
                next(job, None)
        for job in (second, first):
            next(job, None)
