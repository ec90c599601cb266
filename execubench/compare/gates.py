"""A verdict on each thing that can regress, from a row's values alone, and what all of them come to."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from execubench.analysis.conclusion import Check, Conclusion, State, Wording, by_subject, conclude
from execubench.analysis.history import MEMORY_DRIFT_MIB
from execubench.compare.energy import energy_gate
from execubench.errors import failure_of
from execubench.harness.ratios import verdict_of
from execubench.report.figures import figure, number, times
from execubench.schemas.comparison import (
    AccuracyChange,
    ComparisonResults,
    ComparisonRow,
    Gate,
    GateVerdict,
    Lack,
    Margins,
    OutputCloseness,
    Outputs,
    PassageCloseness,
    Ratio,
)

BY_TIME: dict[str, GateVerdict] = {"slower": "worse", "faster": "better", "unchanged": "unchanged"}
STATES: dict[GateVerdict, State] = {"worse": "failed", "undecided": "undecided", "not_checked": "not_checked"}
# A small model's memory moves by a large share with a few pages of libraries.
MIN_MEMORY_MIB = 2
# By whether both arms run the same file. docs/results.md has what honest changes come to.
MIN_COSINE = {False: 0.98, True: 0.999}
MIN_AGREEMENT = {False: 0.5, True: 0.8}
AGREEMENTS = {"equal": "equal", "pixel_agreement": "of the pixels agree", "top1_agreement": "with the same top class"}
MORE_PAIRS = "Use a quieter device, more looks or a wider margin."
SAME_WORK = "Score both arms on a workload of the task itself."


def with_gates(results: ComparisonResults) -> ComparisonResults:
    rows = [row.model_copy(update={"gates": gates_of(row, results)}) for row in results.models]
    return results.model_copy(update={"models": rows})


def gates_of(row: ComparisonRow, results: ComparisonResults) -> list[Gate]:
    if row.verdict == "failed":
        return []
    margins = results.margins
    lacks = [each for each in (*row.unplanned, *row.lacks) if each.gate != "outputs"]
    gates = [
        *_times(row, results),
        *_memory(row, margins.memory, [each for each in lacks if each.gate == "memory"], results.paired),
        *_gpu_memory(row, margins.memory),
        *_size(row, margins.size),
        *(energy_gate(each, margins.energy, results.paired) for each in row.sustained),
        *(_accuracy(each, margins) for each in row.accuracy),
        *(_lacking(each) for each in lacks if each.gate != "memory"),
        *_outputs(row, margins, results.require_identical),
    ]
    skipped = {*results.skip_gates, *row.skip_gates}
    return [gate.model_copy(update={"skipped": gate.name in skipped}) for gate in gates]


def conclusion_of(results: ComparisonResults) -> Conclusion:
    lost = [row for row in results.models if row.verdict == "failed" and row.fails_in not in ("a", "b")]
    reasons = [f"{row.model}: {row.reason}" for row in lost]
    lost_work = failure_of(reasons, any(row.evidence_lost for row in lost)) if lost else None
    mended = dict.fromkeys(row.model for row in results.models if row.fails_in == "a")
    passed = f"Nothing regressed. Only B runs {', '.join(mended)}." if mended else "Nothing regressed."
    return conclude(list(_checks(results)), Wording("Regressed", passed, can_skip=True), lost_work)


def regressions(results: ComparisonResults) -> list[str]:
    return by_subject(each for each in _checks(results) if each.state == "failed" and not each.is_skipped)


def _checks(results: ComparisonResults) -> Iterator[Check]:
    """A model that only B runs can't have regressed. But if A runs none, the baseline itself is broken."""
    has_baseline = any(row.fails_in != "a" for row in results.models)
    for row in results.models:
        subject = f"{row.model} on {row.device}"
        if not has_baseline:
            is_skipped = "time" in (*results.skip_gates, *row.skip_gates)
            yield Check(subject, "time", "not_checked", str(row.reason), "Give a baseline that runs.", is_skipped)
        if row.fails_in == "b":
            yield Check(subject, "it does not load or run", "failed", str(row.reason))
        for gate in row.gates:
            yield Check(
                subject, gate.name, STATES.get(gate.verdict, "passed"), gate.finding, gate.next_step, gate.skipped
            )


def _gate(name: str, verdict: GateVerdict, margin: float | None, finding: str, next_step: str | None = None) -> Gate:
    is_open = verdict in ("undecided", "not_checked")
    return Gate(name=name, verdict=verdict, margin=margin, finding=finding, next_step=next_step if is_open else None)


def _lacking(lack: Lack) -> Gate:
    return _gate(lack.gate, "worse" if lack.fails_in_b else "not_checked", None, lack.reason, lack.next_step)


def _times(row: ComparisonRow, results: ComparisonResults) -> Iterator[Gate]:
    more = MORE_PAIRS if results.paired else "Use more replicates or a wider margin."
    if row.ratio is None:
        if row.verdict == "undecided":
            yield _gate("time", "undecided", results.margin, row.reason or "there is no ratio")
        return
    margins = {str(stage): each for stage, each in results.margins.of_stages(results.margin).items()}
    margins["time"] = results.margin
    for name, ratio in {"time": row.ratio, **row.stages}.items():
        verdict = BY_TIME.get(verdict_of(ratio, margins[name]), "undecided")
        yield _gate(name, verdict, margins[name], _as_long(ratio), more)


def _as_long(ratio: Ratio) -> str:
    return f"{times(ratio.value)} times as long, from {times(ratio.low)} to {times(ratio.high)}"


def _memory(row: ComparisonRow, margin: float, doubts: Sequence[Lack], is_paired: bool) -> Iterator[Gate]:
    """Judge the medians. A change also needs every launch of one arm to lie beyond every launch of the other."""
    a, b = row.a, row.b
    if not (a and b):
        return
    if a.memory_mib is None or b.memory_mib is None or not a.memory_range_mib or not b.memory_range_mib:
        yield _gate("memory", "not_checked", margin, "an arm has no reading", "See missing_sensors in its job.json.")
        return
    finding = f"{a.memory_mib:,.1f} → {b.memory_mib:,.1f} MiB"
    verdict: GateVerdict = "undecided"
    if abs(b.memory_mib - a.memory_mib) <= max(margin * a.memory_mib, MIN_MEMORY_MIB):
        verdict = "unchanged"
    elif doubts:
        yield _gate("memory", "not_checked", margin, f"{finding}; {doubts[0].reason}", doubts[0].next_step)
        return
    elif not is_paired and abs(b.memory_mib - a.memory_mib) <= MEMORY_DRIFT_MIB:
        yield _gate("memory", verdict, margin, finding, "Memory can drift that much between runs. Use `compare run`.")
        return
    elif b.memory_range_mib[0] > a.memory_range_mib[1]:
        verdict = "worse"
    elif b.memory_range_mib[1] < a.memory_range_mib[0]:
        verdict = "better"
    yield _gate("memory", verdict, margin, finding, "The launches' memory overlaps: widen the memory margin.")


def _gpu_memory(row: ComparisonRow, margin: float) -> Iterator[Gate]:
    """What a model allocates there is the same in each launch. It is gated only if both arms use a GPU."""
    a, b = (side and side.gpu_memory_mib for side in (row.a, row.b))
    if not (a or b):
        return
    verdict: GateVerdict = "not_gated"
    if a and b:
        is_same = abs(b - a) <= max(margin * a, MIN_MEMORY_MIB)
        verdict = "unchanged" if is_same else "worse" if b > a else "better"
    finding = f"on the GPU, {a or 0:,.1f} → {b or 0:,.1f} MiB"
    yield Gate(name="memory", verdict=verdict, margin=margin, finding=finding, on_gpu=True)


def _size(row: ComparisonRow, margin: float | None) -> Iterator[Gate]:
    if not (row.a and row.a.file_bytes and row.b and row.b.file_bytes):
        if margin is not None:
            yield _gate("file size", "not_checked", margin, "it is taken only beside a time", "Measure a time in both.")
        return
    growth = row.b.file_bytes / row.a.file_bytes - 1
    verdict: GateVerdict
    if abs(growth) <= (margin or 0):
        verdict = "unchanged"
    elif margin is None:
        verdict = "not_gated"
    else:
        verdict = "worse" if growth > 0 else "better"
    yield _gate("file size", verdict, margin, f"{row.a.file_bytes:,} → {row.b.file_bytes:,} bytes")


def _accuracy(score: AccuracyChange, margins: Margins) -> Gate:
    """A score passes if no row got worse, or if the interval rules out a loss beyond the margin."""
    sign = -1 if score.better == "lower" else 1
    interval = score.change.interval
    low, high = sorted([sign * interval.low, sign * interval.high]) if interval else (-math.inf, math.inf)
    gain = sign * (score.b - score.a)
    margin = margins.accuracy
    is_within_rounding = score.workload == "smoke" and round(gain + margins.smoke, 9) >= 0
    finding = f"{score.name} {number(score.a, score.unit)} → {number(score.b, score.unit)} on {score.change.n} rows"
    finding += f", change {figure(score.change, 'difference')}" if score.texts_differ and score.unit == "share" else ""
    finding += f", without {score.rows_left_out} that fit neither window" if score.rows_left_out else ""
    verdict: GateVerdict = "undecided"
    if high < -margin:
        verdict = "worse"
    elif low > margin:
        verdict = "better"
    elif score.texts_differ and (score.better, score.unit, score.a) == ("higher", "share", 0):
        return _gate("accuracy", "not_checked", margin, f"{finding}; A has none right", "Use rows that A can answer.")
    elif not score.texts_differ or score.rows_worse == 0 or low >= -margin:
        verdict = "unchanged"
    elif is_within_rounding:
        verdict, margin = "unchanged", margins.smoke
    if verdict == "undecided" and score.rows_worse:
        finding += f", {score.rows_worse} of them worse"
    return _gate("accuracy", verdict, margin, finding, "Score a workload with more rows, or widen the accuracy margin.")


@dataclass(frozen=True)
class _Bounds:
    """None for one that `--tolerance` has taken the place of."""

    cosine: float | None
    agreement: float | None


def _outputs(row: ComparisonRow, margins: Margins, require_identical: bool) -> Iterator[Gate]:
    found = row.outputs
    lacks = [each for each in row.lacks if each.gate == "outputs"]
    yield from map(_lacking, lacks)
    if found is None:
        return
    tolerance = margins.outputs
    unplanned = next((each for each in row.unplanned if each.gate == "outputs"), None)
    is_tensor = bool(found.inputs or found.closeness)
    gate = _gate("outputs", "not_checked", None, found.detail or "they differ", SAME_WORK)
    if found.new_not_finite:
        gate = _gate("outputs", "worse", tolerance, "B gives NaN or infinity where A does not")
    elif found.state == "identical":
        gate = _gate("outputs", "unchanged", tolerance, "identical")
    elif require_identical:
        gate = _gate("outputs", "worse", None, f"they are not identical: {found.detail or found.state}")
    elif tolerance is not None and found.largest_difference is None:
        gate = _gate(
            "outputs", "worse", tolerance, f"they can't be held to the tolerance: {found.detail or found.state}"
        )
    elif tolerance is not None and (found.largest_difference or 0) > tolerance:
        gate = _gate("outputs", "worse", tolerance, f"largest difference {found.largest_difference:.3g}")
    elif found.passages:
        gate = _passages(found.passages, margins.perplexity, _bounds(row, margins))
    elif found.closeness:
        gate = _tensors(found, _bounds(row, margins), tolerance, row.same_files)
    elif unplanned and not is_tensor:
        gate = _gate("outputs", "not_checked", None, f"{found.detail}. {unplanned.reason}", SAME_WORK)
    if gate.verdict == "not_checked" and any(each.workload != "smoke" for each in row.accuracy):
        gate = _gate("outputs", "not_gated", None, f"{gate.finding.removesuffix('.')}; the scores decide")
    if gate.verdict == "worse" or not lacks:
        yield gate
    if unplanned and is_tensor:  # Only the timed input was compared.
        yield _lacking(unplanned)


def _bounds(row: ComparisonRow, margins: Margins) -> _Bounds:
    cosines = [row.min_cosine, margins.min_cosine]
    agreements = [margins.min_agreement]
    if margins.outputs is None:
        cosines.append(MIN_COSINE[row.same_files])
        agreements.append(MIN_AGREEMENT[row.same_files])
    return _Bounds(*(next((each for each in given if each is not None), None) for given in (cosines, agreements)))


def _passages(found: PassageCloseness, margin: float, bounds: _Bounds) -> Gate:
    """Perplexity alone would pass weights that are lost, where A is sure of itself and often wrong."""
    ratio = found.perplexity
    finding = (
        f"perplexity {number(found.a_perplexity, 'ratio')} → {number(found.b_perplexity, 'ratio')}, "
        f"{times(ratio.low)} to {times(ratio.high)} times A's; same likeliest token {found.top1_agreement:.0%}"
    )
    verdict: GateVerdict = "undecided"
    if bounds.agreement is not None and found.top1_agreement < bounds.agreement:
        verdict = "worse"
        finding += f", under {bounds.agreement:.0%}"
    elif ratio.low > 1 + margin:
        verdict = "worse"
    elif ratio.high < 1 / (1 + margin):
        verdict = "better"
    elif ratio.high <= 1 + margin:
        verdict = "unchanged"
    return _gate("outputs", verdict, margin, finding, "If that perplexity is acceptable, widen the perplexity margin.")


def _tensors(found: Outputs, bounds: _Bounds, tolerance: float | None, same_files: bool) -> Gate:
    rows = f" on {found.rows} input{'s' * (found.rows != 1)}" if found.rows else ""
    is_seeded = not found.inputs or found.inputs.seeded
    # A detector finds other boxes after an honest change, and those can't be paired.
    unpaired = [each for each in found.closeness if each.measures.get("other_size") and each.size_varies]
    judged = [each for each in found.closeness if same_files or each not in unpaired]
    if faults := [f"{each.name}: {fault}" for each in judged if (fault := _fault(each, bounds, is_seeded))]:
        return _gate("outputs", "worse", tolerance, "; ".join(faults) + rows)
    if unpaired:
        return _gate("outputs", "not_checked", None, f"{unpaired[0].name} has another size on some inputs", SAME_WORK)
    lowest = {
        name: min(each.measures[name] for each in judged if name in each.measures)
        for name in ("cosine", "equal")
        if any(name in each.measures for each in judged)
    }
    figures = [f"cosine {lowest['cosine']:.6f}"] if "cosine" in lowest else []
    figures += [f"{lowest['equal']:.1%} equal"] if "equal" in lowest else []
    figures += [] if tolerance is None else [f"largest difference {found.largest_difference:.3g}"]
    return _gate("outputs", "unchanged", tolerance, ", ".join(figures) + rows)


def _fault(output: OutputCloseness, bounds: _Bounds, is_seeded: bool) -> str | None:
    measures = output.measures
    if measures.get("other_size"):
        return "another size than A's"
    if bounds.cosine is not None and "cosine" in measures:
        if measures["cosine"] < bounds.cosine:
            return f"cosine {measures['cosine']:.6f}, under {bounds.cosine:g}"
        if (sqnr_db := measures.get("sqnr_db", math.inf)) < (least := min_sqnr_db(bounds.cosine)):
            return f"SQNR {sqnr_db:.1f} dB, under {least:.1f}"
    for name, words in AGREEMENTS.items():
        # On noise, the best classes of a sound model lie too close together to keep their order.
        is_gated = name in measures and not (is_seeded and "cosine" in measures)
        if is_gated and bounds.agreement is not None and measures[name] < bounds.agreement:
            return f"{measures[name]:.1%} {words}, under {bounds.agreement:.0%}"
    return None


def min_sqnr_db(cosine: float) -> float:
    """A cosine is blind to scale. This allows twice the noise that the cosine allows between outputs of one length."""
    return -10 * math.log10(max(4 * (1 - cosine), 1e-12))
