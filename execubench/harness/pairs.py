"""One comparison: both arms on one unit, pair after pair, until each time has a verdict."""

import secrets
import shutil
import time
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any

from execubench.common.text import shared_length
from execubench.devices.base import Device
from execubench.errors import ExecubenchError
from execubench.harness.job import STEPS_BEFORE_ROWS, Job, LaunchSetup, recording_the_end, run_job
from execubench.harness.ratios import Launch, open_stages
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.job import FarmOrigin, JobSpec
from execubench.schemas.pairs import (
    SIDES,
    STAGES,
    ArmSpec,
    ComparisonRecord,
    ComparisonSpec,
    Side,
    Stage,
    TokenDifference,
)
from execubench.schemas.protocol import Thresholds
from execubench.store.raw import OUTPUTS, RawJob
from execubench.store.records import seal, write_record

Replies = dict[str, str]

RECORD = "comparison.json"
# A comparison that is younger than this goes on past its last due look.
QUICK_S = 45
Steps = Generator[None, None, None]


def launch_name(number: int, side: Side) -> str:
    return f"{number:03}-{side}"


def quality_name(index: int, side: Side) -> str:
    return f"quality-{index}-{side}"


def outputs_name(side: Side) -> str:
    return f"outputs-{side}"


def profile_name(side: Side) -> str:
    return f"profile-{side}"


def sustained_name(side: Side) -> str:
    return f"sustained-{side}"


def untimed_jobs(arm: ArmSpec, side: Side) -> dict[str, JobSpec]:
    """Return the jobs that an arm runs once, by their folders."""
    jobs = {quality_name(index, side): spec for index, spec in enumerate(arm.quality)}
    others = {outputs_name(side): arm.outputs, profile_name(side): arm.profile, sustained_name(side): arm.sustained}
    return jobs | {name: spec for name, spec in others.items() if spec}


def with_stages(launch: JobSpec, stages: Collection[Stage]) -> JobSpec:
    """Return a launch in short turns with only some stages. The prefill that a decode needs stays, and is not timed."""
    (work,) = launch.workloads
    if not work.is_in_short_turns:
        return launch
    rows = []
    for row, following in zip_longest(work.rows, work.rows[1:]):
        if row.data["stage"] in stages:
            rows.append(row)
        elif following and following.data["stage"] in stages and row.data["stage"] == "prefill":
            rows.append(row.model_copy(update={"data": row.data | {"stage": None}}))
    return launch.model_copy(update={"workloads": [work.model_copy(update={"rows": rows})]})


def side_at(number: int, first: Side) -> Side:
    """Return the arm of a launch, counted from 0. With `a` first: ABBA ABBA."""
    return first if number % 4 in (0, 3) else "b" if first == "a" else "a"


def transient_failure(a: Sequence[Launch], b: Sequence[Launch]) -> Launch | None:
    """Return a launch whose failure says nothing of its build: it came after a good one, the clock was stepped,
    or its files changed."""
    for side in (a, b):
        for earlier_launches, launch in enumerate(side):
            clock_stepped = any(each.left_out == "clock_disagreement" for each in launch.measurements)
            if launch.error and (earlier_launches or clock_stepped or launch.raw.job.files_changed):
                return launch
    return None


def launches_in(folder: Path, side: Side, thresholds: Thresholds | None = None) -> list[Launch]:
    return [Launch(RawJob(each, thresholds)) for each in sorted(folder.glob(f"[0-9][0-9][0-9]-{side}/"))]


def replies_of(jobs: Sequence[RawJob]) -> Replies:
    """Return the first reply of each row, since later turns have other prompts once one reply differs.

    The repetitions of a speed prompt count as one.
    """
    replies = {}
    for raw in jobs:
        answered = [each for each in raw.requests if each.phase == "measure" and each.status == "ok"]
        if raw.job.spec.workloads[0].is_in_short_turns and answered:
            pieces = [answered[0], *takewhile(attrgetter("reuse_cache"), answered[1:])]
            replies[f"speed {answered[0].bucket} 0"] = "".join(each.reply for each in pieces)
            continue
        for each in answered:
            if not (each.step or each.execution or each.scored) and (each.workload != "speed" or each.row == "0"):
                replies[f"{each.workload} {each.bucket} {each.row}"] = each.reply
    return replies


def partings(a: Replies, b: Replies) -> Iterator[tuple[str, int]]:
    """Yield each row whose replies differ, with the characters that they share."""
    return ((row, shared_length(a[row], b[row])) for row in a if row in b and a[row] != b[row])


def first_difference(a: Replies, b: Replies, tokenizer: Tokenizer) -> TokenDifference | None:
    """Return the earliest difference of any row."""
    found = [
        TokenDifference(
            row=row, characters=characters, token=shared_length(tokenizer.encode(a[row]), tokenizer.encode(b[row]))
        )
        for row, characters in partings(a, b)
    ]
    return min(found, key=lambda each: each.token, default=None)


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
        design = self.spec.design
        stages: Collection[Stage] = STAGES
        started = time.monotonic()
        for pairs in range(1, max(design.critical_t) + 1):
            # Both arms are tried even if the first fails: a model that only one can load is a finding.
            pair = self._launch_pair(2 * pairs - 2, stages)
            if any(launch.error for launch in pair):
                self._require_a_finding()
                return
            if pairs == 1:
                self._run_untimed_jobs()
            if pairs in design.critical_t:
                is_quick = time.monotonic() - started < QUICK_S
                stages = open_stages(self.launches["a"], self.launches["b"], design, is_quick)
                if not stages:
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

    def _launch_pair(self, first_number: int, stages: Collection[Stage]) -> list[Launch]:
        sides = {number: side_at(number, self.first) for number in (first_number, first_number + 1)}
        folders = {side: self.folder / launch_name(number, side) for number, side in sides.items()}
        specs = {side: with_stages(arm.launch, stages) for side, arm in self.arms.items()}
        with ExitStack() as stack:
            for folder in folders.values():
                stack.callback(_close_folder, folder, keep_outputs=first_number == 0)
            if self.spec.design.order == "turns":
                self._run_in_turns(specs, folders)
            else:
                for side, folder in folders.items():
                    self._run(specs[side], folder, side)
        pair = {side: Launch(RawJob(folder)) for side, folder in folders.items()}
        for side, launch in pair.items():
            self.launches[side].append(launch)
        return list(pair.values())

    def _run_in_turns(self, specs: Mapping[Side, JobSpec], folders: Mapping[Side, Path]) -> None:
        def steps(side: Side, is_second: bool) -> Steps:
            setup = self.setups[side]
            job = Job(specs[side], folders[side], self.farm)
            yield from job.steps(setup.files, self.device, setup.engine, is_second)

        first, second = folders
        (work,) = specs[first].workloads
        # A short turn that follows one of its own arm finds the processor's caches warm, which the other's does not.
        # So ABBA spread decode by 0.019, against 0.011 in ABAB.
        swaps = not work.is_in_short_turns
        take_turns(
            steps(first, is_second=False), steps(second, is_second=True), STEPS_BEFORE_ROWS + len(work.rows), swaps
        )

    def _run_untimed_jobs(self) -> None:
        """They come between the first two pairs, so that a comparison that runs out of time has its answers."""
        replies = []
        for side, arm in self.arms.items():
            jobs = [self._job(name, spec, side) for name, spec in untimed_jobs(arm, side).items()]
            replies.append(replies_of([self.launches[side][0].raw, *jobs[: len(arm.quality)]]))
        if (tokenizer := self.setups["a"].files.tokenizer) and not self.arms["a"].launch.is_tensor:
            self.facts["first_difference"] = first_difference(replies[0], replies[1], Tokenizer(tokenizer))

    def _job(self, name: str, spec: JobSpec, side: Side) -> RawJob:
        folder = self.folder / name
        try:
            self._run(spec, folder, side)
        finally:
            _close_folder(folder, keep_outputs=name != profile_name(side))
        raw = RawJob(folder)
        if raw.job.files_changed:
            self.facts["failed_launch"] = name
            raise ExecubenchError(raw.job.failure)
        return raw

    def _run(self, spec: JobSpec, folder: Path, side: Side) -> None:
        setup = self.setups[side]
        run_job(spec, folder, setup.files, self.device, setup.engine, self.farm, times_cold_load=False)


def _close_folder(folder: Path, keep_outputs: bool) -> None:
    if folder.exists():
        if not keep_outputs:
            shutil.rmtree(folder / OUTPUTS, ignore_errors=True)
        seal(folder)


def take_turns(first: Steps, second: Steps, steps: int, swaps: bool) -> None:
    """Take two jobs through their steps, both loaded, so that both meet the same noise: ABAB, or with ``swaps`` ABBA.

    If one fails, the other goes on alone. The first ends last, since it keeps the device's settings for both.
    """
    with closing(first), closing(second):
        for step in range(steps):
            for job in (second, first) if swaps and step % 2 else (first, second):
                next(job, None)
        for job in (second, first):
            next(job, None)
