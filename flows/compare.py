"""Two builds over a sweep of models. A model that can't be compared is a row, and the sweep goes on."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from prefect import flow

from execubench.compare.arms import arm_label
from execubench.compare.planning import Planned, Skipped, arm_plan, plan_sweep, stored, with_replicate
from execubench.compare.results import gate
from execubench.devicefarm.campaign import Underway
from execubench.devicefarm.comparison import ComparisonWork
from execubench.devicefarm.site import Site
from execubench.errors import ExecubenchError, in_words
from execubench.flows.paid import HOOKS, booked, campaign_of, site_for
from execubench.flows.parameters import StoreAddress, data_folder, plan_run_name
from execubench.plans.targets import Target
from execubench.schemas.comparison import ComparePlan, ComparisonResults, ComparisonRow
from execubench.store.local import Store, new_run_id
from execubench.store.opening import open_store
from execubench.tasks.budget import budget_gate
from execubench.tasks.compare import judge, report_comparison, run_both_arms
from execubench.tasks.farm import remote_job
from execubench.tasks.inventory import inventory, prepare_device
from execubench.tasks.progress import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compared:
    results: ComparisonResults
    folder: Path


class ComparisonGateError(ExecubenchError):
    """Marks the flow run as failed. The results are written all the same."""

    def __init__(self, compared: Compared, cause: ExecubenchError) -> None:
        super().__init__(str(cause))
        self.compared, self.exit_code = compared, cause.exit_code


@flow(name="compare", flow_run_name=plan_run_name, persist_result=False, **HOOKS)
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
    place, data_dir = open_store(store), data_folder(data_dir)
    with site_for(rehearse_on, plan.devices, place) as site, ExitStack() as stack:
        sweep = _sweep(plan, place, site, data_dir, fresh)
        paid = [each for each in sweep if isinstance(each, Planned) and not isinstance(each.target, Target)]
        works = list({work.key: work for work in (ComparisonWork(each, place) for each in paid)}.values())
        campaign = campaign_of(works, site, place, plan.farm, plan.max_device_minutes, bool(rehearse_on))
        budget_gate(campaign)
        underway = stack.enter_context(booked(campaign)) if works else None
        # Those at hand come first, so that no upload competes with them.
        order = sorted(range(len(sweep)), key=lambda at: any(sweep[at] is each for each in paid))
        rows, progress = {}, Progress(len(sweep))
        for at in order:
            rows[at] = _row(sweep[at], place, underway, data_dir, progress.position)
            progress.advance()
    results = _results(plan, [rows[at] for at in sorted(rows)])
    compared = Compared(results, report_comparison(results, place))
    if error := gate(results):
        raise ComparisonGateError(compared, error)
    return compared


def _sweep(plan: ComparePlan, store: Store, site: Site, data_dir: Path | None, fresh: bool) -> list[Planned | Skipped]:
    a, b = arm_plan(plan, plan.a), arm_plan(plan, plan.b)
    targets = [
        pair
        for name in a.devices
        for pair in zip(prepare_device(name, a, site), prepare_device(name, b, site), strict=True)
    ]
    planned = plan_sweep(plan, targets, lambda entry: inventory(entry, None, store.root), data_dir)
    return [with_replicate(each, store, fresh) if isinstance(each, Planned) else each for each in planned]


def _row(
    item: Planned | Skipped, store: Store, underway: Underway | None, data_dir: Path | None, position: str
) -> ComparisonRow:
    if isinstance(item, Skipped):
        log.warning("%s: %s", item.model, item.reason)
        return ComparisonRow(model=item.model, device=item.device, verdict="failed", reason=item.reason)
    try:
        folder = stored(item.spec, store).get(item.spec.replicate)
        log.info("%s %s on %s: %s", position, item.model, item.target.label, "cached" if folder else "comparing")
        return judge(store, folder or _measured(item, store, underway), item.model, item.target.label, data_dir)
    except Exception as error:  # noqa: BLE001
        if underway:
            underway.require_contact()
        log.warning("%s", in_words(error))
        return ComparisonRow(model=item.model, device=item.target.label, verdict="failed", reason=in_words(error))


def _measured(item: Planned, store: Store, underway: Underway | None) -> str:
    if isinstance(item.target, Target) or underway is None:
        return run_both_arms(item, store)
    work, claims = (item.spec.work_key(), item.spec.replicate), (c for run in underway.booking.runs for c in run.claims)
    folder = next(claim.folder for claim in claims if (claim.work, claim.replicate) == work)
    remote_job(underway, folder, f"compare {item.model} on {item.target.label}")
    return folder


def _results(plan: ComparePlan, rows: Sequence[ComparisonRow]) -> ComparisonResults:
    created = datetime.now(UTC)
    return ComparisonResults(
        run_id=new_run_id(created),
        created=created,
        a=arm_label(plan.a),
        b=arm_label(plan.b),
        paired=True,
        margin=plan.margin,
        require_identical=plan.require_identical,
        models=list(rows),
    )
