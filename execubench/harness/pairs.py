"""One comparison: both arms on one unit, in ABBA order, until a look at their paired ratios gives a verdict.

Times are computed afresh from the clock readings. The harness stops by the verdict, so this needs neither numpy nor
scipy.
"""

import math
import secrets
import shutil
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

from execubench.common.text import shared_length
from execubench.devices.base import Device
from execubench.engines.timing import latency_ms
from execubench.errors import ExecubenchError
from execubench.harness.job import STEPS_BEFORE_ROWS, Job, LaunchSetup, recording_the_end, run_job
from execubench.harness.measurement import Measurement, measurements
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.comparison import (
    SIDES,
    ComparisonRecord,
    ComparisonSpec,
    Design,
    Ratio,
    Side,
    TokenDifference,
    Verdict,
)
from execubench.schemas.job import FarmOrigin, JobSpec
from execubench.schemas.protocol import Thresholds
from execubench.schemas.request import RequestRecord
from execubench.store.raw import OUTPUTS, RawJob
from execubench.store.records import seal, write_record

WHOLE = "whole"
NO_SPEED = "No request gave a speed: each ended early, or was too short for the engine's clock."
MISCOUNTED = ("prompt_length", "uncertain_count")
Replies = dict[str, str]

Pairs = Sequence[tuple[float, float]]

RECORD = "comparison.json"
Steps = Generator[None, None, None]


def launch_name(number: int, side: Side) -> str:
    return f"{number:03}-{side}"


def quality_name(index: int, side: Side) -> str:
    return f"quality-{index}-{side}"


def profile_name(side: Side) -> str:
    return f"profile-{side}"


def side_at(number: int, first: Side) -> Side:
    """Return the arm of a launch, counted from 0. With `a` first: ABBA ABBA."""
    return first if number % 4 in (0, 3) else "b" if first == "a" else "a"


@dataclass(frozen=True)
class Launch:
    raw: RawJob
    bucket: str | None = None

    @cached_property
    def measurements(self) -> list[Measurement]:
        return [each for each in measurements(self.raw) if self.bucket in (None, each.request.bucket)]

    @property
    def requests(self) -> list[RequestRecord]:
        return [each.request for each in self.measurements if each.request.status == "ok"]

    @property
    def error(self) -> str | None:
        if self.raw.job.failure:
            return self.raw.job.failure
        if self.times():
            return None
        reasons = {each.left_out for each in self.measurements}
        if miscounted := sorted(reason for reason in reasons if reason in MISCOUNTED):
            return f"No request ran as planned ({', '.join(miscounted)}). See requests.jsonl."
        return NO_SPEED

    @property
    def has_only_totals(self) -> bool:
        return any(each.execution and not each.execution.latencies_ms for each in self.requests)

    def times(self, stage: str = WHOLE, by_mean: bool = False) -> list[float]:
        """Return the milliseconds of each request that counts."""
        found = (_stages_ms(each, by_mean).get(stage) for each in self.measurements if not each.left_out)
        return [each for each in found if each]

    def times_by_turn(self, stage: str) -> dict[str, float]:
        counted = (each for each in self.measurements if not each.left_out)
        return {each.request.row: time for each in counted if (time := _stages_ms(each, by_mean=False).get(stage))}


def _stages_ms(measured: Measurement, by_mean: bool) -> dict[str, float]:
    if measured.request.execution:
        return {WHOLE: latency_ms(measured.request.execution, by_mean)}
    derived = measured.derived
    if not derived.decode_tps or derived.ttft_ms is None:
        return {}
    decode_ms = 1000 * (derived.decode_steps or 0) / derived.decode_tps
    return {WHOLE: derived.ttft_ms + decode_ms, "prefill": derived.ttft_ms, "decode": decode_ms}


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


def medians(a: Sequence[Launch], b: Sequence[Launch], stage: str = WHOLE) -> tuple[list[float], list[float]]:
    """Return the median of each launch that has a time.

    If one arm's runner gives only means, means are taken of both.
    """
    by_mean = any(launch.has_only_totals for launch in (*a, *b))
    first, second = (
        [median(t) for each in side if not each.error and (t := each.times(stage, by_mean))] for side in (a, b)
    )
    return first, second


def paired_times(a: Sequence[Launch], b: Sequence[Launch], stage: str = WHOLE) -> list[tuple[float, float]]:
    """Pair the arms' times. A failure ends a comparison, so only its last launch can lack a partner."""
    if a and a[0].raw.job.spec.workloads[0].is_in_turns:
        return [
            _of_turns(x, y, stage) for x, y in zip(a, b, strict=False) if not (x.error or y.error) and x.times(stage)
        ]
    return list(zip(*medians(a, b, stage), strict=False))


def _of_turns(a: Launch, b: Launch, stage: str) -> tuple[float, float]:
    """Return A's median, and that times the median ratio of B's turns to the turns of A that lay next to them."""
    ours = a.times_by_turn(stage)
    theirs = b.times_by_turn(stage)
    a_ms = median(ours.values())
    logs = [math.log(theirs[row] / ours[row]) for row in ours if row in theirs]
    return a_ms, a_ms * math.exp(median(logs)) if logs else median(theirs.values())


def replies_of(jobs: Sequence[RawJob]) -> Replies:
    """Return the first reply of each row, since later turns have other prompts once one reply differs.

    The repetitions of a speed prompt count as one.
    """
    requests = (each for raw in jobs for each in raw.requests if each.phase == "measure" and each.status == "ok")
    return {
        f"{each.workload} {each.bucket} {each.row}": each.reply
        for each in requests
        if not each.step and not each.execution and (each.workload != "speed" or each.row == "0")
    }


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


class Decision(NamedTuple):
    verdict: Verdict
    pairs: int
    ratio: Ratio | None


def log_ratios(pairs: Pairs) -> list[float]:
    return [math.log(b / a) for a, b in pairs]


def paired_ratio(pairs: Pairs, critical_t: float) -> Ratio:
    logs = log_ratios(pairs)
    return ratio_around(fmean(logs), critical_t * stdev(logs) / math.sqrt(len(logs)))


def ratio_around(centre: float, half: float) -> Ratio:
    return Ratio(value=math.exp(centre), low=math.exp(centre - min(half, 50)), high=math.exp(centre + min(half, 50)))


def verdict_of(ratio: Ratio, margin: float) -> Verdict:
    """Judge a ratio. Each needs the whole interval on its side of the margin."""
    slow = 1 + margin
    fast = 1 / (1 + margin)
    if ratio.low > slow:
        return "slower"
    if ratio.high < fast:
        return "faster"
    return "unchanged" if fast < ratio.low and ratio.high < slow else "undecided"


def decide(pairs: Pairs, design: Design, margin: float | None = None) -> Decision:
    """Decide at the first look that gives a verdict, or else at the last that was reached.

    Pairs beyond it are not used.
    """
    decision = Decision("undecided", len(pairs), None)
    for look, critical_t in sorted(design.critical_t.items()):
        if look <= len(pairs) and decision.verdict == "undecided":
            ratio = paired_ratio(pairs[:look], critical_t)
            decision = Decision(verdict_of(ratio, margin or design.margin), look, ratio)
    return decision


def decide_stages(a: Sequence[Launch], b: Sequence[Launch], design: Design) -> dict[str, Decision]:
    """Decide on the whole time, and on each stage that has a margin."""
    margins = [(WHOLE, design.margin), *design.stage_margins.items()]
    return {stage: decide(paired_times(a, b, stage), design, margin) for stage, margin in margins}


def is_settled(a: Sequence[Launch], b: Sequence[Launch], design: Design) -> bool:
    """Say whether a comparison needs no more launches: something is slower, or nothing is left to decide."""
    decisions = decide_stages(a, b, design).values()
    if any(each.verdict == "slower" for each in decisions):
        return True
    return all(each.verdict != "undecided" or each.pairs == max(design.critical_t) for each in decisions)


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
        for pairs in range(1, max(design.critical_t) + 1):
            # Both arms are tried even if the first fails: a model that only one can load is a finding.
            pair = self._launch_pair(2 * pairs - 2)
            if any(launch.error for launch in pair):
                self._require_a_finding()
                return
            if pairs == 1:
                self._answer()
                for side, arm in self.arms.items():
                    if arm.profile:
                        self._job(profile_name(side), arm.profile, side)
            if pairs in design.critical_t and is_settled(self.launches["a"], self.launches["b"], design):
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
        for step in range(steps):
            for job in (second, first) if step % 2 else (first, second):
                next(job, None)
        for job in (second, first):
            next(job, None)
