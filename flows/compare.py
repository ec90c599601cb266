"""Two builds over a sweep of models. A model that can't be compared is a row, and the sweep goes on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from execubench import __version__
from execubench.analysis.compare.rows import sealed_labels
from execubench.common.privacy import without_local_names
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.comparison import paid_comparison
from execubench.devices.registry import kind_of
from execubench.errors import EvidenceError, in_words
from execubench.flows.paid import HOOKS, campaign_of, carry_out, reserved, site_for
from execubench.flows.parameters import StoreAddress, data_folder, plan_run_name
from execubench.flows.resilient import IncompleteRunError, resilient_flow
from execubench.flows.units import measure_all, paid_result
from execubench.plans.compare.arms import arm_labels
from execubench.plans.compare.planning import PlannedComparison, Skipped, arm_plan, plan_sweep
from execubench.plans.units import UnitResult
from execubench.report.compare.results import gate
from execubench.schemas.comparison import ComparePlan, ComparisonResults, ComparisonRow, Margins
from execubench.store.base import Store, new_run_id
from execubench.store.opening import open_store
from execubench.tasks.budget import budget_gate
from execubench.tasks.compare import judge, report_comparison
from execubench.tasks.inventory import inventory, prepare_device
from execubench.tasks.progress import Progress
from execubench.workloads.base import GRADING_VERSION

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compared:
    results: ComparisonResults
    folder: Path


@resilient_flow(name="compare", flow_run_name=plan_run_name, **HOOKS)
def compare(
    plan: ComparePlan,
    store: StoreAddress,
    data_dir: Path | None = None,
    fresh: bool = False,
    rehearse_on: str | None = None,
) -> Compared:
    """Compare build B with build A.

    Args:
        plan: The two arms, and the models and devices to compare them on.
        store: The folder or s3:// address for raw files and results.
        data_dir: A folder with local dataset files.
        fresh: Measure again what is already in the store.
        rehearse_on: host or adb. That device plays the plan's Device Farm phones, and nothing is paid.
    """
    opened = open_store(store)
    data_dir = data_folder(data_dir)
    with site_for(rehearse_on, plan.devices, opened) as site:
        sweep = _sweep(plan, opened, site, data_dir, fresh)
        units = [item for item in sweep if isinstance(item, PlannedComparison)]
        works = {unit.key: paid_comparison(unit, opened) for unit in units if kind_of(unit.device_name) == "farm"}
        campaign = campaign_of([*works.values()], site, opened, plan.farm, plan.max_device_minutes, bool(rehearse_on))
        budget_gate(campaign)
        with Progress(len(units)) as progress, reserved(campaign) as reserved_runs:
            # Local comparisons come first, so that no upload competes with them.
            local = [unit for unit in units if unit.key not in works]
            done = {unit.key: result for unit, result in measure_all(local, opened, progress)}
            pulled = carry_out(reserved_runs.runs, opened)
    for unit in units:
        if unit.key in works:
            done[unit.key] = paid_result(unit, pulled)
            progress.advance()
    results = _results(plan, [_row(item, done, opened, plan.margins, data_dir) for item in sweep], opened)
    compared = Compared(results, report_comparison(results, opened))
    if error := gate(results):
        raise IncompleteRunError(compared, error)
    return compared


def _sweep(
    plan: ComparePlan, store: Store, site: Site, data_dir: Path | None, fresh: bool
) -> list[PlannedComparison | Skipped]:
    a = arm_plan(plan, plan.a)
    b = arm_plan(plan, plan.b)
    targets = [
        pair
        for name in a.devices
        for pair in zip(prepare_device(name, a, site), prepare_device(name, b, site), strict=True)
    ]
    planned = plan_sweep(plan, targets, lambda entry: inventory(entry, None, store.root), data_dir)
    return [each.numbered(store, fresh) if isinstance(each, PlannedComparison) else each for each in planned]


def _row(
    item: PlannedComparison | Skipped,
    done: Mapping[str, UnitResult],
    store: Store,
    margins: Margins,
    data_dir: Path | None,
) -> ComparisonRow:
    """Judge one comparison. Whatever has gone wrong becomes its row."""
    if isinstance(item, Skipped):
        log.warning("%s: %s", item.model, item.reason)
        return ComparisonRow(
            model=item.model, device=item.device, verdict="failed", reason=without_local_names(item.reason)
        )
    device = item.target.label
    try:
        folder = done[item.key].require_folder()
        thresholds = item.spec.arms[0].launch.protocol.thresholds
        return judge(store, folder, item.model, device, item.spec.design.comparisons, margins, data_dir, thresholds)
    except Exception as error:  # noqa: BLE001
        lost = isinstance(error, EvidenceError)
        reason = without_local_names(in_words(error).replace(f"{store.root}/", ""))
        return ComparisonRow(model=item.model, device=device, verdict="failed", reason=reason, evidence_lost=lost)


def _results(plan: ComparePlan, rows: Sequence[ComparisonRow], store: Store) -> ComparisonResults:
    a, b = sealed_labels(store, rows) or arm_labels(plan.a, plan.b)
    created = datetime.now(UTC)
    return ComparisonResults(
        run_id=new_run_id(created),
        created=created,
        execubench=__version__,
        a=a,
        b=b,
        paired=True,
        margin=plan.margin,
        margins=plan.margins,
        require_identical=plan.require_identical,
        grading=GRADING_VERSION,
        models=list(rows),
    )
