"""From a comparison's folder to its row of the results."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median, stdev
from typing import Any

from execubench.analysis.flags import not_cooled
from execubench.analysis.readings import read_requests
from execubench.analysis.sample_table import sample_table
from execubench.compare.launches import Launch, launches_in, paired_times
from execubench.compare.outputs import accuracy_changes, tensor_outputs, text_outputs
from execubench.compare.paired import decide, log_ratios, paired_ratio
from execubench.harness.comparison import RECORD
from execubench.hashing import sha256_file
from execubench.schemas.comparison import SIDES, ArmFigures, ComparisonRecord, ComparisonRow, TokenDifference
from execubench.schemas.job import JobSpec
from execubench.store.local import Store
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST

Arms = tuple[Sequence[Launch], Sequence[Launch]]


def row_of(store: Store, name: str, model: str, device: str, data_dir: Path | None) -> ComparisonRow:
    folder = store.root / name
    record = read_record(folder / RECORD, ComparisonRecord)
    a, b = ([each for each in launches_in(folder, side) if each.raw.job.state != "interrupted"] for side in SIDES)
    if record.state == "failed":  # Its last launches failed for want of a device.
        a, b = ([each for each in side if not each.error] for side in (a, b))
    answers = [list(map(RawJob, sorted(folder.glob(f"quality-*-{side}/")))) for side in SIDES]
    specs = [arm.launch for arm in record.spec.arms]
    about = described((a, b), specs, answers, record.first_difference, data_dir)
    source = {"folder": name, "manifest_sha256": sha256_file(folder / MANIFEST)}
    return ComparisonRow(model=model, device=device, **about, **source, **_judged(record, (a, b), answers))


def _judged(record: ComparisonRecord, arms: Arms, answers: Sequence[Sequence[RawJob]]) -> dict[str, Any]:
    errors = [
        next((each.error for each in side if each.error), None)
        or next((raw.job.failure for raw in jobs if raw.job.state == "failed" and record.state != "failed"), None)
        for side, jobs in zip(arms, answers, strict=True)
    ]
    if any(errors):
        where = "both arms" if all(errors) else "A only" if errors[0] else "B only"
        return {"verdict": "failed", "reason": f"Fails in {where}: {errors[1] or errors[0]}"}
    pairs, design = paired_times(*arms), record.spec.design
    verdict, count, ratio = decide(pairs, design)
    if ratio is None:
        return {"verdict": "undecided", "pairs": count, "reason": f"It ended before its first look. {record.failure}"}
    stages = {name: paired_times(*arms, name)[:count] for name in ("prefill", "decode")}
    return {
        "verdict": verdict,
        "reason": record.failure if verdict == "undecided" else None,
        "pairs": count,
        "ratio": ratio,
        "log_ratio_sd": stdev(log_ratios(pairs[:count])),
        "stages": {
            name: paired_ratio(times, design.critical_t[count]) for name, times in stages.items() if len(times) == count
        },
    }


def described(
    arms: Arms,
    specs: Sequence[JobSpec],
    answers: Sequence[Sequence[RawJob]],
    first: TokenDifference | None,
    data_dir: Path | None,
) -> dict[str, Any]:
    """All of a row that does not depend on pairing."""
    a, b = ([each for each in side if not each.error] for side in arms)
    by_growth = all(each.raw.job.load and each.raw.job.load.baseline_rss_kib for each in (*a, *b))
    by_mean = any(each.has_only_totals for each in (*a, *b))
    found: dict[str, Any] = {
        **{name: _figures(side, spec, by_growth, by_mean) for name, side, spec in zip(SIDES, arms, specs, strict=True)},
        "memory": "model" if by_growth else "process",
        "flagged_launches": sum(map(_is_flagged, (*a, *b))),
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


def _figures(launches: Sequence[Launch], spec: JobSpec, by_growth: bool, by_mean: bool) -> ArmFigures:
    sound, runtime = [each for each in launches if not each.error], spec.runtime
    torch = f", torch {runtime.torch}" if runtime.torch else ""
    engine = f"{runtime.engine} {runtime.engine_sha256[:8]}, threads {runtime.threads or 'unset'}"
    return ArmFigures(
        runtime=f"ExecuTorch {runtime.executorch}{torch}, {engine}",
        launches=len(sound),
        median_ms=_median([time for each in sound for time in each.times(by_mean=by_mean)]),
        load_ms=_median([each.raw.job.load and each.raw.job.load.load_ms for each in sound]),
        memory_mib=_median([_memory_mib(each, by_growth) for each in sound]),
        error=next((each.error for each in launches if each.error), None),
    )


def _memory_mib(launch: Launch, by_growth: bool) -> float | None:
    peaks = [sample.hwm_kib or sample.rss_kib or 0 for sample in launch.raw.samples]
    peak = max([*peaks, *(each.execution.peak_kib or 0 for each in launch.requests if each.execution)], default=0)
    baseline = launch.raw.job.load.baseline_rss_kib if by_growth and launch.raw.job.load else 0
    return (peak - (baseline or 0)) / 1024 if peak else None


def _is_flagged(launch: Launch) -> bool:
    """Such launches stay in: a build can be the cause of its own heat."""
    job, readings = (
        launch.raw.job,
        read_requests(sample_table(launch.raw), launch.requests, launch.raw.job.spec.protocol),
    )
    warm = any(each.capped or each.values["thermal_status"] for each in readings)
    return warm or any(not_cooled(job.cooldowns, each) for each in launch.requests)


def _median(values: Sequence[Any]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
