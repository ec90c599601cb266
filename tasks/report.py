"""Writes a run's results, and shows them in Prefect."""

from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from execubench.report.markdown import markdown
from execubench.report.overview import with_file_names
from execubench.report.results import write_results
from execubench.schemas.summary import Summary
from execubench.store.base import Store
from execubench.store.file_names import file_names
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.stage import stage


@stage("report")
def report(summary: Summary, store: Store) -> Path:
    results = write_results(summary, store)
    text = markdown(with_file_names(summary, file_names(store)))
    if_reachable(create_markdown_artifact, text, key="results", description=f"Run {summary.run_id}")
    return results
