"""The stages of a comparison."""

from contextlib import suppress
from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from execubench.analysis.validate import require_none
from execubench.compare.evidence import comparison_problems
from execubench.compare.planning import Planned
from execubench.compare.results import write_comparison
from execubench.compare.rows import row_of
from execubench.devices.lock import using
from execubench.devices.registry import open_device
from execubench.harness.comparison import run_comparison
from execubench.plans.targets import Target
from execubench.report.comparison import comparison_markdown
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.store.local import Store
from execubench.tasks.stage import stage


@stage("run_comparison", "compare {planned.model} on {planned.target.label}", measures=True)
def run_both_arms(planned: Planned, store: Store) -> str:
    """Gives its folder in the store."""
    assert isinstance(planned.target, Target)
    folder = store.root / (name := planned.new_folder())
    with using(device := open_device(planned.target.name)):
        try:
            run_comparison(planned.spec, folder, planned.kits, device)
        except BaseException:
            with suppress(OSError):
                store.keep(folder)
            raise
    store.keep(folder)
    return name


@stage("judge", "judge {model} on {device}")
def judge(store: Store, folder: str, model: str, device: str, data_dir: Path | None) -> ComparisonRow:
    require_none(comparison_problems(store.root / folder), "Move its folder away and run again.")
    return row_of(store, folder, model, device, data_dir)


@stage("report")
def report_comparison(results: ComparisonResults, store: Store) -> Path:
    write_comparison(results, folder := store.results(results.run_id))
    store.keep(folder)
    create_markdown_artifact(comparison_markdown(results), key="comparison", description=f"Run {results.run_id}")
    return folder
