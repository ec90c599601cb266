"""A sweep's results: its files, and its verdict as an exit code."""

from pathlib import Path
from typing import Any

from execubench.common.files import write_text
from execubench.errors import ExecubenchError, GateError, UndecidedError, failure_of
from execubench.report.compare.page import comparison_html, raw_links
from execubench.report.compare.text import comparison_markdown, coverage, headline, regressions
from execubench.report.results import pages_sha256
from execubench.report.web.html import HTML
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.store.base import COMPARISON, Store
from execubench.store.records import write_record

MARKDOWN = "compare.md"
PLOT = "compare.svg"


def write_comparison(results: ComparisonResults, folder: Path, store: Store | None = None) -> None:
    """Write a sweep's files. Only paired results have a ``store`` with their launches."""
    folder.mkdir(parents=True, exist_ok=True)
    write_comparison_pages(results, folder, store)
    write_record(folder / COMPARISON, results.model_copy(update={"pages_sha256": pages_sha256()}))


def store_comparison(results: ComparisonResults, store: Store) -> Path:
    folder = store.results(results.run_id)
    write_comparison(results, folder, store)
    store.seal(folder)
    return folder


def write_comparison_pages(
    results: ComparisonResults, folder: Path, store: Store | None, store_path: str = "../.."
) -> None:
    from execubench.report.plots.comparison import comparison_svg  # matplotlib is slow to import.

    plot = comparison_svg(results)
    text = comparison_markdown(results, f"![B's time over A's]({PLOT})")
    write_text(folder / MARKDOWN, f"{text}\n{raw_links(results, store_path)}\n")
    write_text(folder / PLOT, plot)
    write_text(folder / HTML, comparison_html(results, plot, store, store_path))


def as_json(results: ComparisonResults, folder: Path | None) -> dict[str, Any]:
    verdicts = {row.verdict for row in results.models}
    overall = next(each for each in ("slower", "failed", "undecided", "faster", "unchanged") if each in verdicts)
    return {
        "results": folder and str(folder),
        "verdict": overall,
        "headline": headline(results),
        "regressions": regressions(results),
        "coverage": coverage(results),
        **results.model_dump(mode="json"),
    }


def gate(results: ComparisonResults) -> ExecubenchError | None:
    """Return the error that a sweep ends with, if any.

    A regression comes before a model that could not be compared, and that before an open verdict.
    """

    def named(rows: list[ComparisonRow]) -> str:
        return ", ".join(dict.fromkeys(row.model for row in rows))

    failed = [row for row in results.models if row.verdict == "failed"]
    if regressions(results):
        return GateError(headline(results))
    if not_compared := [row for row in failed if row.fails_in != "a"]:
        reasons = [f"{row.model}: {row.reason}" for row in not_compared]
        return failure_of(reasons, evidence_lost=any(row.evidence_lost for row in not_compared))
    if undecided := [row for row in results.models if row.verdict == "undecided"]:
        causes = [f"{row.model}: {row.reason}" for row in undecided if row.reason and not row.ratio]
        if any(row.ratio or not row.reason for row in undecided):
            causes.append("Use a quieter device, more launches or a wider margin.")
        return UndecidedError(" ".join([f"Undecided: {named(undecided)}.", *causes]))
    return None
