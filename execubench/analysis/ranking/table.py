"""Ranks a summary's models: a row for each model, device and runtime."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from execubench.analysis.ranking.figures import MEMORY, Figure, figure_of, peak_of, shape_of, threads_of
from execubench.analysis.ranking.limits import LimitCheck, checks_of
from execubench.schemas.summary import Cell, Summary

USUAL_PROMPT_TOKENS = 128
TIMES = ("ttft_ms", "decode_tps", "latency_ms")
# The only buckets of their workloads.
PLAIN_BUCKETS = ("all", "test", "english")
FINISHED = ("measured", "derived")

Standing = Literal["best", "close"]
"""Ahead of all others by more than the noise; or first, or within the noise of the first."""


@dataclass
class RankedEntry:
    """One model on one device and runtime, at its best thread count."""

    cells: list[Cell]
    figures: dict[str, Figure] = field(default_factory=dict)
    """By column."""
    standings: dict[str, Standing] = field(default_factory=dict)
    threads: int | None = None
    threads_tried: list[int] = field(default_factory=list)
    close_threads: list[int] = field(default_factory=list)
    """The other counts that can't be told from the best."""
    checks: list[LimitCheck] = field(default_factory=list)

    @property
    def first(self) -> Cell:
        return self.cells[0]

    @property
    def meets_limits(self) -> bool | None:
        return all(each.is_met for each in self.checks) if self.checks else None

    @property
    def state(self) -> str:
        states = {cell.state for cell in self.cells}
        if not self.figures and not states & {*FINISHED}:
            return "failed" if "failed" in states else self.first.state
        return "partial" if states & {"failed", "partial", "not_run"} else "measured"


@dataclass(frozen=True)
class Ranking:
    columns: dict[str, Figure]
    """Each with some entry's figure, which says what the column holds. The scores come first."""
    entries: list[RankedEntry]
    """Those that meet the limits first, then by their first score, then by speed."""


def ranking_of(summary: Summary) -> Ranking:
    entries = _entries(summary.cells)
    shape = _common_shape(entries)
    tasks = _task_names([cell for entry in entries for cell in entry.cells if cell.kind == "quality" and cell.headline])
    for entry in entries:
        _add_times(entry, shape)
        _add_scores(entry, tasks)
        measured = [cell for cell in entry.cells if cell.kind != "fingerprint" and not cell.shared_from]
        if peak := peak_of(cell for cell in measured if threads_of(cell) == entry.threads):
            entry.figures[MEMORY] = peak
    found = {name: figure for entry in entries for name, figure in entry.figures.items()}
    columns = {name: found[name] for name in (*tasks.values(), *TIMES, MEMORY) if name in found}
    references = {cell.model for cell in summary.cells if any(cell.id == each.a for each in summary.against_references)}
    for entry in entries:
        if entry.first.model not in references or entry.figures.keys() & {*TIMES}:
            entry.checks = list(checks_of(entry.figures, columns, summary.plan_limits))
    for name in columns:
        _add_standings([entry for entry in entries if name in entry.figures], name)
    order = [*list(dict.fromkeys(tasks.values()))[:1], "decode_tps", "latency_ms"]
    return Ranking(columns, sorted(entries, key=lambda entry: _merits(entry, order), reverse=True))


def _entries(cells: Sequence[Cell]) -> list[RankedEntry]:
    """Group cells. One that no job ran stands with every entry of its model and device."""
    by_runtime: dict[object, RankedEntry] = {}
    for cell in cells:
        if cell.key and cell.jobs:
            runtime = cell.key.runtime
            build = (runtime.engine, runtime.engine_sha256, cell.key.measurement_version)
            key = (_position(cell), cell.key.device_id, build, tuple(runtime.settings))
            by_runtime.setdefault(key, RankedEntry([])).cells.append(cell)
    by_position = defaultdict(list)
    for entry in by_runtime.values():
        by_position[_position(entry.first)].append(entry)
    for cell in (cell for cell in cells if not (cell.key and cell.jobs)):
        by_position[_position(cell)] = by_position[_position(cell)] or [RankedEntry([])]
        for entry in by_position[_position(cell)]:
            entry.cells.append(cell)
    return [entry for entries in by_position.values() for entry in entries]


def _position(cell: Cell) -> tuple[str, str, str]:
    return cell.model, cell.device, cell.executorch


Shape = tuple[tuple[int, int], str]
"""Prompt tokens and steps, and the protocol."""


def _shapes(entry: RankedEntry) -> Iterator[tuple[Shape, Figure]]:
    for cell in entry.cells:
        if cell.key and (shape := shape_of(cell)) and (decode := figure_of(cell, "decode_tps")):
            yield (shape, cell.key.protocol_sha256), decode


def _common_shape(entries: Sequence[RankedEntry]) -> Shape | None:
    """Choose the one shape whose speeds are shown: the one that most entries have, and then the most usual."""
    counts = Counter(shape for entry in entries for shape in dict(_shapes(entry)))
    return min(counts, key=lambda each: (-counts[each], abs(each[0][0] - USUAL_PROMPT_TOKENS), each[0]), default=None)


def _add_times(entry: RankedEntry, shape: Shape | None) -> None:
    timed = [decode for own, decode in _shapes(entry) if own == shape]
    if not timed:
        latencies = list(filter(None, (figure_of(cell, "latency_ms") for cell in entry.cells if cell.kind == "tensor")))
        timed = [each for each in latencies if each.cell.bucket == latencies[0].cell.bucket]
    if not timed:
        entry.threads = threads_of(entry.first)
        return
    best = max(timed, key=lambda each: each.merit)
    entry.threads = threads_of(best.cell)
    others = {count: each for each in timed if (count := threads_of(each.cell)) and count != entry.threads}
    entry.threads_tried = sorted({*others, entry.threads}) if entry.threads else []
    entry.close_threads = sorted(count for count, each in others.items() if not each.differs_from(best))
    entry.figures |= {name: figure for name in TIMES if (figure := figure_of(best.cell, name))}


Task = tuple[str, str | None, int | None, str | None]
"""What makes two scores comparable: the workload, its bucket, the cap and the data."""


def _task(cell: Cell) -> Task:
    return cell.workload, cell.bucket, cell.max_tokens, cell.dataset.sha256 if cell.dataset else None


def _task_names(cells: Sequence[Cell]) -> dict[Task, str]:
    """Name each score's column, as in `smoke` or `bfcl:multiple`. The cap and the data are added where they differ."""
    names = {}
    tasks = {_task(cell): cell for cell in cells}
    for task, cell in tasks.items():
        workload, bucket, cap, data = task
        is_plain = bucket in PLAIN_BUCKETS or (cell.key and cell.key.workload != workload)  # A user's file by its name.
        alike = [other for other in tasks if other[:2] == task[:2]]
        names[task] = workload if is_plain else f"{workload}:{bucket}"
        if any(other[2] != cap for other in alike):
            names[task] += f" ({cap} tokens)"
        if any(other[3] != data for other in alike):
            names[task] += f" (data {str(data)[:8]})"
    repeats = Counter(names.values())
    return {task: name if repeats[name] == 1 else f"{name} ({task[1]})" for task, name in names.items()}


def _add_scores(entry: RankedEntry, tasks: dict[Task, str]) -> None:
    scored = (cell for cell in entry.cells if cell.kind == "quality" and _task(cell) in tasks)
    # The last of a task wins.
    for cell in sorted(scored, key=lambda cell: (cell.state in FINISHED, threads_of(cell) == entry.threads)):
        if figure := figure_of(cell, cell.headline):
            entry.figures[tasks[_task(cell)]] = figure


def _add_standings(entries: Sequence[RankedEntry], column: str) -> None:
    """Mark the first of a column, and those within its noise. Nothing is marked if that is not known for all."""
    leader = max(entries, key=lambda entry: entry.figures[column].merit)
    others = [entry for entry in entries if entry is not leader]
    apart = [entry.figures[column].differs_from(leader.figures[column]) for entry in others]
    if not others or None in apart:
        return
    leader.standings[column] = "best" if all(apart) else "close"
    for entry, is_apart in zip(others, apart, strict=True):
        if not is_apart:
            entry.standings[column] = "close"


def _merits(entry: RankedEntry, columns: Sequence[str]) -> tuple[float, ...]:
    merits = (entry.figures[name].merit if name in entry.figures else -inf for name in columns)
    return bool(entry.meets_limits), bool(entry.figures), *merits
