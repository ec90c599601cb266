"""The headline tables and notes, as plain text. The terminal, the HTML page and Prefect all show these."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from execubench.schemas.summary import Cell, Estimate, Metric, Summary

LEGEND = {
    "]": "[low, high] is a 95% interval; a median's is on the narrow side with under ten jobs.",
    ")": "(p25 to p75) is only the spread of the requests: for an interval, run five replicates or more.",
    "*": "* marks each job's own median, shown where there are under five values.",
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Section:
    """One model on one device and runtime."""

    title: str
    tables: list[Table]
    notes: list[str]


def number(value: float, unit: str) -> str:
    if unit == "share":
        return f"{100 * value:.1f}%"
    if unit == "difference":
        return f"{100 * value:+.1f} pt"
    return f"{value:,.0f}" if abs(value) >= 100 or unit in ("tokens", "level") else f"{value:.3g}"


def figure(estimate: Estimate | None, unit: str) -> str:
    """A value with its uncertainty."""
    if estimate is None:
        return "-"
    if estimate.value is None:
        medians = estimate.by_job.values() if isinstance(estimate, Metric) else ()
        return ", ".join(f"{number(value, unit)}*" for value in medians) or "-"
    value = number(estimate.value, unit)
    if interval := estimate.interval:
        return f"{value} [{number(interval.low, unit)}, {number(interval.high, unit)}]"
    quartiles = estimate.percentiles if isinstance(estimate, Metric) and estimate.statistic == "median" else {}
    low, high = quartiles.get("p25"), quartiles.get("p75")
    return value if low is None or high is None else f"{value} ({number(low, unit)} to {number(high, unit)})"


def sections(summary: Summary) -> list[Section]:
    groups = defaultdict(list)
    for cell in summary.cells:
        groups[cell.model, cell.device, cell.executorch].append(cell)
    found = [_section(cells, summary) for cells in groups.values()]
    return found + ([Section("Agreement", [_agreement_table(summary)], [])] if summary.agreements else [])


def _section(cells: list[Cell], summary: Summary) -> Section:
    first, keys = cells[0], [cell.key for cell in cells if cell.key]
    devices = sorted({each.model for each in summary.devices if any(key.device_id == each.id for key in keys)})
    threads = sorted({str(key.runtime.threads) for key in keys if key.runtime.threads})
    title = f"{first.model} on {first.device}" + (f" ({', '.join(devices)})" if devices else "")
    title += f", ExecuTorch {first.executorch}" + (f", threads: {', '.join(threads)}" if threads else "")
    tables = [
        Table(name, columns, [row(cell) for cell in cells if cell.kind == kind and cell.metrics])
        for name, kind, columns, row in LAYOUTS
    ]
    return Section(title, [table for table in tables if table.rows], list(_notes(cells)))


def _shown(cell: Cell, name: str | None) -> str:
    metric = cell.metrics.get(name or "")
    return figure(metric, metric.unit) if metric else "-"


def _plain(cell: Cell, name: str) -> str:
    metric = cell.metrics.get(name)
    return "-" if metric is None or metric.value is None else number(metric.value, metric.unit)


def _memory(cell: Cell) -> str:
    return " / ".join(_plain(cell, name) for name in ("peak_rss_mib", "model_memory_mib", "predicted_memory_mib"))


def _count(cell: Cell) -> str:
    return f"{cell.metrics[cell.headline].n if cell.headline else 0} / {len(cell.jobs)}"


def _speed_row(cell: Cell) -> list[str]:
    speeds = (_shown(cell, name) for name in ("ttft_ms", "prefill_tps", "decode_tps"))
    return [cell.id, *speeds, _memory(cell), _count(cell)]


def _quality_row(cell: Cell) -> list[str]:
    return [
        cell.id,
        cell.headline or "-",
        _shown(cell, cell.headline),
        _plain(cell, "truncated"),
        _memory(cell),
        _count(cell),
    ]


def _check_row(cell: Cell) -> list[str]:
    passed = cell.metrics["passed"].value if "passed" in cell.metrics else None
    return [cell.id, "undecided" if passed is None else "passed" if passed == 1 else "FAILED", cell.reason or ""]


MEMORY = "MiB: peak / model / predicted"
LAYOUTS: list[tuple[str, str, list[str], Callable[[Cell], list[str]]]] = [
    ("Speed", "speed", ["cell", "TTFT ms", "prefill tok/s", "decode tok/s", MEMORY, "n / jobs"], _speed_row),
    ("Quality", "quality", ["cell", "metric", "score", "cut off", MEMORY, "n / jobs"], _quality_row),
    ("Checks", "check", ["cell", "result", "detail"], _check_row),
]


def _notes(cells: list[Cell]) -> Iterator[str]:
    unfinished = defaultdict(list)
    for cell in cells:
        if cell.state != "measured":
            unfinished[cell.state, cell.reason].append(" ".join(filter(None, [cell.workload, cell.bucket])))
    for (state, reason), names in unfinished.items():
        yield f"{', '.join(dict.fromkeys(names))}: {state.replace('_', ' ')}. {reason}"
    for cell in cells:
        if cell.metrics and cell.kind != "check" and (remarks := list(_remarks(cell))):
            yield f"{cell.id}: {'; '.join(remarks)}."


def _remarks(cell: Cell) -> Iterator[str]:
    if cell.ineligible:
        yield f"{len(cell.ineligible)} rows do not fit the window"
    if cell.left_out:
        kept = f" ({_plain(cell, 'kept')} kept)" if "kept" in cell.metrics else ""
        yield "left out of the timings: " + ", ".join(f"{n} {why}" for why, n in cell.left_out.items()) + kept
    if cell.flags:
        yield "flagged: " + ", ".join(f"{count} {flag}" for flag, count in cell.flags.items())
    headline = cell.metrics.get(cell.headline or "")
    if headline and headline.unflagged and headline.unflagged.value is not None:
        yield f"{cell.headline} without them is {figure(headline.unflagged, headline.unit)}"


def _agreement_table(summary: Summary) -> Table:
    where = {cell.id: f"{cell.device}, {cell.executorch}" for cell in summary.cells}
    rows = [
        [
            f"{each.a} ({where[each.a]})",
            f"{each.b} ({where[each.b]})",
            *map(str, (each.rows, each.texts_differ, each.verdicts_differ)),
            figure(each.difference, "difference"),
        ]
        for each in summary.agreements
    ]
    return Table("The same rows", ["a", "b", "rows", "texts differ", "verdicts differ", "b - a"], rows)


def legend(found: list[Section]) -> str:
    """Explains the forms of figure that occur, each known by its last character."""
    texts = (text for section in found for table in section.tables for row in table.rows for text in row)
    endings = {text[-1] for text in texts if text.lstrip("+-")[:1].isdigit()}
    return " ".join(sentence for ending, sentence in LEGEND.items() if ending in endings)
