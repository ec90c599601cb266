"""A comparison's folder: whether it is whole and was run as its design says, and its row of the results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import stdev
from typing import Any

from execubench import __version__
from execubench.analysis.profiles import operator_changes, profiles_of
from execubench.analysis.stages import raw_problems, require_none, score_rows
from execubench.common.hashing import sha256_file
from execubench.compare.design import in_sweep_of
from execubench.compare.energy import sustained_changes
from execubench.compare.figures import Arms, described
from execubench.compare.gates import with_gates
from execubench.compare.outputs import tensor_outputs, text_outputs
from execubench.compare.scores import planned_work, score_changes, scored_work
from execubench.errors import EvidenceError, ExecubenchError
from execubench.harness.measurement import odd_lines
from execubench.harness.pairs import (
    RECORD,
    launch_name,
    launches_in,
    outputs_name,
    profile_name,
    quality_name,
    side_at,
    sustained_name,
    untimed_jobs,
    with_stages,
)
from execubench.harness.ratios import WHOLE, Launch, decide, decide_stages, log_ratios, open_stages, paired_times
from execubench.models.files import is_name_of
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, Lack
from execubench.schemas.pairs import SIDES, STAGES, ComparisonRecord, Design, Side
from execubench.schemas.protocol import Thresholds
from execubench.store.base import COMPARISON, Store, new_run_id, newest_results
from execubench.store.raw import RawJob
from execubench.store.records import MANIFEST, read_record, seal_problems
from execubench.workloads.base import GRADING_VERSION

# The fields of a row that its raw files do not hold.
OF_THE_PLAN = ("unplanned", "min_cosine", "skip_gates")
NOT_RUN = "the comparison ended before it"
WHERE = {"a": "A only", "b": "B only", "both": "both arms"}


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
    launches = {
        side: [with_stages(arm.launch, each) for each in (STAGES, STAGES[:1], STAGES[1:])] for side, arm in arms.items()
    }
    expected = {launch_name(number, side): launches[side] for number, side in enumerate(sides)}
    expected |= {name: [spec] for side, arm in arms.items() for name, spec in untimed_jobs(arm, side).items()}
    if record.state == "running" or record.id != folder.name:
        yield "it has not ended, or belongs in another folder"
    if design != in_sweep_of(design.comparisons, design):
        yield "its critical values do not follow from its looks"
    yield from (
        f"{job.name} is not the job that belongs there"
        for job in jobs
        if RawJob(job).job.spec not in expected.get(job.name, [])
    )
    if len({(device.id, device.unit) for job in jobs if (device := RawJob(job).job.device)}) > 1:
        yield "its launches are not all of one unit"
    a, b = (launches_in(folder, side) for side in SIDES)
    if record.state == "complete" and not any(launch.error for launch in (*a, *b)):
        is_slower = any(each.verdict == "slower" for each in decide_stages(a, b, design).values())
        if open_stages(a, b, design) and not is_slower:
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
    a, b = ([each for each in side if each.times(stage)] for side in (a, b))
    return [Pair(x, y, *times) for x, y, times in zip(a, b, paired_times(a, b, stage), strict=False)]


def row_of(
    store: Store,
    name: str,
    model: str,
    device: str,
    comparisons: int,
    data_dir: Path | None,
    thresholds: Thresholds | None = None,
) -> ComparisonRow:
    """Judge a comparison as one of a sweep of ``comparisons``, which need not be the sweep that measured it.

    The row has no gates yet.
    """
    folder = store.folder(name)
    record = read_record(folder / RECORD, ComparisonRecord)
    a, b = (
        [each for each in launches_in(folder, side, thresholds) if each.raw.job.state != "interrupted"]
        for side in SIDES
    )
    if record.state == "failed":  # Its last launches failed through no fault of their arm.
        a, b = ([each for each in side if not each.error] for side in (a, b))
    specs = [arm.launch for arm in record.spec.arms]
    about = described((a, b), specs)
    design = in_sweep_of(comparisons, record.spec.design)
    failure = _failure(record, (a, b))
    judged = failure or _verdict(record, (a, b), design)
    if a and b and not failure:
        about |= _checked(record, folder, (a, b), data_dir)
    source = {"folder": name, "manifest_sha256": sha256_file(folder / MANIFEST)}
    operators = list(operator_changes(*(profiles_of([folder / profile_name(side)]) for side in SIDES)))
    measured_as = None if is_name_of(model, specs[0].model) else specs[0].model.name
    names = {"model": model, "device": device, "measured_as": measured_as}
    facts = {**names, "design": design.order, "operators": operators, **about, **source, **judged}
    return ComparisonRow.model_validate(facts | {"thresholds": thresholds})


def row_again(stated: ComparisonResults, row: ComparisonRow, store: Store, data_dir: Path | None) -> ComparisonRow:
    """Judge a row of stored results by today's rules. One with no evidence stays as it is."""
    if not row.folder:
        return row
    again = row_of(store, row.folder, row.model, row.device, len(stated.models), data_dir, row.thresholds)
    return again.model_copy(update={name: getattr(row, name) for name in OF_THE_PLAN})


def comparison_among(runs: Sequence[Path], store: Store) -> ComparisonResults | None:
    """Return the comparison that is to be reported: the one that is named, or the newest of a store with no job."""
    named = runs or ([] if store.job_ids() else newest_results(store.folders("results")))
    folders = [folder for folder in named if (folder / COMPARISON).exists()]
    if not folders:
        return None
    if len(named) > 1:
        raise ExecubenchError("A comparison can't be pooled with other results. Name it alone.")
    stated = read_record(folders[0] / COMPARISON, ComparisonResults)
    if not stated.paired:
        raise ExecubenchError(f"Make these results again with `execubench compare results {stated.a} {stated.b}`.")
    require_none(seal_problems(folders[0]), "Restore those files, or compare again.")
    return stated


def judged_again(stated: ComparisonResults, store: Store, data_dir: Path | None) -> ComparisonResults:
    """Return new results of a stored sweep, by today's rules."""
    for folder in filter(None, (row.folder for row in stated.models)):
        require_none(comparison_problems(store.folder(folder)), "Restore those files, or compare again.")
    rows = [row_again(stated, row, store, data_dir) for row in stated.models]
    return with_gates(stated.model_copy(update={**made_now(), "models": rows}))


def made_now() -> dict[str, Any]:
    """Return the fields that say when a sweep's results were made, and by which rules."""
    created = datetime.now(UTC)
    return {"run_id": new_run_id(created), "created": created, "execubench": __version__, "grading": GRADING_VERSION}


def sealed_labels(store: Store, rows: Sequence[ComparisonRow]) -> tuple[str, str] | None:
    """Return the arms' names as the first comparison that has any was sealed with."""
    records = (read_record(store.folder(row.folder) / RECORD, ComparisonRecord) for row in rows if row.folder)
    return next((record.spec.labels for record in records if record.spec.labels), None)


def _failure(record: ComparisonRecord, arms: Arms) -> dict[str, Any] | None:
    if record.failed_launch:
        return {"verdict": "failed", "reason": record.failure}
    errors = {
        side: each.error for side, launches in zip(SIDES, arms, strict=True) for each in launches[::-1] if each.error
    }
    return failure_of_arms(errors) if errors else None


def failure_of_arms(errors: Mapping[Side, str]) -> dict[str, Any]:
    """Return the fields of a row whose model fails in some arm."""
    fails_in = "both" if len(errors) == 2 else next(iter(errors))
    error = errors.get("b") or errors["a"]
    return {"verdict": "failed", "fails_in": fails_in, "reason": f"Fails in {WHERE[fails_in]}: {error}"}


def _verdict(record: ComparisonRecord, arms: Arms, design: Design) -> dict[str, Any]:
    count = min(map(len, arms))
    pairs = paired_times(*arms)
    verdict, _, ratio = decide(pairs, design)
    if ratio is None:
        return {"verdict": "undecided", "pairs": count, "reason": f"It ended before its first look. {record.failure}"}
    stages = {name: decide(paired_times(*arms, name), design, design.stage_margins.get(name)) for name in STAGES}
    counts = {"time": len(pairs)} | {name: each.pairs for name, each in stages.items() if each.ratio}
    return {
        "verdict": verdict,
        "reason": record.failure if verdict == "undecided" else None,
        "pairs": count,
        "pairs_of": counts if set(counts.values()) != {count} else {},
        "ratio": ratio,
        "log_ratio_sd": stdev(log_ratios(pairs)),
        "stages": {name: each.ratio for name, each in stages.items() if each.ratio},
    }


def _checked(record: ComparisonRecord, folder: Path, arms: Arms, data_dir: Path | None) -> dict[str, Any]:
    """Return a row's outputs and scores, and what they lack."""
    specs = [untimed_jobs(arm, side) for side, arm in zip(SIDES, record.spec.arms, strict=True)]
    jobs = {name: RawJob(folder / name) for each in specs for name in each if (folder / name).exists()}
    quality = [
        {quality_name(index, side): spec for index, spec in enumerate(arm.quality)}
        for side, arm in zip(SIDES, record.spec.arms, strict=True)
    ]
    answers = [[jobs[name] for name in each if name in jobs] for each in quality]
    scored = [scored_work(each, partial(score_rows, data_dir=data_dir)) for each in answers]
    for works, each in zip(scored, quality, strict=True):
        for name in (name for name in each if name not in jobs):
            works += planned_work(each[name], NOT_RUN)
        for work in works:  # A comparison that failed says nothing of its arms.
            work.is_at_fault &= record.state != "failed"
    changes, lacks = score_changes(*scored)
    paired = [jobs.get(outputs_name(side)) for side in SIDES]
    lost = _lost_outputs(paired, record.state != "failed") if record.spec.arms[0].outputs else []
    kept = [] if lost else list(filter(None, paired))
    if record.spec.arms[0].launch.is_tensor:
        outputs = tensor_outputs(*arms, kept)
    else:
        a, b = ([arms[arm][0].raw, *answers[arm], *kept[arm : arm + 1]] for arm in (0, 1))
        outputs = text_outputs(a, b, record.first_difference)
    ran = [
        [*(each.raw for each in launches), *(jobs[name] for name in own if name in jobs)]
        for launches, own in zip(arms, specs, strict=True)
    ]
    lasting = [[jobs[name]] if (name := sustained_name(side)) in jobs else [] for side in SIDES]
    sustained, unfinished = sustained_changes(lasting[0], lasting[1], record.state != "failed")
    if record.spec.arms[0].sustained and not any(lasting):
        unfinished = [Lack(gate="energy", reason=f"sustained did not run: {NOT_RUN}")]
    lacks += [*lost, *_unrepeatable(*ran), *unfinished]
    return {"outputs": outputs, "accuracy": changes, "sustained": sustained, "lacks": lacks}


def _unrepeatable(*arms: Sequence[RawJob]) -> list[Lack]:
    """Only the last execution of a request is kept, so an odd one before it can't be held to a bound."""
    a, b = (sum(len(odd_lines(raw)) for raw in jobs) for jobs in arms)
    if not b:
        return []
    reason = f"B gave other outputs for the same input in {b} of its requests, and A in {a or 'none'}"
    return [Lack(gate="outputs", reason=reason, fails_in_b=not a)]


def _lost_outputs(jobs: Sequence[RawJob | None], may_blame: bool) -> list[Lack]:
    a, b = map(_outputs_failure, jobs)
    if not (a or b):
        return []
    is_regression = may_blame and not a and jobs[1] is not None and jobs[1].job.state != "interrupted"
    reason = f"{'B' if b else 'A'} did not give all its outputs: {b or a}"
    return [Lack(gate="outputs", reason=reason, fails_in_b=is_regression)]


def _outputs_failure(raw: RawJob | None) -> str | None:
    if raw is None:
        return NOT_RUN
    failed = (each.error or each.status for each in raw.requests if each.status != "ok")
    return raw.job.failure or next(failed, None)
