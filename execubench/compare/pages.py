"""A sweep's results: its verdict as an exit code, its Markdown for release notes, and its page, which has no script."""

import base64
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from markdown_it import MarkdownIt

from execubench.common.files import write_text
from execubench.common.text import for_markdown, printable
from execubench.compare.rows import pairs_in
from execubench.errors import ExecubenchError, GateError, UndecidedError, failure_of
from execubench.report.figures import OF_AN_OUTPUT, figure, inputs_label, number
from execubench.report.plots import MAX_LABEL, Mark, Panel
from execubench.report.profiles import SHOWN_ROWS
from execubench.report.results import HTML, pages_sha256, render
from execubench.report.tables import Table, markdown_table
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, Gate, Ratio
from execubench.store.base import COMPARISON, Store
from execubench.store.raw import JOB, REQUESTS, SERVER_LOG, RawJob
from execubench.store.records import write_record
from execubench.workloads.tensors.fidelity import TensorFidelity

MARKDOWN = "compare.md"
PLOT = "compare.svg"

PAIRED = (
    "Each figure is B's time over A's, so below 1 is faster. Its interval is from paired launches, and "
    "all intervals together hold at 95%. A verdict needs the whole interval beyond, or within, a margin of "
    "{margin:g}%. The milliseconds are pooled medians."
)
UNPAIRED = (
    "**These runs are unpaired:** whatever changed on the device between them passes for a change of the build. "
    "Each figure is B's time over A's, with Welch's interval over jobs; all intervals together hold at 95%. The margin "
    "is {margin:g}%. The milliseconds are pooled medians."
)
OPPOSITE = "these medians point the other way, since they pool all requests: go by the ratio"
DESIGNS = {"turns": "both arms stayed loaded and took turns", "launches": "the arms were launched one after the other"}


def write_comparison(results: ComparisonResults, folder: Path, store: Store | None = None) -> None:
    """Write a sweep's files. Only paired results have a ``store`` with their launches."""
    folder.mkdir(parents=True, exist_ok=True)
    write_comparison_pages(results, folder, store)
    write_record(folder / COMPARISON, results.model_copy(update={"pages_sha256": pages_sha256()}))


def store_comparison(results: ComparisonResults, store: Store) -> Path:
    folder = store.results(results.run_id)
    write_comparison(results, folder, store)
    store.seal_results(folder)
    return folder


def write_comparison_pages(
    results: ComparisonResults, folder: Path, store: Store | None, store_path: str = "../.."
) -> None:
    plot = comparison_svg(results)
    text = comparison_markdown(results, f"![B's time over A's]({PLOT})")
    write_text(folder / MARKDOWN, f"{text}\n{raw_links(results, store_path)}\n")
    write_text(folder / PLOT, plot)
    write_text(folder / HTML, comparison_html(results, plot, store, store_path))


def comparison_svg(results: ComparisonResults) -> str:
    """Plot a sweep's ratios and intervals against its margin."""
    marks = []
    for row in results.models:
        label = f"{printable(f'{row.model} on {row.device}')[:MAX_LABEL]}: {row.verdict}"
        figures = (row.ratio.value, (row.ratio.low, row.ratio.high)) if row.ratio else (None, None)
        marks.append(Mark(label, row.verdict, *figures))
    title = f"B's time over A's{'' if results.paired else ', unpaired'}. The band is the margin."
    return render("plot.svg.jinja", panels=[Panel(title, marks, (1 / (1 + results.margin), 1 + results.margin))])


def as_json(results: ComparisonResults, folder: Path | None) -> dict[str, Any]:
    verdicts = {row.verdict for row in results.models}
    overall = next(each for each in ("slower", "failed", "undecided", "faster", "unchanged") if each in verdicts)
    return {
        "results": folder and str(folder),
        "verdict": overall,
        "headline": headline(results),
        "regressions": regressions(results),
        "coverage": coverage(results),
        **results.model_dump(mode="json"),
    }


def gate(results: ComparisonResults) -> ExecubenchError | None:
    """Return the error that a sweep ends with, if any.

    A regression comes before a model that could not be compared, and that before an open verdict.
    """

    def named(rows: list[ComparisonRow]) -> str:
        return ", ".join(dict.fromkeys(row.model for row in rows))

    failed = [row for row in results.models if row.verdict == "failed"]
    if regressions(results):
        return GateError(headline(results))
    if not_compared := [row for row in failed if row.fails_in != "a"]:
        reasons = [f"{row.model}: {row.reason}" for row in not_compared]
        return failure_of(reasons, evidence_lost=any(row.evidence_lost for row in not_compared))
    if undecided := [row for row in results.models if row.verdict == "undecided"]:
        causes = [f"{row.model}: {row.reason}" for row in undecided if row.reason and not row.ratio]
        if any(row.ratio or not row.reason for row in undecided):
            causes.append("Use a quieter device, more launches or a wider margin.")
        return UndecidedError(" ".join([f"Undecided: {named(undecided)}.", *causes]))
    return None


def coverage(results: ComparisonResults) -> str:
    verdicts = Counter(row.verdict for row in results.models if row.ratio)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    return f"Compared {verdicts.total()} of {len(results.models)}" + (f": {counts}." if counts else ".")


def regressions(results: ComparisonResults) -> list[str]:
    """List all in which B is worse than A, each with its figures."""
    found = []
    for row in results.models:
        worse = [gate for gate in row.gates if gate.verdict == "worse"]
        causes = [f"{gate.name} ({gate.finding})" for gate in worse]
        if row.fails_in == "b":
            causes.insert(0, f"it does not load or run ({row.reason})")
        has_other_outputs = row.outputs and row.outputs.state != "identical"
        if results.require_identical and has_other_outputs and all(gate.name != "outputs" for gate in worse):
            causes.append("outputs (they are not identical)")
        if causes:
            found.append(f"{row.model} on {row.device}: {', '.join(causes)}")
    return found


def headline(results: ComparisonResults) -> str:
    """Say in one line what regressed, or else what is still open."""
    if found := regressions(results):
        return f"Regressed: {'; '.join(found)}."
    not_compared = [row.model for row in results.models if row.verdict == "failed" and row.fails_in != "a"]
    undecided = []
    for row in results.models:
        names = ["time"] if row.verdict == "undecided" else []
        names += [gate.name for gate in row.gates if gate.verdict == "undecided"]
        if names:
            undecided.append(f"{', '.join(dict.fromkeys(names))} of {row.model}")
    if not (not_compared or undecided):
        return "Nothing regressed."
    parts = {"Not compared": not_compared, "Undecided": undecided}
    said = [f"{title}: {'; '.join(dict.fromkeys(items))}." for title, items in parts.items() if items]
    return " ".join([*said, "No regression was shown."])


def comparison_markdown(results: ComparisonResults, after_headline: str = "") -> str:
    return "\n\n".join(filter(None, [_text(headline(results)), after_headline, comparison_body(results)]))


def comparison_body(results: ComparisonResults) -> str:
    method = (PAIRED if results.paired else UNPAIRED).format(margin=100 * results.margin)
    parts = [
        f"A: {_text(results.a)}. B: {_text(results.b)}. {coverage(results)}",
        _grid(results, "Time", _time),
        method,
        _gates(results),
        _grid(results, "Peak memory, MiB", _memory),
        _grid(results, "Outputs", _outputs),
        _closeness(results),
        *(block for row in results.models for block in _operators(row)),
        "\n".join(f"- {_text(note)}" for note in dict.fromkeys(_notes(results))),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def ratio_text(ratio: Ratio) -> str:
    return f"{ratio.value:.3f} ({ratio.low:.3g} to {ratio.high:.3g})"


def _text(text: str) -> str:
    return for_markdown(printable(text))


def _grid(results: ComparisonResults, title: str, show: Callable[[ComparisonRow], str]) -> str:
    """Draw a table of models by devices."""
    cells = {(row.model, row.device): show(row) for row in results.models}
    models, devices = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    inputs = {row.model: [_text(label)] for row in results.models if (label := _inputs(row))}
    header = [title, *(["Inputs"] if inputs else []), *map(_text, devices)]
    lines = [header, ["---"] * len(header)]
    for model in models:
        taken = inputs.get(model, ["-"]) if inputs else []
        lines.append([_text(model), *taken, *(cells.get((model, device), "") for device in devices)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _inputs(row: ComparisonRow) -> str:
    labels = (inputs_label(side.tensors) for side in (row.a, row.b) if side)
    return " → ".join(dict.fromkeys(filter(None, labels)))


def _closeness(results: ComparisonResults) -> str:
    outputs = [(row, each) for row in results.models if row.outputs and _inputs(row) for each in row.outputs.closeness]
    units = {name: score.unit for name, score in TensorFidelity.scores.items()}
    names = [name for name in OF_AN_OUTPUT if any(name in each.measures for _, each in outputs)]
    rows = [
        [f"{row.model} on {row.device}", _inputs(row), each.name]
        + [number(each.measures[name], units[name]) if name in each.measures else "-" for name in names]
        for row, each in outputs
    ]
    columns = ["B against A", "Inputs", "Output", *(OF_AN_OUTPUT[name] for name in names)]
    return markdown_table(Table("Outputs", columns, rows)) if rows else ""


def _time(row: ComparisonRow) -> str:
    medians = _both(row, "median_ms", "ms")
    if row.verdict == "failed":
        said = {"a": "only B runs", "b": "**only A runs**"}.get(row.fails_in or "", "not compared")
        return f"{said}; {medians} ms" if medians and said != "not compared" else said
    verdict = f"**{row.verdict}**" if row.verdict in ("faster", "slower") else row.verdict
    pairs = [f"{row.pairs} pairs"] if row.pairs else []
    return "; ".join(
        [
            f"{verdict} {ratio_text(row.ratio)}" if row.ratio else verdict,
            *([f"{medians} ms"] if medians else []),
            *([OPPOSITE] if _point_opposite_ways(row) else []),
            *pairs,
        ]
    )


def _point_opposite_ways(row: ComparisonRow) -> bool:
    if not (row.ratio and row.a and row.a.median_ms and row.b and row.b.median_ms):
        return False
    return (row.ratio.value - 1) * (row.b.median_ms - row.a.median_ms) < 0


def _gates(results: ComparisonResults) -> str:
    rows = [
        [f"{row.model} on {row.device}", gate.name, gate.verdict.replace("_", " "), _margin(gate), gate.finding]
        for row in results.models
        for gate in row.gates
    ]
    return markdown_table(Table("Gates", ["Model", "Gate", "Verdict", "Margin", "A → B"], rows)) if rows else ""


def _margin(gate: Gate) -> str:
    if gate.margin is None:
        return "-"
    if gate.name == "outputs":
        return f"{gate.margin:g}"
    return f"{100 * gate.margin:g}{' pt' if gate.name == 'accuracy' else '%'}"


def _memory(row: ComparisonRow) -> str:
    both = _both(row, "memory_mib", "MiB")
    return f"{both} (the {row.memory or 'process'})" if both else "-"


def _both(row: ComparisonRow, name: str, unit: str) -> str:
    values = [getattr(side, name, None) for side in (row.a, row.b)]
    shown = ["-" if value is None else number(value, unit) for value in values]
    return " → ".join(shown) if values != [None, None] else ""


def _outputs(row: ComparisonRow) -> str:
    if not (found := row.outputs):
        return "-"
    state = "bit-identical" if found.state == "identical" and not found.detail else found.state.replace("_", " ")
    parts = [state, *filter(None, [found.detail])]
    if found.largest_difference is not None:
        parts.append(f"largest difference {found.largest_difference:.3g}")
    if first := found.first_difference:
        parts.append(f"first at token {first.token} of {first.row}")
    for each in row.accuracy:
        change = figure(each.change, "difference")
        parts.append(f"{each.name} {each.a:.1%} → {each.b:.1%}, change {change}, n = {each.change.n}")
    return _text("; ".join(parts))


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
        yield _text(f"Operators of {row.model} on {row.device}, {stage}. They are from one launch of each arm.")
        yield markdown_table(Table("Operators", ["operator", "calls", "ms", "change, ms"], rows))


def _notes(results: ComparisonResults) -> Iterator[str]:
    for row in results.models:
        where = f"{row.model} on {row.device}"
        if row.reason:
            yield f"{where}: {row.reason}"
        if row.measured_as:
            yield f"{where}: it was measured under the name {row.measured_as}."
        if row.design and row.ratio:
            yield f"{where}: {DESIGNS[row.design]}, in ABBA order."
        if row.contended_launches:
            yield f"{where}: {row.contended_launches} launches were contended by other processes. They are counted."
        if row.flagged_launches:
            yield f"{where}: {row.flagged_launches} launches were warm or capped. They are counted."
    for row in results.models:
        if row.stand_in:
            yield f"{row.device} is a stand-in or a rehearsal. Its figures are no phone's."
        for name, side in (("A", row.a), ("B", row.b)):
            if side:
                yield f"{name} on {row.device}: {', '.join([side.runtime, *side.settings])}."


def comparison_html(results: ComparisonResults, plot: str, store: Store | None, store_path: str) -> str:
    """Draw the page. ``store_path`` leads from it to the store."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    launches = "\n\n".join(block for row in results.models if store for block in _launches(row, store, store_path))
    return render(
        "comparison.html.jinja",
        results=results,
        headline=printable(headline(results)),
        has_regressed=bool(regressions(results)),
        plot=base64.b64encode(plot.encode()).decode(),
        body=markdown.render(comparison_body(results)),
        launches=markdown.render(launches),
    )


def raw_links(results: ComparisonResults, store_path: str) -> str:
    """Return a list that links to each comparison's folder, in Markdown."""
    return "\n".join(
        f"- [Raw files of {for_markdown(f'{row.model} on {row.device}')}]({store_path}/{quote(row.folder)}/)"
        for row in results.models
        if row.folder
    )


def _launches(row: ComparisonRow, store: Store, store_path: str) -> Iterator[str]:
    if row.folder is None:
        return
    folder = store.folder(row.folder)

    def link(text: str, job: Path, file: str) -> str:
        return f"[{text}]({store_path}/{quote(f'{row.folder}/{job.name}/{file}')})"

    yield f"### {for_markdown(f'{row.model} on {row.device}')}"
    for job in sorted(folder.glob("*/")):
        if failure := RawJob(job).job.failure:
            log = link("Its log", job, SERVER_LOG if (job / SERVER_LOG).exists() else JOB)
            yield f"Launch {job.name} failed: {for_markdown(failure)} {log}"
    lines = [
        f"| {count} | {link(number(pair.a_ms, 'ms'), pair.a.raw.folder, REQUESTS)} "
        f"| {link(number(pair.b_ms, 'ms'), pair.b.raw.folder, REQUESTS)} | {pair.b_ms / pair.a_ms:.3f} |"
        for count, pair in enumerate(pairs_in(folder), 1)
    ]
    if lines:
        yield "\n".join(["| Pair | A, ms | B, ms | B over A |", "|---|---|---|---|", *lines])
