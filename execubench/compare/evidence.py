"""Whether a comparison's folder is whole, and was run as its design says."""

from collections.abc import Iterator
from pathlib import Path

from execubench.analysis.validate import raw_problems
from execubench.compare.design import design_for
from execubench.compare.launches import launch_name, launches_in, paired_times, quality_name, side_at
from execubench.compare.paired import decide
from execubench.errors import EvidenceError
from execubench.harness.comparison import RECORD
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
    design, arms = record.spec.design, dict(zip(SIDES, record.spec.arms, strict=True))
    sides = [side_at(number, record.first) for number in range(sum(job.name[0].isdecimal() for job in jobs))]
    expected = {launch_name(number, side): arms[side].launch for number, side in enumerate(sides)}
    expected |= {quality_name(n, side): spec for side in SIDES for n, spec in enumerate(arms[side].quality)}
    if record.state == "running" or record.id != folder.name:
        yield "it has not ended, or belongs in another folder"
    if design != design_for(list(design.critical_t), design.margin, design.comparisons):
        yield "its critical values do not follow from its looks"
    yield from (
        f"{job.name} is not the job that belongs there"
        for job in jobs
        if RawJob(job).job.spec != expected.get(job.name)
    )
    if len({(device.id, device.unit) for job in jobs if (device := RawJob(job).job.device)}) > 1:
        yield "its launches are not all of one unit"
    a, b = (launches_in(folder, side) for side in SIDES)
    decision = decide(paired_times(a, b), design)
    finished = decision.verdict != "undecided" or decision.pairs == max(design.critical_t)
    if record.state == "complete" and not (finished or any(launch.error for launch in (*a, *b))):
        yield "it counts as complete, but stopped before a verdict or its last look"
