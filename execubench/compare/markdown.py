"""A sweep's results in full, as Markdown. Each figure stands once."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from execubench.common.text import for_markdown, printable
from execubench.compare.gates import MIN_MEMORY_MIB, conclusion_of
from execubench.report.figures import OF_AN_OUTPUT, inputs_label, number
from execubench.report.profiles import SHOWN_ROWS
from execubench.report.tables import Table, markdown_table
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, Gate
from execubench.schemas.pairs import STAGES
from execubench.workloads.tensors.fidelity import TensorFidelity

PAIRED = (
    "A time is B's over A's, so below 1 is faster. Its interval is from paired launches, and all intervals together "
    "hold at 95%. A verdict needs the whole interval beyond, or within, the margin. The milliseconds are "
    "pooled medians."
)
UNPAIRED = (
    "**These runs are unpaired:** whatever changed on the device between them passes for a change of the build. "
    "A time is B's over A's, with Welch's interval over jobs; all intervals together hold at 95%. The milliseconds are "
    "pooled medians."
)
OPPOSITE = "these medians point the other way, since they pool all requests: go by the ratio"
DESIGNS = {"turns": "Both arms stayed loaded and took turns", "launches": "The arms were launched one after the other"}
LOG_STARTS = "Its log says:"
RUNS = {"a": "only B runs", "b": "only A runs"}


def comparison_markdown(results: ComparisonResults, after_headline: str = "") -> str:
    return "\n\n".join(
        filter(None, [as_text(conclusion_of(results).headline), after_headline, comparison_body(results)])
    )


def comparison_body(results: ComparisonResults) -> str:
    has_times = any(row.ratio for row in results.models)
    parts = [
        f"A: {as_text(results.a)}. B: {as_text(results.b)}. {coverage(results)}",
        markdown_table(Table("Gates", ["Model", "Gate", "Verdict", "Margin", "A → B"], list(_gates(results)))),
        _closeness(results),
        *(block for row in results.models for block in _operators(row)),
        "\n".join(f"- {as_text(note)}" for note in dict.fromkeys(_notes(results))),
        (PAIRED if results.paired else UNPAIRED) if has_times else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def coverage(results: ComparisonResults) -> str:
    verdicts = Counter(row.verdict for row in results.models if row.ratio)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    return f"Compared {verdicts.total()} of {len(results.models)} in time" + (f": {counts}." if counts else ".")


def as_text(text: str) -> str:
    return for_markdown(printable(text))


def without_log(text: str) -> str:
    return text.partition(LOG_STARTS)[0].strip()


def timed_inputs(row: ComparisonRow) -> str:
    """Say what the times are of."""
    sides = [side for side in (row.a, row.b) if side]
    shapes = [f"{side.shape.prompt_tokens} prompt tokens, {side.shape.steps} steps" for side in sides if side.shape]
    return " → ".join(dict.fromkeys(filter(None, [*(inputs_label(side.tensors) for side in sides), *shapes])))


def _place(row: ComparisonRow) -> str:
    return f"{row.model} on {row.device}"


def _gates(results: ComparisonResults) -> Iterator[list[str]]:
    for row in results.models:
        if row.verdict == "failed":
            medians = _medians(row) if row.fails_in in RUNS else []
            yield [
                _place(row),
                "load and run",
                RUNS.get(row.fails_in or "", "not compared"),
                "-",
                "; ".join([*medians, without_log(str(row.reason))]),
            ]
        for gate in row.gates:
            verdict = gate.verdict.replace("_", " ") + (", skipped" if gate.skipped else "")
            yield [_place(row), gate.name, verdict, _margin(gate, row), "; ".join([gate.finding, *_details(gate, row)])]


def _margin(gate: Gate, row: ComparisonRow) -> str:
    if gate.margin is None:
        return "-"
    if gate.name == "outputs" and not (row.outputs and row.outputs.passages):
        return f"{gate.margin:g}"
    if gate.name == "memory":
        return f"{100 * gate.margin:g}%, and at least {MIN_MEMORY_MIB} MiB"
    return f"{100 * gate.margin:g}{' pt' if gate.name == 'accuracy' else '%'}"


def _details(gate: Gate, row: ComparisonRow) -> Iterator[str]:
    if gate.name == "time" and row.ratio:
        yield from _medians(row)
        yield from [OPPOSITE] if _point_opposite_ways(row) else []
        yield from [_pairs(row, "time")] if row.pairs else []
        yield from filter(None, [timed_inputs(row)])
    elif gate.name in STAGES and row.pairs_of:
        yield _pairs(row, gate.name)
    elif gate.name == "memory" and row.memory and not gate.on_gpu:
        yield f"peak of the {row.memory}"
    elif gate.name == "outputs" and (found := row.outputs):
        yield from [found.detail] if found.detail and found.detail not in gate.finding else []
        yield from (
            [f"{found.rows} input{'s' * (found.rows != 1)}"] if found.rows and " input" not in gate.finding else []
        )
        if first := found.first_difference:
            yield f"first at token {first.token} of {first.row}"
        if (inputs := inputs_label(found.inputs)) and inputs != timed_inputs(row):
            yield inputs


def _pairs(row: ComparisonRow, name: str) -> str:
    count = row.pairs_of.get(name, row.pairs)
    return f"{count} pairs" if count == row.pairs else f"decided at {count} of {row.pairs} pairs"


def _medians(row: ComparisonRow) -> list[str]:
    values = [side and side.median_ms for side in (row.a, row.b)]
    return [f"{' → '.join(number(each, 'ms') if each else '-' for each in values)} ms"] if any(values) else []


def _point_opposite_ways(row: ComparisonRow) -> bool:
    if not (row.ratio and row.a and row.a.median_ms and row.b and row.b.median_ms):
        return False
    change = row.b.median_ms - row.a.median_ms
    return (row.ratio.low > 1 and change < 0) or (row.ratio.high < 1 and change > 0)


def _closeness(results: ComparisonResults) -> str:
    outputs = [(row, each) for row in results.models if row.outputs for each in row.outputs.closeness]
    units = {name: score.unit for name, score in TensorFidelity.scores.items()}
    names = [name for name in OF_AN_OUTPUT if any(name in each.measures for _, each in outputs)]
    rows = [
        [_place(row), each.name]
        + [number(each.measures[name], units[name]) if name in each.measures else "-" for name in names]
        for row, each in outputs
    ]
    columns = ["B against A", "Output", *(OF_AN_OUTPUT[name] for name in names)]
    return markdown_table(Table("Outputs", columns, rows)) if names else ""


def _operators(row: ComparisonRow) -> Iterator[str]:
    """Yield a table for each profiled stage, with the operators whose time changed most."""
    for stage in dict.fromkeys(each.stage for each in row.operators):
        changes = [each for each in row.operators if each.stage == stage][:SHOWN_ROWS]
        rows = [
            [
                each.name,
                f"{each.a_calls} → {each.b_calls}",
                f"{number(each.a_ms, 'ms')} → {number(each.b_ms, 'ms')}",
                f"{each.b_ms - each.a_ms:+.3g}",
            ]
            for each in changes
        ]
        yield as_text(f"Operators of {row.model} on {row.device}, {stage}. They are from one launch of each arm.")
        yield markdown_table(Table("Operators", ["operator", "calls", "ms", "change, ms"], rows))


def _notes(results: ComparisonResults) -> Iterator[str]:
    designs: dict[str, list[str]] = defaultdict(list)
    for row in results.models:
        if row.reason and row.ratio:
            yield f"{_place(row)}: {row.reason}"
        if row.measured_as and row.measured_as not in row.model:
            yield f"{_place(row)}: it was measured under the name {row.measured_as}."
        if row.contended_launches:
            yield f"{_place(row)}: {row.contended_launches} launches were contended. They are counted."
        if row.flagged_launches:
            yield f"{_place(row)}: {row.flagged_launches} launches were warm or capped. They are counted."
        if row.design and row.ratio:
            designs[DESIGNS[row.design]].append(_place(row))
    for design, places in designs.items():
        yield f"{design}{' for ' + ', '.join(places) if len(designs) > 1 else ''}."
    for row in results.models:
        if row.stand_in:
            yield f"{row.device} is a stand-in or a rehearsal. Its figures are no phone's."
        if row.software_gpu:
            yield f"On {row.device}, Vulkan ran on a software renderer. Its times say nothing of any GPU."
        runtimes = {
            name: ", ".join([side.runtime, *side.settings]) for name, side in (("A", row.a), ("B", row.b)) if side
        }
        for runtime in runtimes.values():
            yield f"{' and '.join(name for name in runtimes if runtimes[name] == runtime)} on {row.device}: {runtime}."
