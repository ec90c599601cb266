"""A comparison's folder: whether it is whole and was run as its design says, and its pairs of launches."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from execubench.analysis.statistics.intervals import in_sweep_of
from execubench.analysis.validate import raw_problems
from execubench.errors import EvidenceError
from execubench.harness.pairs.comparison import RECORD
from execubench.harness.pairs.launches import (
    WHOLE,
    Launch,
    is_settled,
    launch_name,
    launches_in,
    paired_times,
    profile_name,
    quality_name,
    side_at,
)
from execubench.schemas.comparison import SIDES, ComparisonRecord
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import seal_problems


def comparison_problems(folder: Path) -> list[str]:
    jobs = sorted(folder.glob("*/"))
    if problems := seal_problems(folder) or [problem for job in jobs for problem in raw_problems(RawJob(job))]:
        return problems
    try:
        record = read_record(folder / RECORD, ComparisonRecord)
    except EvidenceError as error:
        return [str(error)]
    return [f"{folder / RECORD}: {problem}" for problem in _design_problems(record, folder, jobs)]


def _design_problems(record: ComparisonRecord, folder: Path, jobs: list[Path]) -> Iterator[str]:
    design = record.spec.design
    arms = dict(zip(SIDES, record.spec.arms, strict=True))
    sides = [side_at(number, record.first) for number in range(sum(job.name[0].isdecimal() for job in jobs))]
    expected = {launch_name(number, side): arms[side].launch for number, side in enumerate(sides)}
    expected |= {quality_name(n, side): spec for side in SIDES for n, spec in enumerate(arms[side].quality)}
    expected |= {profile_name(side): arm.profile for side, arm in arms.items() if arm.profile}
    if record.state == "running" or record.id != folder.name:
        yield "it has not ended, or belongs in another folder"
    if design != in_sweep_of(design.comparisons, design):
        yield "its critical values do not follow from its looks"
    yield from (
        f"{job.name} is not the job that belongs there"
        for job in jobs
        if RawJob(job).job.spec != expected.get(job.name)
    )
    if len({(device.id, device.unit) for job in jobs if (device := RawJob(job).job.device)}) > 1:
        yield "its launches are not all of one unit"
    a, b = (launches_in(folder, side) for side in SIDES)
    if record.state == "complete" and not (is_settled(a, b, design) or any(launch.error for launch in (*a, *b))):
        yield "it counts as complete, but stopped before a verdict or its last look"


@dataclass(frozen=True)
class Pair:
    a: Launch
    b: Launch
    a_ms: float
    b_ms: float


def pairs_in(folder: Path, stage: str = WHOLE) -> list[Pair]:
    """Return the pairs of launches that have times, in order."""
    a, b = (
        [each for each in launches_in(folder, side) if not each.error and each.raw.job.state != "interrupted"]
        for side in SIDES
    )
    return [Pair(x, y, *times) for x, y, times in zip(a, b, paired_times(a, b, stage), strict=False)]
