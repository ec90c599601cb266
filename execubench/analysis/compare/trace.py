"""The launches, files and formula behind one ratio of a comparison."""

from pathlib import Path
from typing import Any

from execubench.analysis.compare.evidence import comparison_problems, pairs_in
from execubench.analysis.compare.rows import row_of
from execubench.analysis.differences import differences
from execubench.analysis.trace import NEXT_STEP
from execubench.analysis.validate import require_none
from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError, choices_hint
from execubench.harness.pairs.launches import WHOLE, Launch
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.store.base import COMPARISON
from execubench.store.opening import store_of
from execubench.store.raw import REQUESTS
from execubench.store.records import read_record

FORMULA = "the geometric mean of b_ms / a_ms over the pairs up to the look that decided, with Student's t on the logs"
TIMES = {
    "launches": "A launch's time is the median of its requests.",
    "turns": "a_ms is the median of A's turns, and b_ms is that times the median ratio of B's turns to A's.",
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
    derived = row_of(store, row.folder, row.model, row.device, len(stated.models), stated.margins, data_dir)
    ours, theirs = (each.model_dump(include={"ratio", "stages", "pairs", "manifest_sha256"}) for each in (row, derived))
    require_none(
        [f"{results / COMPARISON}: {each}" for each in differences(ours, theirs, stated.execubench)], NEXT_STEP
    )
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
