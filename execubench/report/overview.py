"""The headline tables and notes, as plain text. The terminal, the HTML page and Prefect all show these."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from execubench.analysis.metrics import MEDIA_ONLY, process_peak
from execubench.analysis.precision import is_precise, is_timed, precision_of
from execubench.analysis.ranking import figure_of, ranking_of
from execubench.common.text import for_markdown
from execubench.report.answer import answer_section, some_of
from execubench.report.figures import (
    OF_AN_OUTPUT,
    TERMS,
    cell_label,
    counted,
    explain,
    figure,
    inputs_label,
    marked,
    metric_label,
    number,
    tensor_label,
)
from execubench.report.profiles import profile_section
from execubench.report.settings import differing, settings_of
from execubench.report.sustained import sustained_remarks, sustained_tables
from execubench.report.tables import Section, Table, console, markdown_table, print_section
from execubench.schemas.grid import Precision
from execubench.schemas.summary import Cell, Flag, Summary
from execubench.workloads.registry import find_workload
from execubench.workloads.tensors.latency import TOGETHER

SPEEDS = {metric_label(name): name for name in ("ttft_ms", "prefill_tps", "decode_tps")}
MEDIA_SPEEDS = {metric_label(name): name for name in ("ttft_ms", *MEDIA_ONLY)} | SPEEDS
MEMORY = {metric_label(name): name for name in ("peak_rss_mib", "model_memory_mib", "predicted_memory_mib", "load_ms")}
MAC_MEMORY = {metric_label(name): name for name in ("peak_footprint_mib", "model_footprint_mib")}
OF_SOME_JOBS = ("cold_load_ms", "first_run_ms", "gpu_memory_mib")
MAX_NOTES = 20
MAX_CELLS_IN_DETAIL = 200


def sections(summary: Summary, details: bool = False) -> list[Section]:
    """Return the ranking, and then all else. Of several models, each one's own tables are among the ``details``."""
    ranking = ranking_of(summary)
    settings = settings_of(summary)
    groups = defaultdict(list)
    for cell in summary.cells:
        if cell.kind != "fingerprint":  # Those have a section of their own.
            groups[settings[cell.id].title].append(cell)
    own = [_section(title, cells) for title, cells in groups.items()]
    has_checks = any(cell.kind == "check" for cell in summary.cells)
    if not (details or has_checks or len(ranking.entries) == 1):
        own = [_only_notes(own, [cells[0] for cells in groups.values()])]
    found = [answer_section(summary, ranking), *own, *further_sections(summary)]
    return [section for section in found if section.tables or section.notes]


def _only_notes(own: Sequence[Section], cells: Sequence[Cell]) -> Section:
    """Gather the notes of several sections. ``cells`` has one of each."""
    places = defaultdict(list)
    for section, cell in zip(own, cells, strict=True):
        for note in section.notes:
            places[note].append(f"{cell.model} on {cell.device}")
    notes = [note if len(where) == len(own) else f"{some_of(where)}: {note}" for note, where in places.items()]
    more = [f"The report has {len(notes) - MAX_NOTES} more notes."] if len(notes) > MAX_NOTES else []
    return Section("Notes", [], notes[:MAX_NOTES] + more)


def further_sections(summary: Summary) -> list[Section]:
    """Return the profiles, and the sections that set cells against each other."""
    settings = settings_of(summary)
    found = [
        profile_section(f"Profile of {each.stage}: {settings[each.cell].title}", each) for each in summary.profiles
    ]
    if table := _outputs_table(summary):
        found.append(Section("Each output against the reference", [table], []))
    if summary.precision:
        found.append(Section("Precision", [_precision_table(summary, summary.precision)], []))
    if summary.best_threads:
        found.append(Section("The fastest thread count", [_threads_table(summary)], []))
    if summary.against_references:
        found.append(Section("From the reference to the model", [_references_table(summary)], []))
    if table := _classes_table(summary):
        found.append(Section("Devices that compute alike", [table], []))
    if summary.agreements:
        found.append(Section("Agreement on the same rows", [_agreement_table(summary)], []))
    return found


def cell_notes(cell: Cell) -> list[str]:
    return list(_remarks(cell)) if cell.metrics and cell.kind not in ("check", "fingerprint") else []


def legend(found: list[Section]) -> str:
    """Explain each form of figure and each flag that occurs."""
    figures = explain(text for section in found for table in section.tables for row in table.rows for text in row)
    notes = " ".join(note for section in found for note in section.notes)
    flags = [f"{flag}: {TERMS[flag]}" for flag in get_args(Flag) if re.search(rf"[0-9] {flag}\b", notes)]
    return " ".join(filter(None, [figures, *flags]))


def _section(title: str, cells: list[Cell]) -> Section:
    names = _names(cells)
    ran = {
        kind: [cell for cell in cells if cell.kind == kind and cell.metrics]
        for kind in ("speed", "tensor", "quality", "check", "sustained")
    }
    # Memory and loading belong to a job, which all the cells of a workload share.
    own = [cell for cell in ran["speed"] + ran["tensor"] + ran["sustained"] + ran["quality"] if not cell.shared_from]
    by_jobs = {tuple(cell.jobs): cell for cell in own}.values()
    has_footprint = any("peak_footprint_mib" in cell.metrics for cell in cells)
    memory = MAC_MEMORY | MEMORY if has_footprint else MEMORY
    memory = memory | {metric_label(name): name for name in OF_SOME_JOBS if any(figure_of(c, name) for c in cells)}
    inputs = ["inputs"] if any(cell.tensors for cell in cells) else []
    speeds = MEDIA_SPEEDS if any(cell.shape and cell.shape.media for cell in ran["speed"]) else SPEEDS
    tables = [
        Table(
            "Speed",
            ["work", *speeds, "requests", "jobs"],
            [[names[c.id], *_figures(c, speeds), *_counts(c)] for c in ran["speed"]],
        ),
        Table(
            "Quality",
            ["work", *inputs, "metric", "score", "rows", "cut off"],
            [[names[c.id], *_inputs(c, inputs), *row] for c in ran["quality"] for row in _scores(c)],
        ),
        Table(
            "Latency",
            ["work", *inputs, "latency, ms", "requests", "jobs", "outputs"],
            [
                [names[c.id], *_inputs(c, inputs), _shown(c, "latency_ms"), *_counts(c), _outputs(c)]
                for c in ran["tensor"]
            ],
        ),
        *sustained_tables(ran["sustained"]),
        Table("Checks", ["work", "result", "detail"], [[names[c.id], *_check(c)] for c in ran["check"]]),
        Table(
            "Memory",
            ["jobs of", *inputs, *memory],
            [[_job_name(c, ran["tensor"]), *_inputs(c, inputs), *_figures(c, memory)] for c in by_jobs],
        ),
    ]
    return Section(title, [table for table in tables if table.rows], list(_notes(cells, names)))


def _inputs(cell: Cell, columns: Sequence[str]) -> list[str]:
    return [inputs_label(cell.tensors) or "-" for _ in columns]


def _shown(cell: Cell, name: str | None) -> str:
    shown = name
    if name == "peak_rss_mib":  # A Mac's footprint has a column of its own.
        shown = process_peak({key: each.value for key, each in cell.metrics.items() if key not in MAC_MEMORY.values()})
    metric = cell.metrics.get(shown or "")
    return marked(cell, name, figure(metric, metric.unit)) if metric else "-"


def _plain(cell: Cell, name: str) -> str:
    metric = cell.metrics.get(name)
    return "-" if metric is None or metric.value is None else number(metric.value, metric.unit)


def _figures(cell: Cell, columns: dict[str, str]) -> list[str]:
    return [_shown(cell, name) for name in columns.values()]


def _counts(cell: Cell) -> list[str]:
    return [str(cell.metrics[cell.headline].n if cell.headline else 0), str(len(cell.jobs))]


def _job_name(cell: Cell, tensor_cells: Sequence[Cell]) -> str:
    """Name a cell's jobs. Where several methods ran, that says which ones they loaded."""
    if cell.kind != "tensor" or len(tensor_cells) < 2:
        return cell.workload
    loaded = (str(each.bucket).removesuffix(TOGETHER) for each in tensor_cells if each.jobs == cell.jobs)
    return f"{cell.workload} {' + '.join(loaded)}"


def _scores(cell: Cell) -> Iterator[list[str]]:
    """Yield a row for the headline, for each other score that is shown, and for the headline in each category."""
    cut_off = f"{_plain(cell, 'truncated')} at {cell.max_tokens} tokens" if cell.max_tokens != 1 else ""
    yield [cell.headline or "-", _shown(cell, cell.headline), _counts(cell)[0], cut_off]
    has_own_table = bool(cell.tensors and cell.tensors.outputs)
    for name in further_scores(cell):
        if has_own_table and (name.partition(":")[0] in OF_AN_OUTPUT or not cell.metrics[name].value):
            continue
        yield [name, _shown(cell, name), str(cell.metrics[name].n), ""]


def further_scores(cell: Cell) -> list[str]:
    """Return the scores that a workload shows beside its headline, and the headline in each category."""
    if cell.kind != "quality" or not (cell.key and cell.metrics):
        return []
    categories = sorted((each for each in cell.metrics if each.startswith(f"{cell.headline}:")), key=_natural_order)
    if cell.tensors:
        categories = [each for each in cell.metrics if ":" in each]
    names = (*find_workload(cell.key.workload).also_shown, *categories)
    return [name for name in names if name in cell.metrics and name != cell.headline]


def _natural_order(name: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdecimal() else 0, part) for part in re.split("([0-9]+)", name)]


def _outputs(cell: Cell) -> str:
    if len(cell.outputs) == 1:
        return " ".join(sha256[:12] for sha256 in cell.outputs[0][:4])
    return f"{len(cell.outputs)} different sets" if cell.outputs else "-"


def _fingerprint(cell: Cell) -> str:
    return cell.fingerprint[:16] if cell.fingerprint else "none: a request failed, or the results vary"


def _check(cell: Cell) -> list[str]:
    passed = cell.metrics["passed"].value if "passed" in cell.metrics else None
    return ["undecided" if passed is None else "passed" if passed == 1 else "FAILED", cell.reason or ""]


def _names(cells: Sequence[Cell]) -> dict[str, str]:
    """Name cells by their work. The table gives their caps and inputs. If even those are equal, use their ids."""
    shown = {cell.id: (cell_label(cell), cell.max_tokens, inputs_label(cell.tensors)) for cell in cells}
    repeats = Counter(shown[cell.id] for cell in cells if cell.metrics)
    return {cell.id: cell.id if repeats[shown[cell.id]] > 1 else cell_label(cell) for cell in cells}


def _notes(cells: list[Cell], names: dict[str, str]) -> Iterator[str]:
    for cell in (cell for cell in cells if cell.worst_rows):
        yield f"{names[cell.id]}: furthest from the reference: {'; '.join(cell.worst_rows)}."
    yield from (f"{names[cell.id]}: derived. {cell.reason}" for cell in cells if cell.state == "derived")
    for cell in cells:
        if remarks := cell_notes(cell):
            yield f"{names[cell.id]}: {'; '.join(remarks)}."
    yield from dict.fromkeys(caveat for cell in cells for caveat in cell.caveats)


def _remarks(cell: Cell) -> Iterator[str]:
    if cell.ineligible:
        yield f"rows that do not fit the window: {len(cell.ineligible)}"
    if cell.tensors and cell.tensors.unused_files:
        yield f"{counted(cell.tensors.unused_files, 'file')} of the data folder left out"
    if cell.tensors and cell.tensors.cut_texts:
        yield f"{counted(cell.tensors.cut_texts, 'text')} cut to the length that the model takes"
    if cell.left_out:
        effect = (
            f"left out, so {_plain(cell, 'kept')} kept"
            if cell.kind == "speed"
            else "left out"
            if cell.pace
            else "counted as wrong"
        )
        yield ", ".join(f"{count} {why}" for why, count in cell.left_out.items()) + f" {effect}"
    if cell.flags:
        yield "flagged " + ", ".join(f"{count} {flag}" for flag, count in cell.flags.items())
    if cell.flags.get("contended") and cell.kind in ("speed", "tensor", "sustained"):
        load = _plain(cell, "other_load_cores")
        yield f"other processes took {'the' if load == '-' else load} cores, so measure again when they are done"
    if cell.flags.get("outputs_differ"):
        yield "the same input gave different outputs, so some of them may be wrong"
    if cell.flags.get("swapped"):
        yield "memory was short, so an app might have been killed"
    if cell.pace:
        yield from sustained_remarks(cell)
    headline = cell.metrics.get(cell.headline or "")
    if headline and headline.unflagged and headline.unflagged.value is not None:
        yield f"{cell.headline} without them is {figure(headline.unflagged, headline.unit)}"


def _outputs_table(summary: Summary) -> Table | None:
    """Give each output a row, with the measures that apply to it."""
    cells = [(cell, cell.tensors.outputs) for cell in summary.cells if cell.tensors and cell.metrics]
    measures = [name for name in OF_AN_OUTPUT if any(outputs and name in cell.metrics for cell, outputs in cells)]
    rows = []
    for cell, outputs in cells:
        for output in outputs:
            names = [name if len(outputs) == 1 else f"{name}:{output.name}" for name in measures]
            figures = [_shown(cell, name) for name in names]
            if not cell.metrics.keys() & set(names):
                figures[:1] = ["no reference"]
            about = [f"{cell.model} on {cell.device}", str(inputs_label(cell.tensors))]
            rows.append([*about, f"{output.name}: {tensor_label(output)}", *figures])
    columns = ["model", "inputs", "output", *(OF_AN_OUTPUT[name] for name in measures)]
    return Table("Outputs", columns, rows) if rows and measures else None


def _precision_table(summary: Summary, precision: Precision) -> Table:
    rows = []
    for cell in filter(is_timed, summary.cells):
        found = precision_of(cell)
        if is_precise(cell, precision):
            outcome = "reached"
        elif len(cell.jobs) >= precision.looks[-1]:
            outcome = f"not reached at the limit of {precision.looks[-1]} jobs"
        else:
            outcome = "not reached"
        names = [f"{cell.model} on {cell.device}", cell_label(cell)]
        rows.append([*names, str(len(cell.jobs)), "-" if found is None else f"{found:.1%}", outcome])
    return Table("Precision", ["model", "work", "jobs", "within", f"target of {100 * precision.target:g}%"], rows)


def _threads_table(summary: Summary) -> Table:
    cells = {cell.id: cell for cell in summary.cells}
    rows = []
    for each in summary.best_threads:
        cell = cells[each.cells[0]]
        verdict = str(each.best or f"{', '.join(map(str, sorted(each.candidates)))} can't be told apart")
        if not all(cells[name].metrics[each.metric].interval for name in each.cells):
            verdict += " with under five replicates"
        rows.append([f"{cell.model} on {cell.device}", cell_label(cell), metric_label(each.metric), verdict])
    return Table("The fastest thread count", ["model", "work", "metric", "threads"], rows)


def _references_table(summary: Summary) -> Table:
    cells = {cell.id: cell for cell in summary.cells}
    rows = []
    for each in summary.against_references:
        theirs = cells[each.a]
        ours = cells[each.b]
        names = [f"{ours.model} on {ours.device}", theirs.model, cell_label(ours), each.metric]
        scores = [_plain(theirs, each.metric), _plain(ours, each.metric), figure(each.difference, "difference")]
        rows.append([*names, *scores, str(each.rows), str(each.texts_differ)])
    columns = [
        "model",
        "reference",
        "work",
        "metric",
        "reference's",
        "model's",
        "paired change",
        "rows",
        "texts differ",
    ]
    return Table("The same rows, by the reference and by the model", columns, rows)


def _classes_table(summary: Summary) -> Table | None:
    classes = defaultdict(list)
    for cell in summary.cells:
        if cell.kind == "fingerprint" and cell.metrics:
            classes[cell.model, cell.executorch, _fingerprint(cell)].append(cell.device)
    rows = [[*about, ", ".join(devices)] for about, devices in sorted(classes.items())]
    return Table("By fingerprint", ["model", "ExecuTorch", "fingerprint", "devices"], rows) if rows else None


def _agreement_table(summary: Summary) -> Table:
    cells = {cell.id: cell for cell in summary.cells}
    rows = []
    for each in summary.agreements:
        a = cells[each.a]
        b = cells[each.b]
        keys = [cell.key for cell in (a, b) if cell.key]
        sides = [", ".join([key.runtime.executorch, *differing(keys, key)]) for key in keys]
        if a.device != b.device:
            sides = [f"{cell.device}, {cell.executorch}" for cell in (a, b)]
        counts = map(str, (each.rows, each.texts_differ, each.verdicts_differ))
        rows.append([f"{a.model} {cell_label(a)}", *sides, *counts, figure(each.difference, "difference")])
    return Table("The same rows", ["work", "a", "b", "rows", "texts differ", "verdicts differ", "b - a"], rows)


def print_summary(summary: Summary, details: bool = False) -> None:
    found = sections(summary, details)
    for section in found:
        print_section(section)
    console().print(f"\n{legend(found)}".rstrip(), style="dim", markup=False, soft_wrap=True)


def markdown(summary: Summary) -> str:
    """Return the overview for Prefect's UI and for a published card."""
    found = sections(summary, details=len(summary.cells) <= MAX_CELLS_IN_DETAIL)
    blocks = []
    for section in found:
        blocks.append(f"## {for_markdown(section.title)}")
        blocks += map(markdown_table, section.tables)
        blocks += [f"- {for_markdown(note)}" for note in section.notes]
    return "\n\n".join([*blocks, for_markdown(legend(found))])
