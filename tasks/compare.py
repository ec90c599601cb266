"""The stages of a comparison."""

from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from execubench.analysis.compare.evidence import comparison_problems
from execubench.analysis.compare.rows import row_of
from execubench.analysis.validate import require_none
from execubench.report.comparison import comparison_markdown
from execubench.report.comparison_results import write_comparison
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, Margins
from execubench.store.base import Store
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.stage import stage


@stage("judge", "judge {model} on {device}")
def judge(
    store: Store, folder: str, model: str, device: str, comparisons: int, margins: Margins, data_dir: Path | None
) -> ComparisonRow:
    require_none(comparison_problems(store.folder(folder)), "Move its folder away and run again.")
    return row_of(store, folder, model, device, comparisons, margins, data_dir)


@stage("report")
def report_comparison(results: ComparisonResults, store: Store) -> Path:
    folder = store.results(results.run_id)
    write_comparison(results, folder)
    store.seal(folder)
    if_reachable(
        create_markdown_artifact, comparison_markdown(results), key="comparison", description=f"Run {results.run_id}"
    )
    return folder
