"""The stages of a comparison."""

from pathlib import Path

from execubench.analysis.compare.evidence import comparison_problems
from execubench.analysis.compare.rows import row_of
from execubench.analysis.validate import require_none
from execubench.report.compare.results import PLOT, store_comparison
from execubench.report.compare.text import comparison_markdown
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, Margins
from execubench.schemas.protocol import Thresholds
from execubench.store.base import Store
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.report import show_results
from execubench.tasks.stage import stage


@stage("judge", "judge {model} on {device}")
def judge(
    store: Store,
    folder: str,
    model: str,
    device: str,
    comparisons: int,
    margins: Margins,
    data_dir: Path | None,
    thresholds: Thresholds,
) -> ComparisonRow:
    require_none(comparison_problems(store.folder(folder)), "Move its folder away and run again.")
    return row_of(store, folder, model, device, comparisons, margins, data_dir, thresholds)


@stage("report")
def report_comparison(results: ComparisonResults, store: Store) -> Path:
    folder = store_comparison(results, store)
    if_reachable(show_results, store, results.run_id, "comparison", comparison_markdown(results), PLOT)
    return folder
