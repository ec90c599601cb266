"""A sweep as Markdown, fit for release notes."""

from collections import Counter
from collections.abc import Callable, Iterator

from execubench.report.figures import figure, number
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, Ratio
from execubench.text import for_markdown, printable

PAIRED = (
    "Each figure is B's time over A's, so below 1 is faster. Its interval is from paired launches in ABBA order, and "
    "all intervals together hold at 95%. A verdict needs the whole interval beyond, or within, a margin of "
    "{margin:g}%. The milliseconds are pooled medians."
)
UNPAIRED = (
    "**These runs are unpaired:** whatever changed on the device between them passes for a change of the build. "
    "Each figure is B's time over A's, with Welch's interval over jobs; all intervals together hold at 95%. The margin "
    "is {margin:g}%. The milliseconds are pooled medians."
)


def coverage(results: ComparisonResults) -> str:
    verdicts = Counter(row.verdict for row in results.models if row.ratio)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    return f"Compared {verdicts.total()} of {len(results.models)}" + (f": {counts}." if counts else ".")


def comparison_markdown(results: ComparisonResults) -> str:
    method = (PAIRED if results.paired else UNPAIRED).format(margin=100 * results.margin)
    parts = [
        f"A: {_text(results.a)}. B: {_text(results.b)}. {coverage(results)}",
        _grid(results, "Time", _time),
        method,
        _grid(results, "Peak memory, MiB", _memory),
        _grid(results, "Outputs", _outputs),
        "\n".join(f"- {_text(note)}" for note in dict.fromkeys(_notes(results))),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def ratio_text(ratio: Ratio) -> str:
    return f"{ratio.value:.3f} ({ratio.low:.3g} to {ratio.high:.3g})"


def _text(text: str) -> str:
    return for_markdown(printable(text))


def _grid(results: ComparisonResults, title: str, show: Callable[[ComparisonRow], str]) -> str:
    """Models by devices."""
    cells = {(row.model, row.device): show(row) for row in results.models}
    models, devices = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    lines = [[title, *map(_text, devices)], ["---"] * (len(devices) + 1)]
    lines += [[_text(model), *(cells.get((model, device), "") for device in devices)] for model in models]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _time(row: ComparisonRow) -> str:
    medians = _both(row, "median_ms", "ms")
    if row.verdict == "failed":
        outcome = (row.reason or "").partition(":")[0]
        said = {"Fails in A only": "only B runs", "Fails in B only": "**only A runs**"}.get(outcome, "not compared")
        return f"{said}; {medians} ms" if medians and said != "not compared" else said
    verdict = f"**{row.verdict}**" if row.verdict in ("faster", "slower") else row.verdict
    pairs = [f"{row.pairs} pairs"] if row.pairs else []
    return "; ".join(
        [
            f"{verdict} {ratio_text(row.ratio)}" if row.ratio else verdict,
            *([f"{medians} ms"] if medians else []),
            *pairs,
        ]
    )


def _memory(row: ComparisonRow) -> str:
    both = _both(row, "memory_mib", "MiB")
    return f"{both} ({'the model' if row.memory == 'model' else 'the process'})" if both else "-"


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


def _notes(results: ComparisonResults) -> Iterator[str]:
    for row in results.models:
        where = f"{row.model} on {row.device}"
        if row.reason:
            yield f"{where}: {row.reason}"
        if row.stages:
            yield f"{where}: " + ", ".join(f"{name} {ratio_text(ratio)}" for name, ratio in row.stages.items()) + "."
        if row.flagged_launches:
            yield f"{where}: {row.flagged_launches} launches were warm or capped. They are counted."
    for row in results.models:
        if row.stand_in:
            yield f"{row.device} is a stand-in or a rehearsal. Its figures are no phone's."
        for name, side in (("A", row.a), ("B", row.b)):
            if side:
                yield f"{name} on {row.device}: {side.runtime}."
