"""Two finished runs against each other. Their jobs did not take turns, so drift between them passes for a change."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from execubench.analysis.stages import require_none, source_problems
from execubench.compare.design import unpaired_ratio
from execubench.compare.gates import accuracy_changes, with_gates
from execubench.compare.rows import STAGES, described, failure_of_arms, made_now
from execubench.errors import ExecubenchError
from execubench.harness.pairs import Launch, medians, verdict_of
from execubench.schemas.comparison import SIDES, ComparisonResults, ComparisonRow, Margins
from execubench.schemas.summary import Cell, Summary
from execubench.store.base import SUMMARY
from execubench.store.opening import store_of
from execubench.store.raw import RawJob
from execubench.store.records import read_record, seal_problems

Position = tuple[str, str, str]
"""Model, device and bucket."""


@dataclass
class _Run:
    timed: dict[Position, list[tuple[Cell, list[Launch]]]] = field(default_factory=lambda: defaultdict(list))
    answers: dict[tuple[str, str], dict[str, RawJob]] = field(default_factory=lambda: defaultdict(dict))
    failures: dict[str, str] = field(default_factory=dict)
    """By model, why it gave nothing at all."""


def compare_results(a: Path, b: Path, margin: float, margins: Margins, data_dir: Path | None) -> ComparisonResults:
    summaries = [_verified(each) for each in (a, b)]
    names = _names_in_a(*summaries)
    runs = _read(a, summaries[0], {}), _read(b, summaries[1], names)
    positions = list(runs[0].timed | runs[1].timed)
    timed = {position[:2] for position in positions}
    positions += [(*place, "") for place in runs[0].answers if place not in timed]
    if not positions:
        raise ExecubenchError("Neither run has a speed, a latency or a score. Give two runs that measured something.")
    tests = sum(all(position in run.timed for run in runs) for position in positions)
    rows = [
        with_gates(_row(position, runs, margin, tests, data_dir), margin, margins.of_stages(margin), margins)
        for position in positions
    ]
    return ComparisonResults(
        **made_now(), a=a.name, b=b.name, paired=False, margin=margin, margins=margins, models=rows
    )


def _verified(results: Path) -> Summary:
    if not (results / SUMMARY).exists():
        raise ExecubenchError(f"{results.name} is not the result of a `run`. Give two of those.")
    summary = read_record(results / SUMMARY, Summary)
    store = store_of(results)
    problems = [problem for source in summary.sources for problem in source_problems(store, source)]
    require_none(seal_problems(results) + problems, "Run `execubench verify` on these results.")
    return summary


def _names_in_a(a: Summary, b: Summary) -> dict[str, str]:
    """Return b's models by the names that A has for them: the same file, or the only model of each."""
    ours, theirs = ({cell.model for cell in each.cells} for each in (a, b))
    if len(ours) == len(theirs) == 1:
        return {theirs.pop(): ours.pop()}
    same_program = [(x, y) for x in a.models for y in b.models if x.sha256 == y.sha256]
    same_weights = [(x, y) for x, y in same_program if x.data_sha256 == y.data_sha256]
    return {y.name: x.name for x, y in same_program + same_weights}  # The later entry wins.


def _read(results: Path, summary: Summary, names: dict[str, str]) -> _Run:
    run = _Run()
    store = store_of(results)
    ran = {cell.model for cell in summary.cells if cell.state in ("measured", "partial")}
    for cell in summary.cells:
        if cell.state == "failed" and cell.model not in ran:
            run.failures.setdefault(names.get(cell.model, cell.model), str(cell.reason))
    for cell in (cell for cell in summary.cells if cell.key and cell.jobs):
        assert cell.key
        model = names.get(cell.model, cell.model)
        jobs = {job_id: RawJob(store.raw(job_id), cell.thresholds) for job_id in cell.jobs}
        if cell.kind in ("speed", "tensor"):
            launches = [Launch(raw, cell.bucket) for raw in jobs.values()]
            run.timed[model, cell.key.device_id, cell.bucket or ""].append(
                (cell, [each for each in launches if not each.error])
            )
        elif cell.kind == "quality":
            run.answers[model, cell.key.device_id] |= jobs
    return run


def _row(
    position: Position, runs: tuple[_Run, _Run], margin: float, tests: int, data_dir: Path | None
) -> ComparisonRow:
    named = {"model": f"{position[0]} {position[2]}".strip(), "device": position[1]}
    errors = {
        side: run.failures[position[0]] for side, run in zip(SIDES, runs, strict=True) if position[0] in run.failures
    }
    if errors:
        return ComparisonRow.model_validate(named | failure_of_arms(errors))
    answers = [list(run.answers[position[:2]].values()) for run in runs]
    if not position[2]:
        accuracy = list(accuracy_changes(answers[0], answers[1], data_dir))
        return ComparisonRow(**named, verdict="undecided", reason="No run has a speed for it.", accuracy=accuracy)
    if why := next(_obstacles(position, runs), None):
        return ComparisonRow(**named, verdict="undecided", reason=why)
    a, b = (run.timed[position][0][1] for run in runs)
    b = [each for each in b if each.raw.job.job_id not in {other.raw.job.job_id for other in a}]
    if not a or not b:
        return ComparisonRow(**named, verdict="undecided", reason="One run has no job of its own with a speed.")
    about = described((a, b), [a[0].raw.job.spec, b[0].raw.job.spec], answers, None, data_dir)
    times = medians(a, b)
    if min(map(len, times)) < 2:
        return ComparisonRow(
            **named, **about, verdict="undecided", reason="An interval needs two jobs a run: use --replicates."
        )
    staged = {stage: medians(a, b, stage) for stage in STAGES if a[0].times(stage)}
    tests *= 1 + len(staged)
    ratio = unpaired_ratio(*times, tests)
    stages = {stage: unpaired_ratio(*found, tests) for stage, found in staged.items()}
    return ComparisonRow(**named, **about, verdict=verdict_of(ratio, margin), ratio=ratio, stages=stages)


def _obstacles(position: Position, runs: tuple[_Run, _Run]) -> Iterator[str]:
    cells = [[cell for cell, _ in run.timed.get(position, [])] for run in runs]
    for name, found in zip("AB", cells, strict=True):
        if len(found) != 1:
            yield f"{name} has {len(found) or 'no'} cells of this model on this device, and one is needed."
    keys = [found[0].key for found in cells]
    if len({(key.protocol_sha256, key.method_sha256, key.dataset_sha256) for key in keys if key}) > 1:
        yield "The runs differ in their protocol, prompt or inputs."
