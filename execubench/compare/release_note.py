"""A sweep's results as a release note needs them: a row for each model, a column for each device, and what changed."""

from collections.abc import Callable, Iterator

from execubench.compare.gates import conclusion_of
from execubench.compare.markdown import as_text, timed_inputs
from execubench.harness.ratios import verdict_of
from execubench.report.tables import Table, markdown_table
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, Gate, Ratio

FAILURES = {"a": "aborted → runs", "b": "runs → aborted", "both": "aborted in both"}


def release_note(results: ComparisonResults) -> str:
    conclusion = conclusion_of(results)
    is_plain_pass = conclusion.state == "passed" and not any(
        gate.skipped for row in results.models for gate in row.gates
    )
    changes = {"Memory": _changes(results, _memory), "Outputs": _changes(results, _outputs)}
    lines = [*(f"{title}: {said}." for title, said in changes.items() if said), _method(results)]
    blocks = [_table(results), "\n".join(f"- {as_text(line)}" for line in lines)]
    return "\n\n".join(blocks if is_plain_pass else [as_text(conclusion.headline), *blocks])


def _table(results: ComparisonResults) -> str:
    cells = {(row.model, row.device): _cell(row, results) for row in results.models}
    models, devices = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    inputs = {row.model: f" ({label})" for row in results.models if (label := timed_inputs(row))}
    marks = {row.device: " (Vulkan on a software renderer)" for row in results.models if row.software_gpu}
    marks |= {row.device: " (a stand-in, no phone)" for row in results.models if row.stand_in}
    rows = [[model + inputs.get(model, ""), *(cells.get((model, each), "-") for each in devices)] for model in models]
    return markdown_table(Table("Time", ["Model", *(each + marks.get(each, "") for each in devices)], rows))


def _cell(row: ComparisonRow, results: ComparisonResults) -> str:
    if row.verdict == "failed":
        return FAILURES.get(row.fails_in or "", "not compared")
    if row.ratio is None:
        return row.verdict.replace("_", " ")
    margins = results.margins.of_stages(results.margin)
    stages = [
        f"{stage} {_times(row.stages[stage], margin)}"
        for stage, margin in margins.items()
        if stage in row.stages and verdict_of(row.stages[stage], margin) not in ("unchanged", "undecided", row.verdict)
    ]
    return _times(row.ratio, results.margin) + (f" ({', '.join(stages)})" if stages else "")


def _times(ratio: Ratio, margin: float) -> str:
    verdict = verdict_of(ratio, margin)
    return f"{max(ratio.value, 1 / ratio.value):.2f}x {verdict}" if verdict in ("faster", "slower") else verdict


def _changes(results: ComparisonResults, show: Callable[[ComparisonRow], Iterator[str]]) -> str:
    """Name a model once if it changed alike on every device."""
    said = []
    for model in dict.fromkeys(row.model for row in results.models):
        by_device = {row.device: ", ".join(show(row)) for row in results.models if row.model == model}
        if len(set(by_device.values())) == 1:
            said += [f"{model} {text}" for text in set(by_device.values()) if text]
        else:
            said += [f"{model} on {device} {text}" for device, text in by_device.items() if text]
    return "; ".join(said)


def _memory(row: ComparisonRow) -> Iterator[str]:
    return (_finding(gate) for gate in row.gates if gate.name == "memory" and gate.verdict != "unchanged")


def _outputs(row: ComparisonRow) -> Iterator[str]:
    has_changed = bool(row.outputs and row.outputs.state != "identical") or any(
        each.texts_differ for each in row.accuracy
    )
    gates = (gate for gate in row.gates if gate.name in ("outputs", "accuracy"))
    return (_finding(gate) for gate in gates if has_changed or gate.verdict != "unchanged")


def _finding(gate: Gate) -> str:
    finding = gate.finding.removesuffix(".")
    return f"{gate.verdict.replace('_', ' ')} ({finding})" if gate.verdict in ("not_checked", "undecided") else finding


def _method(results: ComparisonResults) -> str:
    pairs = sorted({row.pairs for row in results.models if row.pairs and row.ratio})
    counts = " to ".join(dict.fromkeys(map(str, [*pairs[:1], *pairs[-1:]])))
    design = f"{counts or 'no'} pairs of launches side by side" if results.paired else "two unpaired runs"
    return (
        f"Method: {results.b} against {results.a}, {design}. Unchanged is within {100 * results.margin:g}%, and all "
        "verdicts on time hold together at 95%."
    )
