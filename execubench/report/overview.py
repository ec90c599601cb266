"""The headline tables and notes, as plain text. The terminal, the HTML page and Prefect all show these."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from execubench.report.figures import explain, figure, number
from execubench.schemas.job import RuntimeIdentity
from execubench.schemas.summary import Cell, CellKey, Summary

SPEEDS = {"TTFT ms": "ttft_ms", "prefill tok/s": "prefill_tps", "decode tok/s": "decode_tps"}
FOOTPRINT = {
    "peak MiB": "peak_rss_mib",
    "model's MiB": "model_memory_mib",
    "predicted": "predicted_memory_mib",
    "load ms": "load_ms",
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Section:
    """One model on one device, runtime and protocol."""

    title: str
    tables: list[Table]
    notes: list[str]


def sections(summary: Summary) -> list[Section]:
    titles, groups = _titles(summary), defaultdict(list)
    for cell in summary.cells:
        groups[titles[cell.id]].append(cell)
    found = [_section(title, cells) for title, cells in groups.items()]
    return found + ([Section("Agreement", [_agreement_table(summary)], [])] if summary.agreements else [])


def settings_of(summary: Summary) -> dict[str, str]:
    """By cell id: its runtime, and whatever else sets it apart from the cells of its model and device."""
    return {name: title[title.rindex(", ExecuTorch ") + 2 :] for name, title in _titles(summary).items()}


def cell_notes(cell: Cell) -> list[str]:
    return list(_remarks(cell)) if cell.metrics and cell.kind != "check" else []


def legend(found: list[Section]) -> str:
    return explain(text for section in found for table in section.tables for row in table.rows for text in row)


def _setting(key: CellKey) -> dict[str, str]:
    """What can set apart two cells of one model's name, device name and ExecuTorch version."""
    runtime = key.runtime
    hashes = {
        "tokenizer": key.tokenizer_sha256 or "none",
        "engine": runtime.engine_sha256,
        "protocol": key.protocol_sha256,
    }
    threads = str(runtime.threads or "of the engine's choice")
    named = {"threads": threads, "device": key.device_id, "torch": str(runtime.torch)}
    return named | {name: sha256[:8] for name, sha256 in hashes.items()}


def _differing(keys: Sequence[CellKey], key: CellKey) -> list[str]:
    return [f"{name} {value}" for name, value in _setting(key).items() if any(_setting(k)[name] != value for k in keys)]


def _engine(runtime: RuntimeIdentity) -> Iterator[str]:
    if runtime.executorch_declared:
        yield "by the plan's word"
    if not runtime.engine.startswith("host-"):
        yield " ".join(filter(None, [runtime.engine, runtime.engine_version]))
        yield f"timed by {runtime.timing_source}"


def _titles(summary: Summary) -> dict[str, str]:
    """By cell id. A cell that no job ran stands with the first that one did."""
    keys_at: dict[tuple[str, str, str], list[CellKey]] = defaultdict(list)
    device_models, titles = {each.id: each.model for each in summary.devices}, {}
    for cell in summary.cells:
        keys_at[cell.model, cell.device, cell.executorch] += [cell.key] if cell.key else []
    for cell in summary.cells:
        keys, parts = keys_at[cell.model, cell.device, cell.executorch], [f"ExecuTorch {cell.executorch}"]
        where = f"{cell.model} on {cell.device}"
        if key := cell.key or next(iter(keys), None):
            where += f" ({device_models[key.device_id]})" if key.device_id in device_models else ""
            parts += dict.fromkeys(
                [*_engine(key.runtime), f"threads {_setting(key)['threads']}", *_differing(keys, key)]
            )
        titles[cell.id] = ", ".join([where, *parts])
    return titles


def _section(title: str, cells: list[Cell]) -> Section:
    plain = {cell.id: " ".join(filter(None, [cell.workload, cell.bucket])) for cell in cells}
    repeats = Counter(plain[cell.id] for cell in cells if cell.metrics)
    names = {key: key if repeats[name] > 1 else name for key, name in plain.items()}
    ran = {
        kind: [cell for cell in cells if cell.kind == kind and cell.metrics]
        for kind in ("speed", "tensor", "quality", "check")
    }
    # Memory and loading belong to a job, which all the cells of a workload share.
    by_jobs = {tuple(cell.jobs): cell for cell in ran["speed"] + ran["tensor"] + ran["quality"]}.values()
    tables = [
        Table(
            "Speed",
            ["cell", *SPEEDS, "n", "jobs"],
            [[names[c.id], *_figures(c, SPEEDS), *_counts(c)] for c in ran["speed"]],
        ),
        Table(
            "Quality", ["cell", "metric", "score", "n", "cut off"], [[names[c.id], *_score(c)] for c in ran["quality"]]
        ),
        Table(
            "Latency",
            ["cell", "latency ms", "n", "jobs", "outputs"],
            [[names[c.id], _shown(c, "latency_ms"), *_counts(c), _outputs(c)] for c in ran["tensor"]],
        ),
        Table("Checks", ["cell", "result", "detail"], [[names[c.id], *_check(c)] for c in ran["check"]]),
        Table("Memory", ["jobs of", *FOOTPRINT], [[c.workload, *_figures(c, FOOTPRINT)] for c in by_jobs]),
    ]
    return Section(title, [table for table in tables if table.rows], list(_notes(cells, names)))


def _shown(cell: Cell, name: str | None) -> str:
    if name == "peak_rss_mib" and (whole := cell.metrics.get("launch_peak_mib")) and whole.value:
        name = "launch_peak_mib"  # Samples can miss the peak of a short launch.
    metric = cell.metrics.get(name or "")
    return figure(metric, metric.unit) if metric else "-"


def _plain(cell: Cell, name: str) -> str:
    metric = cell.metrics.get(name)
    return "-" if metric is None or metric.value is None else number(metric.value, metric.unit)


def _figures(cell: Cell, columns: dict[str, str]) -> list[str]:
    return [_shown(cell, name) for name in columns.values()]


def _counts(cell: Cell) -> list[str]:
    return [str(cell.metrics[cell.headline].n if cell.headline else 0), str(len(cell.jobs))]


def _score(cell: Cell) -> list[str]:
    cut_off = f"{_plain(cell, 'truncated')} at {cell.max_tokens}"
    return [cell.headline or "-", _shown(cell, cell.headline), _counts(cell)[0], cut_off]


def _outputs(cell: Cell) -> str:
    if len(cell.outputs) == 1:
        return " ".join(sha256[:12] for sha256 in cell.outputs[0][:4])
    return f"{len(cell.outputs)} different sets" if cell.outputs else "-"


def _check(cell: Cell) -> list[str]:
    passed = cell.metrics["passed"].value if "passed" in cell.metrics else None
    return ["undecided" if passed is None else "passed" if passed == 1 else "FAILED", cell.reason or ""]


def _notes(cells: list[Cell], names: dict[str, str]) -> Iterator[str]:
    unfinished = defaultdict(list)
    for cell in cells:
        if cell.state != "measured":
            unfinished[cell.state, cell.reason].append(names[cell.id])
    for (state, reason), listed in unfinished.items():
        yield f"{', '.join(dict.fromkeys(listed))}: {state.replace('_', ' ')}. {reason}"
    for cell in cells:
        if remarks := cell_notes(cell):
            yield f"{names[cell.id]}: {'; '.join(remarks)}."
    yield from dict.fromkeys(caveat for cell in cells for caveat in cell.caveats)


def _remarks(cell: Cell) -> Iterator[str]:
    if cell.ineligible:
        yield f"rows that do not fit the window: {len(cell.ineligible)}"
    if cell.left_out:
        effect = f"left out, so {_plain(cell, 'kept')} kept" if cell.kind == "speed" else "counted as wrong"
        yield ", ".join(f"{count} {why}" for why, count in cell.left_out.items()) + f" {effect}"
    if cell.flags:
        yield "flagged " + ", ".join(f"{count} {flag}" for flag, count in cell.flags.items())
    headline = cell.metrics.get(cell.headline or "")
    if headline and headline.unflagged and headline.unflagged.value is not None:
        yield f"{cell.headline} without them is {figure(headline.unflagged, headline.unit)}"


def _agreement_table(summary: Summary) -> Table:
    cells, rows = {cell.id: cell for cell in summary.cells}, []
    for each in summary.agreements:
        a, b = cells[each.a], cells[each.b]
        keys = [cell.key for cell in (a, b) if cell.key]
        sides = [", ".join([key.runtime.executorch, *_differing(keys, key)]) for key in keys]
        counts = map(str, (each.rows, each.texts_differ, each.verdicts_differ))
        rows.append([f"{a.model} {a.workload} {a.bucket}", *sides, *counts, figure(each.difference, "difference")])
    return Table("The same rows", ["cell", "a", "b", "rows", "texts differ", "verdicts differ", "b - a"], rows)
