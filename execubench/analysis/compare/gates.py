"""A verdict on each thing that can regress."""

from collections.abc import Iterator, Mapping

from execubench.harness.pairs.launches import verdict_of
from execubench.schemas.comparison import (
    AccuracyChange,
    ArmFigures,
    ComparisonRow,
    Gate,
    GateVerdict,
    Margins,
    Ratio,
    Stage,
)

BY_TIME: dict[str, GateVerdict] = {"slower": "worse", "faster": "better", "unchanged": "unchanged"}
# A small model's memory moves by a large share with a few pages of libraries.
MIN_MEMORY_MIB = 2


def with_gates(
    row: ComparisonRow, margin: float, stage_margins: Mapping[Stage, float], margins: Margins
) -> ComparisonRow:
    gates = []
    if row.ratio:
        gates.append(_time("time", row.ratio, margin))
    gates += [_time(name, row.stages[name], each) for name, each in stage_margins.items() if name in row.stages]
    if row.a and row.b:
        gates += _memory(row.a, row.b, margins.memory)
        gates += _size(row.a, row.b, margins.size)
    gates += [_accuracy(each, margins.accuracy) for each in row.accuracy]
    gates += _outputs(row, margins.outputs)
    return row.model_copy(update={"gates": gates})


def _time(name: str, ratio: Ratio, margin: float) -> Gate:
    verdict = BY_TIME.get(verdict_of(ratio, margin), "undecided")
    finding = f"{ratio.value:.3f} times as long, from {ratio.low:.3f} to {ratio.high:.3f}"
    return Gate(name=name, verdict=verdict, margin=margin, finding=finding)


def _memory(a: ArmFigures, b: ArmFigures, margin: float) -> Iterator[Gate]:
    """Judge the medians. A change also needs every launch of one arm to lie beyond every launch of the other."""
    if a.memory_mib is None or b.memory_mib is None or not a.memory_range_mib or not b.memory_range_mib:
        return
    verdict: GateVerdict = "undecided"
    if abs(b.memory_mib - a.memory_mib) <= max(margin * a.memory_mib, MIN_MEMORY_MIB):
        verdict = "unchanged"
    elif b.memory_range_mib[0] > a.memory_range_mib[1]:
        verdict = "worse"
    elif b.memory_range_mib[1] < a.memory_range_mib[0]:
        verdict = "better"
    yield Gate(name="memory", verdict=verdict, margin=margin, finding=f"{a.memory_mib:,.1f} → {b.memory_mib:,.1f} MiB")


def _accuracy(change: AccuracyChange, margin: float) -> Gate:
    interval = change.change.interval
    verdict: GateVerdict = "undecided"
    if interval and interval.high < -margin:
        verdict = "worse"
    elif interval and interval.low > margin:
        verdict = "better"
    elif not change.texts_differ or (interval and interval.low >= -margin):
        verdict = "unchanged"
    finding = f"{change.name} {change.a:.1%} → {change.b:.1%} on {change.change.n} rows"
    return Gate(name="accuracy", verdict=verdict, margin=margin, finding=finding)


def _outputs(row: ComparisonRow, tolerance: float | None) -> Iterator[Gate]:
    outputs = row.outputs
    if outputs is None:
        return
    difference = outputs.largest_difference
    verdict: GateVerdict
    finding = outputs.detail or outputs.state
    if outputs.new_not_finite:
        verdict = "worse"
        finding = "B gives NaN or infinity where A does not"
    elif outputs.state == "identical":
        verdict = "unchanged"
        finding = "identical"
    elif tolerance is None:
        verdict = "not_gated"
    elif difference is None:
        verdict = "worse"
        finding = f"they can't be held to the tolerance: {finding}"
    else:
        verdict = "worse" if difference > tolerance else "unchanged"
    if difference is not None and not outputs.new_not_finite:
        finding = f"largest difference {difference:.3g}"
    yield Gate(name="outputs", verdict=verdict, margin=tolerance, finding=finding)


def _size(a: ArmFigures, b: ArmFigures, margin: float | None) -> Iterator[Gate]:
    if not a.file_bytes or not b.file_bytes:
        return
    growth = b.file_bytes / a.file_bytes - 1
    verdict: GateVerdict
    if abs(growth) <= (margin or 0):
        verdict = "unchanged"
    elif margin is None:
        verdict = "not_gated"
    else:
        verdict = "worse" if growth > 0 else "better"
    yield Gate(name="file size", verdict=verdict, margin=margin, finding=f"{a.file_bytes:,} → {b.file_bytes:,} bytes")
