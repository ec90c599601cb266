"""The files, lines and formula behind one number of a run or a comparison. The number is computed again from them."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from execubench.analysis.estimates import estimate_metric
from execubench.analysis.metrics import definition
from execubench.analysis.pooling import CellPart, Observation, cell_parts_of, collect
from execubench.analysis.precision import looks_of
from execubench.analysis.stages import make_tables, require_none, source_problems
from execubench.common.hashing import sha256_file
from execubench.common.text import slug
from execubench.compare.rows import comparison_problems, pairs_in, row_again
from execubench.errors import ExecubenchError, choices_hint
from execubench.harness.ratios import WHOLE, Launch
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Cell, Summary
from execubench.store.base import COMPARISON, GRID, SUMMARY
from execubench.store.opening import store_of
from execubench.store.raw import REQUESTS, RawJob
from execubench.store.records import read_record
from execubench.verification.checker import Checker, Verification

NEXT_STEP = "Run `execubench verify` on these results."


def trace(
    results: Path, cell_name: str, metric: str, data_dir: Path | None = None, is_checked: bool = False
) -> dict[str, Any]:
    """Follow one number to its files and lines.

    The number is computed again from the lines shown, so a trace never vouches for an altered one.
    ``is_checked`` says that the caller has checked the raw files' hashes.
    """
    summary = read_record(results / SUMMARY, Summary)
    store = store_of(results)
    cell = find_cell(summary, cell_name)
    if metric not in cell.metrics or cell.key is None:
        hint = choices_hint(metric, cell.metrics) if cell.metrics else f"It is {cell.state}: {cell.reason}"
        raise ExecubenchError(f"The cell {cell.id} has no metric {metric!r}. {hint}")
    if cell.shared_from:
        shared = {"cell": cell.id, "shared_from": cell.shared_from.model_dump()}
        traced = trace(results, cell.shared_from.cell, metric, data_dir, is_checked)
        stated = cell.metrics[metric].model_dump(mode="json", exclude={"provenance", "unflagged"})
        _require_equal(results / SUMMARY, summary, {metric: stated}, {metric: {key: traced[key] for key in stated}})
        return traced | shared
    sources = [source for source in summary.sources if source.job_id in cell.jobs and not is_checked]
    require_none([problem for source in sources for problem in source_problems(store, source)], NEXT_STEP)
    with tempfile.TemporaryDirectory(prefix="execubench-trace-") as tables:
        evidence = collect(list(_parts_of(cell, results, Path(tables), data_dir)))[metric]
    defined = definition(cell.workload, metric, cell.key.runtime.timing_source)
    stated = cell.metrics[metric].model_dump(mode="json")
    computed = estimate_metric(metric, defined, evidence, looks_of(summary.precision)).model_dump(mode="json")
    _require_equal(results / SUMMARY, summary, {metric: stated}, {metric: computed})
    files: dict[Path, list[Observation]] = {}
    for observation in evidence.observations:
        files.setdefault(store.raw(observation.job_id) / observation.file, []).append(observation)
    sourced = [_source(path, observations) for path, observations in files.items()]
    return {"cell": cell.id, "metric": metric, "formula": defined.formula, **stated, "sources": sourced}


def _require_equal(file: Path, record: Summary | ComparisonResults, stated: object, derived: object) -> None:
    found = Verification(file.parent)
    Checker(record, found).compare(file, stated, derived)
    found.require_verified(NEXT_STEP)


def find_cell(summary: Summary, name: str) -> Cell:
    """Find a cell by its id, or by any part of it that only one cell has."""
    matches = [cell for cell in summary.cells if cell.id == name]
    matches = matches or [cell for cell in summary.cells if slug(name) in cell.id]
    if len(matches) != 1:
        listed = "".join(f"\n  {cell.id}  ({cell.model}, {cell.executorch})" for cell in matches or summary.cells)
        raise ExecubenchError(f"{name!r} names {len(matches) or 'no'} cells. Choose one of:{listed}")
    return matches[0]


def _parts_of(cell: Cell, results: Path, tables: Path, data_dir: Path | None) -> Iterator[CellPart]:
    """Find them by job and bucket, since a cell of an earlier release can have another key and id than today's."""
    for job in read_record(results / GRID, Grid).jobs:
        if job.job_id in cell.jobs:
            raw = RawJob(store_of(results).raw(job.job_id), job.thresholds)
            make_tables(raw, tables / job.job_id, data_dir)
            parts = cell_parts_of(job, raw, tables / job.job_id)
            yield from (each for each in parts if (each.key.workload, each.key.bucket) == (cell.workload, cell.bucket))


def _source(path: Path, observations: list[Observation]) -> dict[str, Any]:
    lines = path.read_bytes().splitlines()
    described = [
        {
            **{name: getattr(each, name) for name in ("value", "of", "row", "detail")},
            "flags": list(each.flags),
            "lines": list(each.lines),
            "records": [json.loads(lines[number - 1]) for number in each.lines] or [_job_facts(path)],
        }
        for each in observations
    ]
    return {"file": str(path), "sha256": sha256_file(path), "observations": described}


def _job_facts(path: Path) -> dict[str, Any]:
    job = json.loads(path.read_bytes())
    return {"load": job["load"], "memory": job["spec"]["model"].get("memory")}


FORMULA = (
    "the geometric mean of b_ms / a_ms over all pairs. The interval is what Student's t on the logs gives at every look"
)
TIMES = {
    "launches": "A launch's time is the median of its requests.",
    "turns": "a_ms is the median of A's turns, and b_ms is that times the median ratio of B's turns to A's. In short "
    "turns, the whole time is the sum of prefill and decode.",
}


def trace_comparison(results: Path, name: str, metric: str, data_dir: Path | None) -> dict[str, Any]:
    """Follow a model's ratio of `time`, `prefill` or `decode` to its launches. It is computed again from them."""
    stated = read_record(results / COMPARISON, ComparisonResults)
    if not stated.paired:
        raise ExecubenchError(f"These results only set two runs side by side. Trace {stated.a} or {stated.b}.")
    row = _find_row(stated, name)
    if row.folder is None or row.ratio is None:
        raise ExecubenchError(f"{row.model} has no ratio. {row.reason}")
    ratios = {"time": row.ratio, "ratio": row.ratio, **row.stages}
    if metric not in ratios:
        raise ExecubenchError(f"A comparison has no metric {metric!r}. {choices_hint(metric, ['time', *row.stages])}")
    store = store_of(results)
    require_none(comparison_problems(store.folder(row.folder)), NEXT_STEP)
    derived = row_again(stated, row, store, data_dir)
    figures = (each.model_dump(include={"ratio", "stages", "pairs", "manifest_sha256"}) for each in (row, derived))
    _require_equal(results / COMPARISON, stated, *figures)
    pairs = pairs_in(store.folder(row.folder), metric if metric in row.stages else WHOLE)
    return {
        "model": row.model,
        "device": row.device,
        "metric": metric,
        **ratios[metric].model_dump(),
        "formula": f"{FORMULA}. {TIMES[derived.design or 'launches']}",
        "pairs": [{"a_ms": each.a_ms, "b_ms": each.b_ms, "a": _file(each.a), "b": _file(each.b)} for each in pairs],
    }


def _find_row(stated: ComparisonResults, name: str) -> ComparisonRow:
    names = {f"{row.model} on {row.device}": row for row in stated.models}
    matches = [row for full, row in names.items() if name in (full, row.model)]
    matches = matches or [row for full, row in names.items() if name.casefold() in full.casefold()]
    if len(matches) != 1:
        raise ExecubenchError(f"{name!r} names {len(matches) or 'no'} models. Choose one of: {'; '.join(names)}.")
    return matches[0]


def _file(launch: Launch) -> dict[str, str]:
    file = launch.raw.folder / REQUESTS
    return {"file": str(file), "sha256": sha256_file(file)}
