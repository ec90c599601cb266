"""A comparison's folder: whether it is whole and was run as its design says, and its row of the results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import median, stdev
from typing import Any, Literal

from execubench import __version__
from execubench.analysis.metrics import process_peak
from execubench.analysis.parse import HEAT_FLAGS, memory_peaks, request_rows, sample_table
from execubench.analysis.profiles import operator_changes, profiles_of
from execubench.analysis.stages import raw_problems, require_none
from execubench.analysis.tables import TableRow
from execubench.common.hashing import sha256_file
from execubench.compare.design import in_sweep_of
from execubench.compare.gates import accuracy_changes, tensor_outputs, text_outputs, with_gates
from execubench.errors import EvidenceError, ExecubenchError
from execubench.harness.measurement import was_contended
from execubench.harness.pairs import (
    RECORD,
    WHOLE,
    Launch,
    decide,
    is_settled,
    launch_name,
    launches_in,
    log_ratios,
    paired_times,
    profile_name,
    quality_name,
    side_at,
)
from execubench.models.files import is_name_of
from execubench.schemas.comparison import (
    SIDES,
    ArmFigures,
    ComparisonRecord,
    ComparisonResults,
    ComparisonRow,
    Design,
    Margins,
    Side,
    Stage,
    TokenDifference,
)
from execubench.schemas.job import JobSpec
from execubench.schemas.protocol import Thresholds
from execubench.store.base import COMPARISON, Store, new_run_id, newest_results
from execubench.store.raw import RawJob
from execubench.store.records import MANIFEST, read_record, seal_problems
from execubench.workloads.base import GRADING_VERSION

Arms = tuple[Sequence[Launch], Sequence[Launch]]
Memory = Literal["model", "process", "footprint"]

STAGES: tuple[Stage, ...] = ("prefill", "decode")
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


def row_of(
    store: Store,
    name: str,
    model: str,
    device: str,
    comparisons: int,
    margins: Margins,
    data_dir: Path | None,
    thresholds: Thresholds | None = None,
) -> ComparisonRow:
    """Judge a comparison as one of a sweep of ``comparisons``, which need not be the sweep that measured it."""
    folder = store.folder(name)
    record = read_record(folder / RECORD, ComparisonRecord)
    a, b = (
        [each for each in launches_in(folder, side, thresholds) if each.raw.job.state != "interrupted"]
        for side in SIDES
    )
    if record.state == "failed":  # Its last launches failed through no fault of their arm.
        a, b = ([each for each in side if not each.error] for side in (a, b))
    answers = [list(map(RawJob, sorted(folder.glob(f"quality-*-{side}/")))) for side in SIDES]
    specs = [arm.launch for arm in record.spec.arms]
    about = described((a, b), specs, answers, record.first_difference, data_dir)
    design = in_sweep_of(comparisons, record.spec.design)
    judged = _failure(record, (a, b), answers) or _verdict(record, (a, b), design)
    source = {"folder": name, "manifest_sha256": sha256_file(folder / MANIFEST)}
    operators = list(operator_changes(*(profiles_of([folder / profile_name(side)]) for side in SIDES)))
    measured_as = None if is_name_of(model, specs[0].model) else specs[0].model.name
    names = {"model": model, "device": device, "measured_as": measured_as}
    facts = {**names, "design": design.order, "operators": operators, **about, **source, **judged}
    row = ComparisonRow.model_validate(facts | {"thresholds": thresholds})
    return with_gates(row, design.margin, design.stage_margins, margins)


def row_again(stated: ComparisonResults, row: ComparisonRow, store: Store, data_dir: Path | None) -> ComparisonRow:
    """Judge a row of stored results by today's rules. One with no evidence stays as it is."""
    if not row.folder:
        return row
    return row_of(
        store, row.folder, row.model, row.device, len(stated.models), stated.margins, data_dir, row.thresholds
    )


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
    return stated.model_copy(update={**made_now(), "models": rows})


def made_now() -> dict[str, Any]:
    """Return the fields that say when a sweep's results were made, and by which rules."""
    created = datetime.now(UTC)
    return {"run_id": new_run_id(created), "created": created, "execubench": __version__, "grading": GRADING_VERSION}


def sealed_labels(store: Store, rows: Sequence[ComparisonRow]) -> tuple[str, str] | None:
    """Return the arms' names as the first comparison that has any was sealed with."""
    records = (read_record(store.folder(row.folder) / RECORD, ComparisonRecord) for row in rows if row.folder)
    return next((record.spec.labels for record in records if record.spec.labels), None)


def _failure(record: ComparisonRecord, arms: Arms, answers: Sequence[Sequence[RawJob]]) -> dict[str, Any] | None:
    if record.failed_launch:
        return {"verdict": "failed", "reason": record.failure}
    errors: dict[Side, str] = {}
    for side, launches, jobs in zip(SIDES, arms, answers, strict=True):
        failures = [launch.error for launch in launches]
        if record.state != "failed":
            failures += [raw.job.failure for raw in jobs if raw.job.state == "failed"]
        if first := next(filter(None, failures), None):
            errors[side] = first
    return failure_of_arms(errors) if errors else None


def failure_of_arms(errors: Mapping[Side, str]) -> dict[str, Any]:
    """Return the fields of a row whose model fails in some arm."""
    fails_in = "both" if len(errors) == 2 else next(iter(errors))
    error = errors.get("b") or errors["a"]
    return {"verdict": "failed", "fails_in": fails_in, "reason": f"Fails in {WHERE[fails_in]}: {error}"}


def _verdict(record: ComparisonRecord, arms: Arms, design: Design) -> dict[str, Any]:
    pairs = paired_times(*arms)
    verdict, count, ratio = decide(pairs, design)
    if ratio is None:
        return {"verdict": "undecided", "pairs": count, "reason": f"It ended before its first look. {record.failure}"}
    stages = {name: decide(paired_times(*arms, name), design, design.stage_margins.get(name)).ratio for name in STAGES}
    return {
        "verdict": verdict,
        "reason": record.failure if verdict == "undecided" else None,
        "pairs": count,
        "ratio": ratio,
        "log_ratio_sd": stdev(log_ratios(pairs[:count])),
        "stages": {name: each for name, each in stages.items() if each},
    }


def described(
    arms: Arms,
    specs: Sequence[JobSpec],
    answers: Sequence[Sequence[RawJob]],
    first: TokenDifference | None,
    data_dir: Path | None,
) -> dict[str, Any]:
    """Return all of a row that does not depend on pairing."""
    a, b = ([each for each in side if not each.error] for side in arms)
    memory = _memory_measure([*a, *b])
    by_mean = any(each.has_only_totals for each in (*a, *b))
    found: dict[str, Any] = {
        **{name: _figures(side, spec, memory, by_mean) for name, side, spec in zip(SIDES, arms, specs, strict=True)},
        "memory": memory,
        "flagged_launches": sum(map(_was_hot, (*a, *b))),
        "contended_launches": sum(was_contended(each.raw) for each in (*a, *b)),
        "stand_in": any(
            each.raw.job.device and each.raw.job.device.kind == "stand-in" for side in arms for each in side
        ),
    }
    if a and b and specs[0].is_tensor:
        found["outputs"] = tensor_outputs(a, b)
    elif a and b:
        found["outputs"] = text_outputs([a[0].raw, *answers[0]], [b[0].raw, *answers[1]], first)
        found["accuracy"] = list(accuracy_changes(answers[0], answers[1], data_dir))
    return found


def _figures(launches: Sequence[Launch], spec: JobSpec, memory: Memory, by_mean: bool) -> ArmFigures:
    sound = [each for each in launches if not each.error]
    runtime = spec.runtime
    torch = f", torch {runtime.torch}" if runtime.torch else ""
    engine = f"{runtime.engine} {runtime.engine_sha256[:8]}, threads {runtime.threads or 'unset'}"
    memories = [mib for each in sound if (mib := _memory_mib(each, memory)) is not None]
    bucket = launches[0].bucket if launches else None
    return ArmFigures(
        runtime=f"ExecuTorch {runtime.executorch}{torch}, {engine}",
        launches=len(sound),
        median_ms=_median([time for each in sound for time in each.times(by_mean=by_mean)]),
        load_ms=_median([each.raw.job.load and each.raw.job.load.load_ms for each in sound]),
        memory_mib=_median(memories),
        memory_range_mib=(min(memories), max(memories)) if memories else None,
        file_bytes=spec.model.bytes + spec.model.data_bytes,
        settings=runtime.settings,
        error=next((each.error for each in launches if each.error), None),
        tensors=next((each.tensors for each in spec.workloads[0].buckets if bucket in (None, each.name)), None),
    )


def _memory_measure(launches: Sequence[Launch]) -> Memory:
    """Choose the best measure of memory that every launch has. On a Mac, RSS misses Metal's memory."""
    if launches and all("peak_footprint_mib" in memory_peaks(sample_table(each.raw)) for each in launches):
        return "footprint"
    has_baselines = all(each.raw.job.load and each.raw.job.load.baseline_rss_kib for each in launches)
    return "model" if has_baselines else "process"


def _memory_mib(launch: Launch, memory: Memory) -> float | None:
    peaks = {name: each.mib for name, each in memory_peaks(sample_table(launch.raw)).items()}
    peaks["launch_peak_mib"] = max((request["launch_peak_mib"] or 0 for request in _requests(launch)), default=0)
    if memory != "footprint":
        peaks.pop("peak_footprint_mib", None)
    peak_mib = peaks.get(process_peak(peaks)) or None
    load = launch.raw.job.load
    if peak_mib and memory == "model" and load and load.baseline_rss_kib:
        return peak_mib - load.baseline_rss_kib / 1024
    return peak_mib


def _was_hot(launch: Launch) -> bool:
    """Say whether any request has a flag for heat. Such launches stay in: a build can cause its own heat."""
    return any(HEAT_FLAGS.intersection(request["flags"]) for request in _requests(launch))


def _requests(launch: Launch) -> list[TableRow]:
    return [row for row in request_rows(launch.raw) if launch.bucket in (None, row["bucket"])]


def _median(values: Sequence[Any]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
