"""The files, lines and formula behind one number."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from execubench.analysis.differences import differences
from execubench.analysis.metrics import definition
from execubench.analysis.observations import Observation, collect
from execubench.analysis.pooling import CellPart, as_stated_in, cell_parts_of
from execubench.analysis.rebuild import make_tables
from execubench.analysis.statistics.estimates import estimate_metric
from execubench.analysis.statistics.precision import looks_of
from execubench.analysis.validate import require_none, source_problems
from execubench.common.hashing import sha256_file
from execubench.common.text import slug
from execubench.errors import ExecubenchError, choices_hint
from execubench.schemas.grid import Grid
from execubench.schemas.summary import Cell, Summary
from execubench.store.base import GRID, SUMMARY
from execubench.store.opening import store_of
from execubench.store.raw import RawJob
from execubench.store.records import read_record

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
        _require_equal(results, summary, stated, {key: traced[key] for key in stated}, metric)
        return traced | shared
    sources = [source for source in summary.sources if source.job_id in cell.jobs and not is_checked]
    require_none([problem for source in sources for problem in source_problems(store, source)], NEXT_STEP)
    with tempfile.TemporaryDirectory(prefix="execubench-trace-") as tables:
        evidence = collect(list(_shares(results, summary, cell, Path(tables), data_dir)))[metric]
    defined = definition(cell.workload, metric, cell.key.runtime.timing_source)
    stated = cell.metrics[metric].model_dump(mode="json")
    computed = estimate_metric(metric, defined, evidence, looks_of(summary.precision)).model_dump(mode="json")
    _require_equal(results, summary, stated, computed, metric)
    files: dict[Path, list[Observation]] = {}
    for observation in evidence.observations:
        files.setdefault(store.raw(observation.job_id) / observation.file, []).append(observation)
    sourced = [_source(path, observations) for path, observations in files.items()]
    return {"cell": cell.id, "metric": metric, "formula": defined.formula, **stated, "sources": sourced}


def _require_equal(results: Path, summary: Summary, stated: object, derived: object, metric: str) -> None:
    found = differences(stated, derived, summary.execubench, metric)
    require_none([f"{results / SUMMARY}: {each}" for each in found], NEXT_STEP)


def find_cell(summary: Summary, name: str) -> Cell:
    """Find a cell by its id, or by any part of it that only one cell has."""
    matches = [cell for cell in summary.cells if cell.id == name]
    matches = matches or [cell for cell in summary.cells if slug(name) in cell.id]
    if len(matches) != 1:
        listed = "".join(f"\n  {cell.id}  ({cell.model}, {cell.executorch})" for cell in matches or summary.cells)
        raise ExecubenchError(f"{name!r} names {len(matches) or 'no'} cells. Choose one of:{listed}")
    return matches[0]


def _shares(results: Path, summary: Summary, cell: Cell, tables: Path, data_dir: Path | None) -> Iterator[CellPart]:
    store = store_of(results)
    for job in read_record(results / GRID, Grid).jobs:
        if job.job_id in cell.jobs:
            make_tables(store, job.job_id, tables.joinpath, data_dir, job.thresholds)
            cell_parts = cell_parts_of(job, RawJob(store.raw(job.job_id)), tables / job.job_id)
            yield from (cell_part for cell_part in as_stated_in(summary, cell_parts) if cell_part.key == cell.key)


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
