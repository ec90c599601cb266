"""Ranks a summary's models against each other and a plan's limits: a row for each model, device and runtime."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, isclose
from typing import Literal

from execubench.analysis.metrics import ENERGIES, process_peak
from execubench.schemas.plan import PlanLimits
from execubench.schemas.summary import Cell, Metric, Summary, Task, task_of
from execubench.schemas.workload import Pace
from execubench.workloads.bfcl.conversation import IRRELEVANCE
from execubench.workloads.registry import find_workload

MEMORY = "peak_memory_mib"
# Two peaks differ if they are further apart than both of these.
MEMORY_NOISE_MIB = 2
MEMORY_NOISE_SHARE = 0.02
# How far the measured memory may be above the predicted without a remark.
PREDICTION_MARGIN = 0.1
USUAL_PROMPT_TOKENS = 128
TIMES = ("ttft_ms", "decode_tps", "latency_ms")
SUSTAINED = ("sustained_tps", "sustained_latency_ms", "sustained_share", *ENERGIES)
# The only buckets of their workloads.
PLAIN_BUCKETS = ("all", "test", "english")
FINISHED = ("measured", "derived")

Standing = Literal["best", "close"]
"""Ahead of all others by more than the noise; or first, or within the noise of the first."""


@dataclass(frozen=True)
class Figure:
    """A metric of a cell that has a value."""

    cell: Cell
    name: str
    value: float
    on_common_rows: Metric | None = None
    """Where the value is from, if it is not the cell's own."""
    is_comparable: bool = True
    """False for the score of a cell that lacks rows which the others ran."""

    @property
    def metric(self) -> Metric:
        return self.on_common_rows or self.cell.metrics[self.name]

    @property
    def share_run(self) -> float:
        """The share of the rows that were asked for which its cell has run."""
        eligible = figure_of(self.cell, "eligible")
        return (eligible.value if eligible else 1) * self.cell.rows_finished / self.cell.rows_planned

    @property
    def merit(self) -> float:
        """Its value, signed so that more is better."""
        if not self.is_comparable:
            return -inf
        return -self.value if self.metric.better == "lower" else self.value

    @property
    def counts_right_answers(self) -> bool:
        is_score = self.cell.kind == "quality" and self.name == self.cell.headline
        return is_score and (self.metric.unit, self.metric.better) == ("share", "higher")

    def differs_from(self, other: "Figure") -> bool | None:
        """Say whether two figures are further apart than their noise. None if that is not known."""
        if self.metric.unit == "MiB":
            return abs(self.value - other.value) > max(MEMORY_NOISE_MIB, MEMORY_NOISE_SHARE * other.value)
        if self.metric.interval and other.metric.interval:
            return not self.metric.interval.overlaps(other.metric.interval)
        return None


def figure_of(cell: Cell, name: str | None) -> Figure | None:
    metric = cell.metrics.get(name or "")
    value = metric.best_value if metric else None
    return Figure(cell, name, value) if name and value is not None else None


def peak_of(cells: Iterable[Cell]) -> Figure | None:
    """Return the highest peak of these cells' processes."""
    peaks = (figure_of(cell, process_peak({name: each.value for name, each in cell.metrics.items()})) for cell in cells)
    return max(filter(None, peaks), key=lambda each: each.value, default=None)


def underpredicted(cells: Iterable[Cell]) -> tuple[Figure, Figure] | None:
    """Return the highest measured memory that is above its prediction by more than margin and noise, with that."""
    found = []
    for cell in cells:
        measured, predicted = figure_of(cell, "model_memory_mib"), figure_of(cell, "predicted_memory_mib")
        if (
            measured
            and predicted
            and measured.value - predicted.value > max(PREDICTION_MARGIN * predicted.value, MEMORY_NOISE_MIB)
        ):
            found.append((measured, predicted))
    return max(found, key=lambda pair: pair[0].value, default=None)


def threads_of(cell: Cell) -> int | None:
    return cell.key.runtime.threads if cell.key else None


@dataclass(frozen=True)
class LimitCheck:
    what: str
    limit: float
    figure: Figure | None
    """None if it was not measured, which does not meet a limit."""

    @property
    def is_met(self) -> bool:
        return self.figure_meets_it and self.holds_on_all_rows

    @property
    def figure_meets_it(self) -> bool:
        if self.figure is None:
            return False
        is_most = self.figure.metric.better == "lower"
        return self.figure.value <= self.limit if is_most else self.figure.value >= self.limit

    @property
    def holds_on_all_rows(self) -> bool:
        """Whether a score meets it on every row that was asked for, with those that were not run counted as wrong."""
        if not (self.figure and self.figure.counts_right_answers):
            return True
        own = (self.figure.cell.metrics[self.figure.name].value or 0) * self.figure.share_run
        return own >= self.limit or isclose(own, self.limit)

    @property
    def is_close(self) -> bool:
        """Whether the limit lies within the figure's interval."""
        interval = self.figure.metric.interval if self.figure else None
        return bool(interval and interval.low < self.limit < interval.high)


def _checks(entry: "RankedEntry", columns: Mapping[str, Figure], limits: PlanLimits) -> Iterator[LimitCheck]:
    """Yield a check for each limit. ``columns`` has some model's figure for every column of the table."""
    figures = entry.figures
    for what, column, limit in (
        ("memory", MEMORY, limits.max_memory_mib),
        ("first token", "ttft_ms", limits.max_first_token_ms),
        ("decode rate", "decode_tps", limits.min_decode_tps),
    ):
        if limit is not None:
            yield LimitCheck(what, limit, figures.get(column))
    if limits.max_energy_mj is not None:
        yield LimitCheck(
            "energy", limits.max_energy_mj, next((f for f in figures.values() if f.name in ENERGIES), None)
        )
    if limits.min_score is not None:
        scores = [name for name, each in columns.items() if each.counts_right_answers]
        for column in dict.fromkeys([*scores, *_scores_that_none_has(entry, columns)] or ["score"]):
            yield LimitCheck(column, limits.min_score, figures.get(column))


def _scores_that_none_has(entry: "RankedEntry", columns: Mapping[str, Figure]) -> Iterator[str]:
    """Name the work that was to give an entry a share of right answers, and gave no model one."""
    has_a_column = {(each.cell.workload, bucket) for each in columns.values() for bucket in (each.cell.bucket, None)}
    for cell in entry.cells:
        is_lost = cell.state not in FINISHED or not figure_of(cell, cell.headline)
        if is_lost and (cell.workload, cell.bucket) not in has_a_column:
            workload = find_workload(cell.workload)
            first = next(iter(workload.scores.values()), None)
            if workload.scores_answers and first and (first.unit, first.better) == ("share", "higher"):
                yield cell.workload


@dataclass
class RankedEntry:
    """One model on one device and runtime, at its best thread count."""

    cells: list[Cell]
    figures: dict[str, Figure] = field(default_factory=dict)
    """By column."""
    unearned: dict[str, Figure] = field(default_factory=dict)
    """Scores that doing nothing would give too. They have no rank, and meet no limit."""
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

    @property
    def scores(self) -> list[str]:
        return [name for name, each in self.columns.items() if each.cell.kind == "quality" and name != MEMORY]


def ranking_of(summary: Summary) -> Ranking:
    entries = _entries(summary.cells)
    shape = _common_shape(entries)
    paces = Counter((cell.pace, bool(cell.tensors)) for cell in summary.cells if cell.pace and cell.metrics)
    tasks = _task_names([cell for entry in entries for cell in entry.cells if cell.kind == "quality" and cell.headline])
    for entry in entries:
        _add_times(entry, shape)
        _add_sustained(entry, paces)
        _add_scores(entry, tasks, summary.on_common_rows)
        measured = [cell for cell in entry.cells if cell.kind != "fingerprint" and not cell.shared_from]
        if peak := peak_of(cell for cell in measured if threads_of(cell) == entry.threads):
            entry.figures[MEMORY] = peak
    found = {name: figure for entry in entries for name, figure in (entry.unearned | entry.figures).items()}
    sustained = [name for metric in SUSTAINED for name, each in found.items() if each.name == metric]
    columns = {name: found[name] for name in (*tasks.values(), *TIMES, *sustained, MEMORY) if name in found}
    references = {cell.model for cell in summary.cells if any(cell.id == each.a for each in summary.against_references)}
    for entry in entries:
        if entry.first.model not in references or entry.figures.keys() & {*TIMES, *sustained}:
            entry.checks = list(_checks(entry, columns, summary.plan_limits))
    for name in columns:
        _add_standings(
            [entry for entry in entries if name in entry.figures and entry.figures[name].is_comparable], name
        )
    order = [
        *list(dict.fromkeys(tasks.values()))[:1],
        "decode_tps",
        "latency_ms",
        "sustained_tps",
        "sustained_latency_ms",
    ]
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


TimedAs = tuple[tuple[int, int], str, str]
"""Prompt tokens and steps, the protocol, and any kind of media. A picture is as many tokens as each model makes it."""


def _shapes(entry: RankedEntry) -> Iterator[tuple[TimedAs, Figure]]:
    for cell in entry.cells:
        if cell.key and cell.shape and (decode := figure_of(cell, "decode_tps")):
            tokens = USUAL_PROMPT_TOKENS if cell.shape.media else cell.shape.prompt_tokens
            yield ((tokens, cell.shape.steps), cell.key.protocol_sha256, cell.shape.media or ""), decode


def _common_shape(entries: Sequence[RankedEntry]) -> TimedAs | None:
    """Choose the one shape whose speeds are shown: the one that most entries have, and then the most usual."""
    counts = Counter(shape for entry in entries for shape in dict(_shapes(entry)))
    return min(
        counts,
        key=lambda each: (-counts[each], not each[2], abs(each[0][0] - USUAL_PROMPT_TOKENS), each[0]),
        default=None,
    )


def _add_times(entry: RankedEntry, shape: TimedAs | None) -> None:
    timed = [decode for own, decode in _shapes(entry) if own == shape]
    if not timed:
        latencies = list(filter(None, (figure_of(cell, "latency_ms") for cell in entry.cells if cell.kind == "tensor")))
        timed = [each for each in latencies if task_of(each.cell) == task_of(latencies[0].cell)]
    if not timed:
        entry.threads = threads_of(entry.first)
        return
    best = max(timed, key=lambda each: each.merit)
    entry.threads = threads_of(best.cell)
    others = {count: each for each in timed if (count := threads_of(each.cell)) and count != entry.threads}
    entry.threads_tried = sorted({*others, entry.threads}) if entry.threads else []
    entry.close_threads = sorted(count for count, each in others.items() if not each.differs_from(best))
    entry.figures |= {name: figure for name in TIMES if (figure := figure_of(best.cell, name))}


def _add_sustained(entry: RankedEntry, paces: Counter[tuple[Pace, bool]]) -> None:
    """Add the figures at the pace that most models of its kind have. Each scope of energy is a column of its own."""
    for cell in sorted((each for each in entry.cells if each.pace), key=lambda each: threads_of(each) != entry.threads):
        if cell.pace == next(
            (pace for (pace, is_tensor), _ in paces.most_common() if is_tensor == bool(cell.tensors)), None
        ):
            figures = filter(None, (figure_of(cell, name) for name in SUSTAINED))
            entry.figures |= {"_".join(filter(None, [each.name, each.metric.scope])): each for each in figures}
            return


def _task_names(cells: Sequence[Cell]) -> dict[Task, str]:
    """Name each score's column, as in `smoke` or `bfcl:multiple`. The cap and the data are added where they differ."""
    names = {}
    tasks = {task_of(cell): cell for cell in cells}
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


def _add_scores(entry: RankedEntry, tasks: dict[Task, str], on_common_rows: Mapping[str, Metric]) -> None:
    scored = (cell for cell in entry.cells if cell.kind == "quality" and task_of(cell) in tasks)
    # The last of a task wins.
    for cell in sorted(scored, key=lambda cell: (cell.state in FINISHED, threads_of(cell) == entry.threads)):
        if figure := figure_of(cell, cell.headline):
            if common := on_common_rows.get(cell.shared_from.cell if cell.shared_from else cell.id):
                figure = (
                    Figure(cell, figure.name, common.value, common)
                    if common.value is not None
                    else replace(figure, is_comparable=False)
                )
            scores = entry.unearned if _is_unearned(cell, entry.cells) else entry.figures
            scores[tasks[task_of(cell)]] = figure


def _is_unearned(cell: Cell, cells: Sequence[Cell]) -> bool:
    """A model that can't call a function passes all of BFCL's irrelevance. It must show a call in the same format."""
    part, _, tool_format = (cell.bucket or "").partition("-")
    if (cell.workload, part) != ("bfcl", IRRELEVANCE):
        return False
    alike = (each for each in cells if (each.bucket or "").partition("-")[2] == tool_format)
    return not any(valid.value for each in alike if (valid := figure_of(each, "validity")))


def _add_standings(entries: Sequence[RankedEntry], column: str) -> None:
    """Mark the first of a column, and those within its noise. Nothing is marked if that is not known for all."""
    if len(entries) < 2:
        return
    leader = max(entries, key=lambda entry: entry.figures[column].merit)
    others = [entry for entry in entries if entry is not leader]
    apart = [entry.figures[column].differs_from(leader.figures[column]) for entry in others]
    if None in apart:
        return
    leader.standings[column] = "best" if all(apart) else "close"
    for entry, is_apart in zip(others, apart, strict=True):
        if not is_apart:
            entry.standings[column] = "close"


def _merits(entry: RankedEntry, columns: Sequence[str]) -> tuple[float, ...]:
    merits = (entry.figures[name].merit if name in entry.figures else -inf for name in columns)
    return bool(entry.meets_limits), bool(entry.figures), *merits
