"""A sweep's results: its files, its verdict as an exit code, and its verification."""

from pathlib import Path
from typing import Any

from execubench.analysis.verify import differences
from execubench.compare.evidence import comparison_problems
from execubench.compare.rows import row_of
from execubench.errors import EvidenceError, ExecubenchError, GateError, UndecidedError
from execubench.files import write_text
from execubench.report.comparison import comparison_markdown, coverage
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.store.local import COMPARISON
from execubench.store.opening import store_of
from execubench.store.records import read_record, write_record
from execubench.store.seal import seal_problems

MARKDOWN, PLOT = "compare.md", "compare.svg"


def write_comparison(results: ComparisonResults, folder: Path) -> None:
    from execubench.report.comparison_plot import draw  # matplotlib is slow to import, and `verify` has no use for it.

    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / MARKDOWN, comparison_markdown(results))
    draw(results, folder / PLOT)
    write_record(folder / COMPARISON, results)


def as_json(results: ComparisonResults, folder: Path | None) -> dict[str, Any]:
    verdicts = {row.verdict for row in results.models}
    overall = next(each for each in ("slower", "failed", "undecided", "faster", "unchanged") if each in verdicts)
    return {
        "results": folder and str(folder),
        "verdict": overall,
        "coverage": coverage(results),
        **results.model_dump(mode="json"),
    }


def gate(results: ComparisonResults) -> ExecubenchError | None:
    """A regression comes before a model that could not be compared, and that before an open verdict."""

    def named(rows: list[ComparisonRow]) -> str:
        return ", ".join(dict.fromkeys(row.model for row in rows))

    failed = [row for row in results.models if row.verdict == "failed"]
    worse = [row for row in results.models if row.verdict == "slower" or _only_fails_in(row, "B")]
    if worse:
        return GateError(f"B is slower than A, or fails where A runs: {named(worse)}.")
    changed = [row for row in results.models if row.outputs and row.outputs.state != "identical"]
    if changed and results.require_identical:
        return GateError(f"The outputs are not identical: {named(changed)}.")
    if lost := [row for row in failed if not _only_fails_in(row, "A")]:
        return ExecubenchError("\n".join(dict.fromkeys(f"{row.model}: {row.reason}" for row in lost)))
    if undecided := [row for row in results.models if row.verdict == "undecided"]:
        return UndecidedError(f"Undecided: {named(undecided)}. Use a quieter device, more launches or a wider margin.")
    return None


def _only_fails_in(row: ComparisonRow, side: str) -> bool:
    return row.verdict == "failed" and (row.reason or "").startswith(f"Fails in {side} only")


def results_problems(folder: Path, data_dir: Path | None = None) -> list[str]:
    """Hashes first. Then every row is computed again from its launches."""
    problems, store = seal_problems(folder), store_of(folder)
    try:
        results = read_record(folder / COMPARISON, ComparisonResults)
    except EvidenceError as error:
        return [str(error), *problems]
    for row in (row for row in results.models if row.folder):
        assert row.folder
        store.fetch_folder(store.root / row.folder)
        if altered := comparison_problems(store.root / row.folder):
            problems += altered
            continue
        computed = row_of(store, row.folder, row.model, row.device, data_dir).model_dump(mode="json")
        wrong = differences(row.model_dump(mode="json", exclude_unset=True), computed, row.model, whole=False)
        problems += [f"{folder / COMPARISON}: {each}" for each in wrong]
    return problems
