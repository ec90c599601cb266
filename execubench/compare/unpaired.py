"""Two finished runs against each other. Their jobs did not take turns, so drift between them passes for a change."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from execubench.analysis.stages import require_none, score_rows, source_problems
from execubench.analysis.tables import TableRow, read_table
from execubench.compare.design import unpaired_ratio
from execubench.compare.energy import sustained_changes
from execubench.compare.figures import described
from execubench.compare.gates import with_gates
from execubench.compare.outputs import tensor_outputs, text_outputs
from execubench.compare.rows import failure_of_arms, made_now
from execubench.compare.scores import ScoredWork, score_changes, scored_work
from execubench.compare.work import TIMED
from execubench.errors import ExecubenchError
from execubench.harness.ratios import Launch, medians, verdict_of
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, GateName, Lack, Margins, SustainedChange
from execubench.schemas.manifest import Publication
from execubench.schemas.pairs import SIDES, STAGES
from execubench.schemas.summary import Cell, Summary
from execubench.store.base import PUBLICATION, SUMMARY, Store
from execubench.store.opening import store_of
from execubench.store.published import file_problems
from execubench.store.raw import RawJob
from execubench.store.records import read_record, seal_problems

SAME_PLAN = "Run the same plan for both."
OTHER_MACHINE = "the runs were measured on different machines"
SIDE_BY_SIDE = "Measure both on one machine, with `compare run`."


@dataclass(frozen=True)
class _Run:
    label: str
    summary: Summary
    store: Store
    publication: Publication | None

    def jobs(self, cells: Iterable[Cell]) -> list[RawJob]:
        thresholds = {job_id: cell.thresholds for cell in cells for job_id in cell.jobs}
        return [RawJob(self.store.raw(job_id), each) for job_id, each in thresholds.items()]

    def launches(self, cell: Cell) -> list[Launch]:
        return [launch for raw in self.jobs([cell]) if not (launch := Launch(raw, cell.bucket)).error]

    def is_withheld(self, raw: RawJob) -> bool:
        return self.publication is not None and raw.folder.name in self.publication.withheld

    def grade(self, raw: RawJob, data_dir: Path | None) -> Iterable[TableRow]:
        """A job whose prompts are withheld can't be graded again, so its published scores count."""
        if self.is_withheld(raw):
            return read_table(self.store.tables(raw.folder.name), "scores")
        return score_rows(raw, data_dir)


@dataclass(frozen=True)
class _Place:
    """One model on one device, with its cells in each run."""

    model: str
    device: str
    cells: tuple[list[Cell], list[Cell]]


@dataclass(frozen=True)
class _Timing:
    """One timed bucket of a place. A side that lacks it has no cell."""

    name: str
    cells: tuple[Sequence[Cell], Sequence[Cell]]


def compare_results(
    a: Path, b: Path, margin: float, margins: Margins, skip_gates: Sequence[GateName], data_dir: Path | None
) -> ComparisonResults:
    runs = _verified(a), _verified(b)
    places = list(_places(*(run.summary for run in runs)))
    if not any(cell.jobs or cell.state == "failed" for place in places for side in place.cells for cell in side):
        raise ExecubenchError("Neither run has a speed, a latency or a score. Give two runs that measured something.")
    tests = sum(all(timing.cells) for place in places for timing in _timings(place))
    rows = [row for place in places for row in _rows(place, runs, margin, tests, data_dir)]
    about = {"a": runs[0].label, "b": runs[1].label, "margin": margin, "margins": margins, "skip_gates": skip_gates}
    return with_gates(ComparisonResults.model_validate({**made_now(), **about, "paired": False, "models": rows}))


def _verified(results: Path) -> _Run:
    if not (results / SUMMARY).exists():
        raise ExecubenchError(f"{results.name} is not the result of a `run`. Give two of those.")
    summary = read_record(results / SUMMARY, Summary)
    store = store_of(results)
    root = results.parents[1]
    if not (root / PUBLICATION).exists():
        problems = [problem for source in summary.sources for problem in source_problems(store, source)]
        require_none(seal_problems(results) + problems, "Run `execubench verify` on these results.")
        return _Run(results.name, summary, store, None)
    publication = read_record(root / PUBLICATION, Publication)
    require_none(list(file_problems(root, publication)), "Restore the published folder, or publish the run again.")
    is_below = Path.cwd().resolve() in root.parents
    return _Run(str(root.relative_to(Path.cwd().resolve())) if is_below else root.name, summary, store, publication)


def _places(a: Summary, b: Summary) -> Iterator[_Place]:
    models = _names_in_a(a, b)
    devices = _lone_partner(*({cell.device for cell in _own_cells(each)} for each in (a, b)))
    found: dict[tuple[str, str], tuple[list[Cell], list[Cell]]] = defaultdict(lambda: ([], []))
    for cell in _own_cells(a):
        found[cell.model, cell.device][0].append(cell)
    for cell in _own_cells(b):
        found[models.get(cell.model, cell.model), devices.get(cell.device, cell.device)][1].append(cell)
    for (model, device), cells in found.items():
        # Such as a text workload of a plan that also has tensor models.
        inapplicable = [{cell.workload for cell in side if cell.state == "not_applicable"} for side in cells]
        is_tensor = any(cell.tensors for side in cells for cell in side)
        idle = inapplicable[0] & inapplicable[1] if is_tensor else set()
        ours, theirs = ([cell for cell in side if cell.workload not in idle or cell.jobs] for side in cells)
        yield _Place(model, next((cell.key.device_id for cell in (*ours, *theirs) if cell.key), device), (ours, theirs))


def _own_cells(summary: Summary) -> list[Cell]:
    """Leave out what checks the engine or the device, and not the model."""
    return [cell for cell in summary.cells if cell.workload not in ("fingerprint", "contract")]


def _names_in_a(a: Summary, b: Summary) -> dict[str, str]:
    """Return B's other models by the names that A has for them: the same file, or the only model of each."""
    ours, theirs = ({cell.model for cell in each.cells} for each in (a, b))
    if len(ours) == len(theirs) == 1:
        return {theirs.pop(): ours.pop()}
    same_program = [
        (x, y)
        for x in a.models
        for y in b.models
        if x.sha256 == y.sha256 and x.name not in theirs and y.name not in ours
    ]
    same_weights = [(x, y) for x, y in same_program if x.hashes == y.hashes]
    return {y.name: x.name for x, y in same_program + same_weights}  # The later entry wins.


def _lone_partner(ours: set[str], theirs: set[str]) -> dict[str, str]:
    """Pair the one name that only B has with the one that only A has."""
    return {(theirs - ours).pop(): (ours - theirs).pop()} if len(ours - theirs) == len(theirs - ours) == 1 else {}


def _timings(place: _Place) -> list[_Timing]:
    """Pair the timed cells by their bucket, and by whatever tells a run's cells of one bucket apart."""
    found = []
    timed = [[cell for cell in side if cell.kind in TIMED and cell.jobs] for side in place.cells]
    for bucket in dict.fromkeys(cell.bucket for side in timed for cell in side):
        sides = [[cell for cell in side if cell.bucket == bucket] for side in timed]
        settings = [each for each in SETTINGS if any(len(set(map(each, side))) > 1 for side in sides)]
        variants: dict[tuple[str, ...], tuple[list[Cell], list[Cell]]] = defaultdict(lambda: ([], []))
        for arm, side in enumerate(sides):
            for cell in side:
                variants[tuple(each(cell) for each in settings)][arm].append(cell)
        found += [_Timing(", ".join([str(bucket), *variant]), cells) for variant, cells in variants.items()]
    return found


SETTINGS: Sequence[Callable[[Cell], str]] = (
    lambda cell: f"ExecuTorch {cell.executorch}",
    lambda cell: f"{cell.key and cell.key.runtime.engine}",
    lambda cell: f"threads {cell.key and cell.key.runtime.threads}",
)


def _rows(
    place: _Place, runs: tuple[_Run, _Run], margin: float, tests: int, data_dir: Path | None
) -> Iterator[ComparisonRow]:
    """Yield a row for each timing. The first also has what belongs to the model as a whole."""
    failures = {side: why for side, cells in zip(SIDES, place.cells, strict=True) if (why := _failure(cells))}
    if "b" in failures and place.cells[0]:
        yield ComparisonRow.model_validate({"model": place.model, "device": place.device, **failure_of_arms(failures)})
        return
    if failures or not all(place.cells):
        missing = "B" if place.cells[0] else "A"
        reason = (
            f"A failed: {failures['a']}" if "a" in failures else f"{missing} has no job of this model on this device"
        )
        lacks = [
            Lack(gate=gate, reason=reason, next_step=SAME_PLAN)
            for gate in _gates_of([*place.cells[0], *place.cells[1]])
        ]
        yield ComparisonRow(model=place.model, device=place.device, verdict="not_checked", lacks=lacks)
        return
    timings = _timings(place)
    whole = _scores_and_replies(place, timings, runs, data_dir)
    for timing in (*timings,) or (None,):
        timed = _timed(timing, runs, margin, tests) if timing else {"verdict": "not_checked"}
        named = {"model": f"{place.model} {timing.name}" if timing else place.model, "device": place.device}
        lacks = [*timed.get("lacks", ()), *whole.get("lacks", ())]
        yield ComparisonRow.model_validate({**named, **timed, **whole, "lacks": lacks})
        whole = {}


def _failure(cells: Sequence[Cell]) -> str | None:
    """Say why a model gave nothing at all."""
    if any(cell.state in ("measured", "partial", "derived") for cell in cells):
        return None
    return next((cell.reason for cell in cells if cell.state == "failed"), None)


def _gate_of(cell: Cell) -> GateName:
    return "time" if cell.workload in TIMED else "energy" if cell.workload == "sustained" else "accuracy"


def _gates_of(cells: Iterable[Cell]) -> Collection[GateName]:
    return dict.fromkeys(map(_gate_of, cells))


def _scores_and_replies(
    place: _Place, timings: Sequence[_Timing], runs: tuple[_Run, _Run], data_dir: Path | None
) -> dict[str, Any]:
    answers = [
        run.jobs(cell for cell in side if cell.kind == "quality") for run, side in zip(runs, place.cells, strict=True)
    ]
    scored = [
        scored_work(jobs, partial(run.grade, data_dir=data_dir), run.publication is not None)
        for run, jobs in zip(runs, answers, strict=True)
    ]
    for works, side in zip(scored, place.cells, strict=True):
        works += [
            ScoredWork(cell.workload.partition(":")[0], failure=cell.reason, is_at_fault=cell.state == "failed")
            for cell in side
            if _gate_of(cell) == "accuracy" and not cell.key
        ]
    changes, lacks = score_changes(*scored)
    sustained, unpaired = _sustained(place, runs)
    found: dict[str, Any] = {
        "accuracy": changes,
        "sustained": sustained,
        "lacks": [*_lost_times(place), *lacks, *unpaired],
    }
    paired = [timing for timing in timings if all(timing.cells)]
    timed = [[each.raw for timing in paired for each in runs[arm].launches(timing.cells[arm][0])[:1]] for arm in (0, 1)]
    a, b = (
        [raw for raw in (*timed[arm], *answers[arm]) if not (raw.job.spec.is_tensor or runs[arm].is_withheld(raw))]
        for arm in (0, 1)
    )
    if a and b:
        found |= {
            "outputs": text_outputs(a, b, None),
            "same_files": a[0].job.spec.model.hashes == b[0].job.spec.model.hashes,
        }
    return found


def _sustained(place: _Place, runs: tuple[_Run, _Run]) -> tuple[list[SustainedChange], list[Lack]]:
    cells = [[cell for cell in side if _gate_of(cell) == "energy"] for side in place.cells]
    a, b = (run.jobs(side) for run, side in zip(runs, cells, strict=True))
    lacks = [
        Lack(gate="energy", reason=f"sustained of {name}: {cell.reason}")
        for name, side in zip("AB", cells, strict=True)
        for cell in side
        if not cell.jobs
    ]
    if a and b and {_machine(Launch(raw)) for raw in a} != {_machine(Launch(raw)) for raw in b}:
        return [], [*lacks, Lack(gate="energy", reason=OTHER_MACHINE, next_step=SIDE_BY_SIDE)]
    if any(len(side) > len({cell.bucket for cell in side}) for side in cells):
        return [], [Lack(gate="energy", reason="a run has several cells of one sustained work", next_step=SAME_PLAN)]
    own = [raw for raw in b if raw.job.started not in {other.job.started for other in a}]
    if b and not own:
        return [], [Lack(gate="energy", reason="B has no sustained job of its own", next_step="Run it with --fresh.")]
    changes, unfinished = sustained_changes(a, own)
    return changes, [*lacks, *unfinished]


def _lost_times(place: _Place) -> Iterator[Lack]:
    """Name the timed work that failed or became no job. A shape that is too long for both windows is no loss."""
    ours, theirs = (
        {
            (cell.bucket, cell.state): cell
            for cell in side
            if _gate_of(cell) == "time" and cell.state not in ("measured", "partial")
        }
        for side in place.cells
    )
    for name, own, other in (("B", theirs, ours), ("A", ours, theirs)):
        for (bucket, state), cell in own.items():
            if not (bucket and state == "not_applicable" and (bucket, state) in other):
                reason = f"{' '.join(filter(None, [cell.workload, bucket]))} of {name}: {cell.reason}"
                yield Lack(gate="time", reason=reason, fails_in_b=name == "B" and state == "failed" and not other)


def _timed(timing: _Timing, runs: tuple[_Run, _Run], margin: float, tests: int) -> dict[str, Any]:
    def unchecked(reason: str, next_step: str) -> dict[str, Any]:
        return {"verdict": "not_checked", "lacks": [Lack(gate="time", reason=reason, next_step=next_step)]}

    for name, cells in zip("AB", timing.cells, strict=True):
        if len(cells) != 1:
            return unchecked(f"{name} has {len(cells) or 'no'} cells of it, and one is needed", SAME_PLAN)
    a, b = (run.launches(cells[0]) for run, cells in zip(runs, timing.cells, strict=True))
    if not (a and b):
        return unchecked(f"no job of {'B' if a else 'A'} gave a time", "See that run's report.")
    own = [each for each in b if each.raw.job.started not in {other.raw.job.started for other in a}]
    b = own or b
    about = described((a, b), [a[0].raw.job.spec, b[0].raw.job.spec])
    if a[0].work.is_tensor:
        about["outputs"] = tensor_outputs(a, b)
    keys = [cells[0].key for cells in timing.cells]
    if len({(key.protocol_sha256, key.method_sha256, key.dataset_sha256) for key in keys if key}) > 1:
        return about | unchecked("the runs differ in their protocol, prompt or inputs", SAME_PLAN)
    if set(map(_machine, a)) != set(map(_machine, b)):
        lacks = [Lack(gate="time", reason=OTHER_MACHINE, next_step=SIDE_BY_SIDE)]
        return about | {"verdict": "not_checked", "lacks": [*lacks, lacks[0].model_copy(update={"gate": "memory"})]}
    if not own:
        return about | unchecked("B has no job of its own with a speed", "Run it again with --fresh.")
    times = medians(a, b)
    if min(map(len, times)) < 2:
        return about | {"verdict": "undecided", "reason": "An interval needs two jobs a run: use --replicates."}
    staged = {stage: medians(a, b, stage) for stage in STAGES if a[0].times(stage)}
    tests *= 1 + len(staged)
    ratio = unpaired_ratio(*times, tests)
    stages = {stage: unpaired_ratio(*found, tests) for stage, found in staged.items()}
    return about | {"verdict": verdict_of(ratio, margin), "ratio": ratio, "stages": stages}


def _machine(launch: Launch) -> Hashable:
    """Device Farm hands out any unit of a phone, so there the phone's kind counts."""
    job = launch.raw.job
    return job.device and (job.device.id, None if job.farm else job.device.unit)
