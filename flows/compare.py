"""Two builds over a sweep of models: plan, measure here or in Device Farm, judge, report."""

from contextvars import ContextVar
from pathlib import Path

from execubench.compare.gates import conclusion_of
from execubench.compare.load import plan_from_flags
from execubench.errors import IncompleteRunError
from execubench.flows.parameters import StoreAddress, data_folder, plan_run_name, setting
from execubench.flows.resilient import resilient_flow
from execubench.flows.units import HOOKS, measure_all
from execubench.pipeline.sweep import Compared, PlannedSweep, planned_sweep
from execubench.plans.units import UnitResult
from execubench.schemas.comparison import ComparePlan
from execubench.store.opening import open_store
from execubench.tasks.analyse import judge_comparison
from execubench.tasks.inventory import PLANNING_TASKS
from execubench.tasks.report import report_comparison
from execubench.tasks.run import Progress

_planned_by_caller = ContextVar[PlannedSweep | None]("planned_by_caller", default=None)


@resilient_flow(name="compare", flow_run_name=plan_run_name, **HOOKS)
def compare(
    plan: ComparePlan | str,
    store: StoreAddress,
    data_dir: Path | None = None,
    fresh: bool = False,
    rehearse_on: str | None = None,
) -> Compared:
    """Compare build B with build A.

    Args:
        plan: The two arms, and the models and devices to compare them on. As text, YAML or the worker's path of a file.
        store: The folder or s3:// address for raw files and results.
        data_dir: A folder with local dataset files.
        fresh: Measure again what is already in the store.
        rehearse_on: host or adb. That device plays the plan's Device Farm phones, and nothing is paid.
    """
    if sweep := _planned_by_caller.get():
        compared = _compare(sweep)
    else:
        plan = plan_from_flags(plan) if isinstance(plan, str) else plan
        with planned_sweep(plan, open_store(store), data_folder(data_dir), fresh, rehearse_on, PLANNING_TASKS) as sweep:
            compared = _compare(sweep)
    if error := conclusion_of(compared.results).error:
        raise IncompleteRunError(compared, error)
    return compared


def measure_planned(sweep: PlannedSweep) -> Compared:
    """Run the flow on a sweep that was planned before Prefect started."""
    with setting(_planned_by_caller, sweep):
        return compare(sweep.plan, sweep.store.address, sweep.data_dir, sweep.fresh, sweep.rehearse_on)


def _compare(sweep: PlannedSweep) -> Compared:
    with Progress(len(sweep.units)) as progress:
        done = _measure_with_paid_work(sweep, progress) if sweep.campaign else _measure_locally(sweep, progress)
    results = sweep.results(done, judge_comparison)
    return Compared(results, report_comparison(results, sweep.store))


def _measure_locally(sweep: PlannedSweep, progress: Progress) -> dict[str, UnitResult]:
    local = [unit for unit in sweep.units if not unit.is_paid]
    return {unit.key: result for unit, result in measure_all(local, sweep.store, progress)}


def _measure_with_paid_work(sweep: PlannedSweep, progress: Progress) -> dict[str, UnitResult]:
    from execubench.flows.paid import carry_out, paid_result, reserved

    assert sweep.campaign
    with reserved(sweep.campaign) as booked:
        done = _measure_locally(sweep, progress)  # First, so that no upload competes with them.
        pulled = carry_out(booked.runs, sweep.store)
    for unit in (unit for unit in sweep.units if unit.is_paid):
        done[unit.key] = paid_result(unit, pulled)
        progress.advance()
    return done
