"""What every view of a run opens with: its ranking, in words and as `models.csv`, and what failed or did not run."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from execubench.analysis.ranking import (
    FINISHED,
    MEMORY,
    TIMES,
    Figure,
    LimitCheck,
    RankedEntry,
    Ranking,
    ranking_of,
    underpredicted,
)
from execubench.analysis.tables import inputs_columns, run_columns
from execubench.common.files import write_text
from execubench.common.text import for_csv
from execubench.report.figures import cell_label, counted, figure, inputs_label, marked, metric_label, number
from execubench.report.tables import Section, Table
from execubench.schemas.plan import PlanLimits
from execubench.schemas.summary import Cell, Summary
from execubench.schemas.workload import Shape

MARKS: dict[str, str] = {"best": "★", "close": "≈"}
LOG_TIME = re.compile(r"[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]+")
MAX_SCORES = 3
MAX_PROBLEMS = 12
MAX_NAMED = 6
UNITS = {"MiB": " MiB", "ms": " ms", "tok/s": " tokens/s", "mJ": " mJ"}

WIDE_TABLE = "models.csv"
BYTE_ORDER_MARK = "\ufeff"


def answer_section(summary: Summary, ranking: Ranking) -> Section:
    """Return the ranking for a terminal or for Markdown, which have room for a few scores only."""
    scores = ranking.scores
    shown = [name for name in ranking.columns if name not in scores[MAX_SCORES:]]
    has_devices = len({entry.first.device for entry in ranking.entries}) > 1
    has_limits = not summary.plan_limits.is_empty
    rows = []
    for entry, setting in zip(ranking.entries, entry_settings(ranking), strict=True):
        row = {"model": ", ".join(filter(None, [entry.first.model, setting, state_text(entry)]))}
        if has_devices:
            row["device"] = entry.first.device
        if has_inputs(ranking):
            row["inputs"] = inputs_text(entry)
        row |= {column_label(name, ranking): _cell_text(entry, name) for name in shown}
        row["threads"] = threads_text(entry)
        if has_limits:
            row["limits"] = limits_text(entry)
        rows.append(row)
    notes = [*warnings(summary), *problems(summary.cells), *remarks(ranking)]
    if len(scores) > MAX_SCORES:
        notes.append(f"The report and models.csv have {counted(len(scores) - MAX_SCORES, 'more score')}.")
    tables = [Table("Ranking", list(rows[0]), [list(row.values()) for row in rows])] if shown else []
    return Section(title(summary, ranking), tables, notes)


def title(summary: Summary, ranking: Ranking) -> str:
    if summary.title:
        return summary.title
    models = list(dict.fromkeys(entry.first.model for entry in ranking.entries))
    devices = list(dict.fromkeys(entry.first.device for entry in ranking.entries))
    what = models[0] if len(models) == 1 else counted(len(models), "model")
    where = devices[0] if len(devices) == 1 else counted(len(devices), "device")
    return f"{what} on {where}, {summary.label}" if summary.label else f"{what} on {where}"


def column_label(name: str, ranking: Ranking) -> str:
    if name in (*TIMES, MEMORY):
        return metric_label(name)
    example = ranking.columns[name]
    if example.cell.pace:
        return metric_label(example.name) + (f" ({example.metric.scope})" if example.metric.scope else "")
    return name if example.counts_right_answers else f"{name}: {metric_label(example.name)}"


def entry_settings(ranking: Ranking) -> list[str]:
    """Say for each entry what sets it apart from the others of its model and device."""
    described = [_described(entry.first) for entry in ranking.entries]
    by_place = defaultdict(list)
    for entry, own in zip(ranking.entries, described, strict=True):
        by_place[entry.first.model, entry.first.device].append(own)
    settings = []
    for entry, own in zip(ranking.entries, described, strict=True):
        others = by_place[entry.first.model, entry.first.device]
        differing = [part for at, part in enumerate(own) if any(other[at] != part for other in others)]
        # Another version or engine is another build too.
        settings.append(", ".join(filter(None, [each for each in differing if each != own[-1]])) or "".join(differing))
    return settings


def _described(cell: Cell) -> list[str]:
    if not cell.key:
        return [f"ExecuTorch {cell.executorch}", "", "", "", ""]
    runtime = cell.key.runtime
    build = f"build {runtime.engine_sha256[:8]}, measurement version {cell.key.measurement_version}"
    about = [runtime.engine, ", ".join(runtime.settings), cell.key.device_id]
    return [f"ExecuTorch {cell.executorch}", *about, build]


def figure_text(found: Figure) -> str:
    """Format a figure as models.csv has it: with too few requests for a pooled one, the median of its jobs' own."""
    metric = found.metric
    text = f"{number(found.value, metric.unit)}*" if metric.value is None else figure(metric, metric.unit)
    if found.on_common_rows:
        text += f", on {counted(metric.n, 'common row')}"
    elif not found.is_comparable:
        text += f", unranked, on {counted(metric.n, 'row')}"
    return marked(found.cell, found.name, text)


def _cell_text(entry: RankedEntry, column: str) -> str:
    if column not in entry.figures:
        return "-"
    text = figure_text(entry.figures[column])
    return f"{MARKS[entry.standings[column]]} {text}" if column in entry.standings else text


def has_inputs(ranking: Ranking) -> bool:
    return any(each.cell.tensors for entry in ranking.entries for each in entry.figures.values())


def inputs_text(entry: RankedEntry) -> str:
    """Say what an entry's scores and latency were measured on, for each of them if that differs."""
    labels = {
        "latency" if name == "latency_ms" else "sustained" if each.cell.pace else name: label
        for name, each in entry.figures.items()
        if name != MEMORY and (label := inputs_label(each.cell.tensors))
    }
    if len(set(labels.values())) > 1:
        return "; ".join(f"{name}: {label}" for name, label in labels.items())
    return next(iter(labels.values()), "-")


def state_text(entry: RankedEntry) -> str | None:
    """Say so if an entry has no results, or if some of its work failed."""
    has_failed = any(cell.state in ("failed", "partial") for cell in entry.cells)
    if entry.state == "partial":
        return "partly failed" if has_failed else None
    return None if entry.state == "measured" else entry.state.replace("_", " ")


def threads_text(entry: RankedEntry) -> str:
    if len(entry.threads_tried) < 2:
        return str(entry.threads or "-")
    if entry.close_threads:
        return f"{entry.threads}, or {' or '.join(map(str, entry.close_threads))}"
    return f"{entry.threads} of {', '.join(map(str, entry.threads_tried))}"


def limits_text(entry: RankedEntry) -> str:
    if entry.meets_limits is None:
        return "-"
    if not entry.meets_limits:
        return f"missed: {'; '.join(_miss(each) for each in entry.checks if not each.is_met)}"
    close = [each.what for each in entry.checks if each.is_close]
    return f"met, {' and '.join(close)} only within the noise" if close else "met"


def limit_lines(limits: PlanLimits, ranking: Ranking) -> dict[str, float]:
    """Return the limits by the ranking's column, as a chart draws them."""
    given = {MEMORY: limits.max_memory_mib, "ttft_ms": limits.max_first_token_ms, "decode_tps": limits.min_decode_tps}
    scores = (name for name, each in ranking.columns.items() if each.counts_right_answers)
    given |= dict.fromkeys(scores, 100 * (limits.min_score or 0))
    return {name: limit for name, limit in given.items() if limit}


def limits_in_words(limits: PlanLimits) -> str | None:
    said = [
        limits.max_memory_mib and f"peak memory at most {limits.max_memory_mib:,g} MiB",
        limits.max_first_token_ms and f"first token within {limits.max_first_token_ms:,g} ms",
        limits.min_decode_tps and f"decode at least {limits.min_decode_tps:,g} tokens/s",
        limits.max_energy_mj and f"at most {limits.max_energy_mj:,g} mJ",
        limits.min_score is not None and f"every score at least {100 * limits.min_score:g}%",
    ]
    return None if limits.is_empty else f"Limits: {'; '.join(each for each in said if isinstance(each, str))}."


def _miss(check: LimitCheck) -> str:
    if check.figure is None:
        return f"{check.what} not measured"
    unit = check.figure.metric.unit
    side = "over" if check.figure.value > check.limit else "under"
    limit = f"{100 * check.limit:g}%" if unit == "share" else f"{check.limit:,g}{UNITS[unit]}"
    if check.figure_meets_it:
        skipped = ", as rows that it did not run count as wrong" * (check.figure.share_run < 1)
        return f"{check.what} under {limit} on all rows{skipped}"
    return f"{check.what} {side} {limit}" + (", within the noise" if check.is_close else "")


def warnings(summary: Summary) -> list[str]:
    stand_ins = list(dict.fromkeys(each.model for each in summary.devices if each.kind == "stand-in"))
    return [f"These figures are no phone's: {', '.join(stand_ins[:MAX_NAMED])}."] if stand_ins else []


@dataclass(frozen=True)
class Problem:
    """Cells that did not finish, for one reason."""

    what: str
    why: str
    cells: list[Cell]


def unfinished(cells: Sequence[Cell]) -> list[Problem]:
    """Group the cells that did not finish, failures first. The runtime's log differs from job to job in its times."""
    groups = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.state not in ("failed", "partial")):
        if cell.state not in FINISHED:
            groups[cell.state, LOG_TIME.sub("", cell.reason or "")].append(cell)
    has_devices = len({cell.device for cell in cells}) > 1
    found = []
    for (state, _), own in groups.items():
        work = some_of([cell.workload if state == "failed" else cell_label(cell) for cell in own])
        models = some_of([f"{cell.model} on {cell.device}" if has_devices else cell.model for cell in own])
        found.append(Problem(f"{state.replace('_', ' ').capitalize()}: {work} of {models}.", str(own[0].reason), own))
    return found


def problems(cells: Sequence[Cell]) -> list[str]:
    said = [f"{each.what} {each.why}" for each in unfinished(cells)]
    more = len(said) - MAX_PROBLEMS
    return [*said[:MAX_PROBLEMS], f"The report has {more} more such notes."] if more > 0 else said


def some_of(names: Sequence[str]) -> str:
    every = list(dict.fromkeys(names))
    listed = ("; " if any("," in each for each in every) else ", ").join(every[:MAX_NAMED])
    return f"{listed} and {len(every) - MAX_NAMED} more" if len(every) > MAX_NAMED else listed


def remarks(ranking: Ranking) -> Iterator[str]:
    """Yield what a reader must know to read the table."""
    if "decode_tps" in ranking.columns:
        yield f"Speeds are for a {cell_label(ranking.columns['decode_tps'].cell)}."
    paces = (each.cell.pace.words for name, each in ranking.columns.items() if each.cell.pace and name != MEMORY)
    if words := " and ".join(dict.fromkeys(paces)):
        yield f"Sustained figures are of work {words}."
    for entry in ranking.entries:
        timed = {(each.bucket, each.dataset) for each in entry.cells if each.kind == "tensor"}
        if "latency_ms" in entry.figures and len(timed) > 1:
            cell = entry.figures["latency_ms"].cell
            on = f" on {inputs_label(cell.tensors)}. Its other latencies are in its own table" if cell.tensors else ""
            yield f"The latency of {entry.first.model} is that of its method {cell.bucket}{on}."
    for name in ranking.columns:
        if models := [entry.first.model for entry in ranking.entries if name in entry.unearned]:
            yield (
                f"{name} does not count for {some_of(models)}: no reply has a valid call, and a model that never calls "
                "a tool scores 100% there. Run it together with bfcl:simple_python."
            )
    if any(entry.standings for entry in ranking.entries):
        yield "★ is ahead of all others by more than the noise. Those marked ≈ lead, and can't be told apart."
    by_column = {
        name: [e for e in ranking.entries if name in e.figures and e.figures[name].is_comparable]
        for name in ranking.columns
    }
    unknown = [name for name, own in by_column.items() if len(own) > 1 and not any(name in e.standings for e in own)]
    if unknown:
        named = " and ".join(column_label(name, ranking).partition(",")[0] for name in unknown)
        yield f"The noise of {named} is not known, so no difference is marked. A time needs five replicates for that."
    for name, own in by_column.items():
        if any(entry.figures[name].on_common_rows for entry in own):
            yield f"{name} is ranked on the rows that all models ran. Each one's own table has all of its rows."
        elif name in ranking.scores and len({entry.figures[name].metric.n for entry in own}) > 1:
            yield f"The scores of {name} are from different numbers of rows."
    yield from _memory_remarks(ranking)


def _memory_remarks(ranking: Ranking) -> Iterator[str]:
    has_devices = len({entry.first.device for entry in ranking.entries}) > 1
    over = []
    for entry, setting in zip(ranking.entries, entry_settings(ranking), strict=True):
        if pair := underpredicted(entry.cells):
            measured, predicted = (each.value for each in pair)
            name = f"{entry.first.model} on {entry.first.device}" if has_devices else entry.first.model
            over.append(
                f"{name}{f' ({setting})' if setting else ''} took {number(measured, 'MiB')} MiB, "
                f"{measured / predicted - 1:.0%} more than the {number(predicted, 'MiB')} predicted"
            )
    if over:
        yield f"{some_of(over)}. To judge what fits, go by the measured memory."


def wide_rows(summary: Summary) -> list[dict[str, Any]]:
    """Return the ranking with a row for each model and device, for pandas and spreadsheets."""
    ranking = ranking_of(summary)
    on_tensors = {name for entry in ranking.entries for name, each in entry.figures.items() if each.cell.tensors}
    rows = []
    for entry, setting in zip(ranking.entries, entry_settings(ranking), strict=True):
        decode = entry.figures.get("decode_tps")
        shape = dict(decode.cell.shape) if decode and decode.cell.shape else dict.fromkeys(Shape.model_fields)
        if not any(cell.shape and cell.shape.media for cell in summary.cells):
            del shape["media"]
        row: dict[str, Any] = run_columns(summary) | entry.first.model_dump(include={"model", "device", "executorch"})
        row |= {"setting": setting or None, "state": entry.state}
        row |= {"threads": entry.threads, **shape}
        for name in ranking.columns:
            row |= _columns(name, entry.figures.get(name))
            if name in on_tensors:
                row |= inputs_columns(entry.figures[name].cell.tensors if name in entry.figures else None, f"{name}_")
        rows.append(row | {"meets_limits": entry.meets_limits, "limits": limits_text(entry) if entry.checks else None})
    return rows


def write_wide_table(path: Path, summary: Summary) -> None:
    rows = wide_rows(summary)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for line in [*map(list, rows[:1]), *(row.values() for row in rows)]:
        writer.writerow(for_csv(value) if isinstance(value, str) else value for value in line)
    table = text.getvalue()
    # Without the mark, Excel does not take a file for UTF-8.
    write_text(path, table if table.isascii() else BYTE_ORDER_MARK + table)


def _columns(name: str, figure: Figure | None) -> dict[str, float | None]:
    interval = figure.metric.interval if figure else None
    return {
        name: figure.value if figure else None,
        f"{name}_low": interval.low if interval else None,
        f"{name}_high": interval.high if interval else None,
        f"{name}_n": figure.metric.n if figure else None,
    }
