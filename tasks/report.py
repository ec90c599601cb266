"""Writes a run's results, and shows them in Prefect."""

from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from execubench.report.markdown import markdown
from execubench.report.results import write_results
from execubench.schemas.summary import Summary
from execubench.store.local import Store
from execubench.tasks.stage import stage


@stage("report")
def report(summary: Summary, store: Store) -> Path:
    results = write_results(summary, store)
    create_markdown_artifact(markdown(summary), key="results", description=f"Run {summary.run_id}")
    return results
