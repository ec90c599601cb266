"""Writes a run's results, and shows them in Prefect."""

import logging
from pathlib import Path

from prefect.artifacts import create_image_artifact, create_link_artifact, create_markdown_artifact

from execubench.analysis.ranking import ranking_of
from execubench.common.files import write_text
from execubench.common.hashing import sha256_text
from execubench.common.locations import cache_dir
from execubench.common.text import for_markdown
from execubench.compare.markdown import comparison_markdown
from execubench.compare.pages import PLOT, store_comparison
from execubench.devices.phones import price
from execubench.pipeline.outcome import Outcome, cost_lines, grid_table
from execubench.report.names import as_shown
from execubench.report.overview import markdown
from execubench.report.results import HTML, write_results
from execubench.report.tables import Table, markdown_table
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.summary import Summary
from execubench.store.base import Store
from execubench.tasks.forms import is_from_a_form
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.stage import stage

log = logging.getLogger(__name__)

MAX_JOBS_SHOWN = 300

# In Prefect's home: the address at which reports were last served, and a file for each store that has some.
ADDRESS = "reports-address"
STORES = "stores"
DEFAULT_ADDRESS = "http://127.0.0.1:4201"
RANKING_PLOT = "ranking.svg"


@stage("report")
def report(summary: Summary, store: Store) -> Path:
    results = write_results(summary, store)
    text = markdown(as_shown(summary, store.file_names()))
    if_reachable(
        show_results, store, summary.run_id, "results", text, RANKING_PLOT if ranking_of(summary).columns else None
    )
    return results


def show_results(store: Store, run_id: str, key: str, text: str, plot: str | None) -> None:
    """Give the run's page its tables, its plot and a link to its report."""
    address = results_address(store, run_id)
    link = f"{address}/{HTML}"
    where = f"`execubench ui` serves it on the machine that ran this. In the store it is `results/{run_id}/{HTML}`."
    page = f"**[Open the report]({link})**. {where}\n\n{text}"
    create_markdown_artifact(page, key=key, description=f"Run {run_id}")
    create_link_artifact(link, "Open the report", key="report", description="A link to the report")
    if plot:
        create_image_artifact(f"{address}/{plot}", key="plot", description="The results as a plot")
    if is_from_a_form():
        log.info("Report: %s", link)


def show_dry_run(outcome: Outcome, is_metered: bool) -> Outcome:
    grid = grid_table(outcome)
    cost = price(outcome.device_minutes or 0, is_metered)
    blocks = [
        *(f"{line}." for line in cost_lines(outcome)),
        f"That is {cost}{' at most' * is_metered}. Nothing was measured or booked.",
        *(f"- Blocker: {for_markdown(each)}" for each in outcome.blockers),
        markdown_table(Table(grid.title, grid.columns, grid.rows[:MAX_JOBS_SHOWN])),
    ]
    if len(grid.rows) > MAX_JOBS_SHOWN:
        blocks.append(f"And {len(grid.rows) - MAX_JOBS_SHOWN:,} more jobs.")
    text = "\n\n".join(blocks)
    if_reachable(create_markdown_artifact, text, key="grid", description="What would run, and its cost")
    return outcome


@stage("report")
def report_comparison(results: ComparisonResults, store: Store) -> Path:
    folder = store_comparison(results, store)
    plot = PLOT if any(row.ratio for row in results.models) else None
    if_reachable(show_results, store, results.run_id, "comparison", comparison_markdown(results), plot)
    return folder


def results_address(store: Store, run_id: str) -> str:
    """Return the address of a results folder, and let the server know its store."""
    name = sha256_text(str(store.root))[:16]
    if root_of(name) is None:
        write_text(cache_dir("prefect", STORES) / name, str(store.root))
    note = cache_dir("prefect") / ADDRESS
    return f"{note.read_text() if note.exists() else DEFAULT_ADDRESS}/{name}/results/{run_id}"


def root_of(name: str) -> Path | None:
    file = cache_dir("prefect", STORES) / name
    return Path(file.read_text(encoding="utf-8")) if file.is_file() else None
