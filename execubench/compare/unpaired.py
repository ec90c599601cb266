"""Two finished runs against each other. Their jobs did not take turns, so drift between them passes for a change."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from execubench.analysis.validate import require_none
from execubench.analysis.verify import source_problems
from execubench.compare.design import unpaired_ratio
from execubench.compare.launches import Launch, medians
from execubench.compare.paired import verdict_of
from execubench.compare.rows import described
from execubench.errors import ExecubenchError
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.schemas.summary import Cell, Summary
from execubench.store.local import SUMMARY, new_run_id
from execubench.store.opening import store_of
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import seal_problems

Place = tuple[str, str, str]
"""Model, device and bucket."""


@dataclass
class _Run:
    timed: dict[Place, list[tuple[Cell, list[Launch]]]] = field(default_factory=lambda: defaultdict(list))
    answers: dict[tuple[str, str], dict[str, RawJob]] = field(default_factory=lambda: defaultdict(dict))


def compare_results(a: Path, b: Path, margin: float, data_dir: Path | None) -> ComparisonResults:
    summaries = [_verified(each) for each in (a, b)]
    names = _names_in_a(*summaries)
    runs = _read(a, summaries[0], {}), _read(b, summaries[1], names)
    if not (places := list(runs[0].timed | runs[1].timed)):
        raise ExecubenchError("Neither run has a speed or tensor cell. `execubench report A B` shows their agreement.")
    tests, created = sum(all(place in run.timed for run in runs) for place in places), datetime.now(UTC)
    rows = [_row(place, runs, margin, tests, data_dir) for place in places]
    return ComparisonResults(
        run_id=new_run_id(created), created=created, a=a.name, b=b.name, paired=False, margin=margin, models=rows
    )


def _verified(results: Path) -> Summary:
    if not (results / SUMMARY).exists():
        raise ExecubenchError(f"{results.name} is not the result of a `run`. Give two of those.")
    summary, store = read_record(results / SUMMARY, Summary), store_of(results)
    problems = [problem for source in summary.sources for problem in source_problems(store, source)]
    require_none(seal_problems(results) + problems, "Run `execubench verify` on these results.")
    return summary


def _names_in_a(a: Summary, b: Summary) -> dict[str, str]:
    """B's models by the names that A has for them: the same file, or the only model of each."""
    if len(a.models) == len(b.models) == 1:
        return {b.models[0].name: a.models[0].name}
    return {y.name: x.name for x in a.models for y in b.models if x.sha256 == y.sha256}


def _read(results: Path, summary: Summary, names: dict[str, str]) -> _Run:
    run, store = _Run(), store_of(results)
    for cell in (cell for cell in summary.cells if cell.key and cell.jobs):
        assert cell.key
        model, jobs = names.get(cell.model, cell.model), {job_id: RawJob(store.raw(job_id)) for job_id in cell.jobs}
        if cell.kind in ("speed", "tensor"):
            launches = [Launch(raw, cell.bucket) for raw in jobs.values()]
            run.timed[model, cell.key.device_id, cell.bucket or ""].append(
                (cell, [each for each in launches if not each.error])
            )
        elif cell.kind == "quality":
            run.answers[model, cell.key.device_id] |= jobs
    return run


def _row(place: Place, runs: tuple[_Run, _Run], margin: float, tests: int, data_dir: Path | None) -> ComparisonRow:
    named = {"model": f"{place[0]} {place[2]}", "device": place[1]}
    if why := next(_obstacles(place, runs), None):
        return ComparisonRow(**named, verdict="undecided", reason=why)
    a, b = (run.timed[place][0][1] for run in runs)
    b = [each for each in b if each.raw.job.job_id not in {other.raw.job.job_id for other in a}]
    if not a or not b:
        return ComparisonRow(**named, verdict="undecided", reason="One run has no job of its own with a speed.")
    answers = [list(run.answers[place[:2]].values()) for run in runs]
    about, times = described((a, b), [a[0].raw.job.spec, b[0].raw.job.spec], answers, None, data_dir), medians(a, b)
    if min(map(len, times)) < 2:
        return ComparisonRow(
            **named, **about, verdict="undecided", reason="An interval needs two jobs a run: use --replicates."
        )
    ratio = unpaired_ratio(*times, tests)
    return ComparisonRow(**named, **about, verdict=verdict_of(ratio, margin), ratio=ratio)


def _obstacles(place: Place, runs: tuple[_Run, _Run]) -> Iterator[str]:
    cells = [[cell for cell, _ in run.timed.get(place, [])] for run in runs]
    for name, found in zip("AB", cells, strict=True):
        if len(found) != 1:
            yield f"{name} has {len(found) or 'no'} cells of this model on this device, and one is needed."
    keys = [found[0].key for found in cells]
    if len({(key.protocol_sha256, key.method_sha256, key.dataset_sha256) for key in keys if key}) > 1:
        yield "The runs differ in their protocol, prompt or inputs."
