"""A sweep of comparisons from its plan to its results, apart from the measuring, which is the flow's.

A model that can't be compared is a row, and the sweep goes on.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from execubench.analysis.stages import require_none
from execubench.common.text import without_local_names
from execubench.compare.arms import arm_labels, arm_plan
from execubench.compare.gates import with_gates
from execubench.compare.pages import store_comparison
from execubench.compare.planning import PlannedComparison, Skipped, plan_sweep
from execubench.compare.rows import comparison_problems, made_now, row_of, sealed_labels
from execubench.errors import EvidenceError, in_words
from execubench.models.locate import require_any_model
from execubench.models.resolve import ResolvedModel
from execubench.pipeline.steps import WITHOUT_PREFECT, campaign_for, in_campaign, step
from execubench.plans.assembly import PlanningSteps
from execubench.plans.units import UnitResult
from execubench.schemas.comparison import ComparePlan, ComparisonResults, ComparisonRow
from execubench.schemas.plan import ModelEntry
from execubench.store.base import Store

if TYPE_CHECKING:
    from execubench.devicefarm.runs.campaign import Campaign

log = logging.getLogger(__name__)

Judge = Callable[[PlannedComparison, str, Store, Path | None], ComparisonRow]


@dataclass(frozen=True)
class Compared:
    results: ComparisonResults
    folder: Path


def judge(unit: PlannedComparison, folder: str, store: Store, data_dir: Path | None) -> ComparisonRow:
    require_none(comparison_problems(store.folder(folder)), "Move its folder away and run again.")
    thresholds = unit.spec.arms[0].launch.protocol.thresholds
    comparisons = unit.spec.design.comparisons
    row = row_of(store, folder, unit.model, unit.target.label, comparisons, data_dir, thresholds)
    own = unit.entry.model_dump(include={"min_cosine", "skip_gates"}) if unit.entry else {}
    return row.model_copy(update={"unplanned": list(unit.unplanned), **own})


@dataclass(frozen=True)
class PlannedSweep:
    plan: ComparePlan
    store: Store
    data_dir: Path | None
    fresh: bool
    rehearse_on: str | None
    items: Sequence[PlannedComparison | Skipped]
    campaign: "Campaign | None"
    """The paid comparisons, if there are any."""

    @property
    def units(self) -> list[PlannedComparison]:
        return [item for item in self.items if isinstance(item, PlannedComparison)]

    def stored_outcome(self) -> Compared | None:
        """Finish the sweep from the store alone. Return None if something must be measured, and the gate allows it."""
        if self.campaign and self.campaign.needs_device_farm():
            return None
        done = {}
        for unit in self.units:
            if not (folder := unit.stored_folder(self.store)):
                return None
            done[unit.key] = UnitResult(folder)
        for number, unit in enumerate(self.units, 1):
            log.info("[%d/%d] %s: cached", number, len(self.units), unit.label)
            # A shared store may have been out of reach when it was measured.
            step(self.store.seal)(self.store.folder(done[unit.key].folder))
        results = self.results(done, step(judge))
        return Compared(results, step(store_comparison)(results, self.store))

    def results(self, done: Mapping[str, UnitResult], judge: Judge) -> ComparisonResults:
        """Judge each comparison. ``done`` says, by key, where each ended up."""
        plan = self.plan
        rows = [self._row(item, done, judge) for item in self.items]
        a, b = sealed_labels(self.store, rows) or arm_labels(plan.a, plan.b)
        results = ComparisonResults(
            **made_now(),
            a=a,
            b=b,
            paired=True,
            margin=plan.margin,
            margins=plan.margins,
            require_identical=plan.require_identical,
            skip_gates=plan.skip_gates,
            models=rows,
        )
        return with_gates(results)

    def _row(self, item: PlannedComparison | Skipped, done: Mapping[str, UnitResult], judge: Judge) -> ComparisonRow:
        """Judge one comparison. Whatever has gone wrong becomes its row."""
        if isinstance(item, Skipped):
            log.warning("%s: %s", item.model, item.reason)
            reason = without_local_names(item.reason)
            return ComparisonRow(model=item.model, device=item.device, verdict="failed", reason=reason)
        try:
            return judge(item, done[item.key].require_folder(), self.store, self.data_dir)
        except Exception as error:  # noqa: BLE001
            lost = isinstance(error, EvidenceError)
            reason = without_local_names(in_words(error).replace(f"{self.store.root}/", ""))
            device = item.target.label
            return ComparisonRow(model=item.model, device=device, verdict="failed", reason=reason, evidence_lost=lost)


@contextmanager
def planned_sweep(
    plan: ComparePlan,
    store: Store,
    data_dir: Path | None = None,
    fresh: bool = False,
    rehearse_on: str | None = None,
    steps: PlanningSteps = WITHOUT_PREFECT,
) -> Iterator[PlannedSweep]:
    """Find a sweep's devices and models, and look its comparisons up in the store. A rehearsal lasts for the block."""

    def resolve(entry: ModelEntry) -> ResolvedModel:
        return cast(ResolvedModel, steps.model(entry, None, store.root, True, None))

    a, b = (arm_plan(plan, arm) for arm in (plan.a, plan.b))
    with campaign_for(plan, [(device, "compare") for device in a.devices], store, rehearse_on) as campaign:
        for arm in () if campaign else (plan.a, plan.b):  # A campaign may know a name that the inventory has lost.
            if not (arm.model and Path(arm.model).is_dir()):
                require_any_model([arm.model] if arm.model else [entry.model for entry in plan.models], store.root)
        steps = in_campaign(steps, campaign)
        find = steps.targets
        targets = [pair for name in a.devices for pair in zip(find(name, a), find(name, b), strict=True)]
        items = [
            each.numbered(store, fresh) if isinstance(each, PlannedComparison) else each
            for each in plan_sweep(plan, targets, resolve, data_dir)
        ]
        paid = {each.key: each for each in items if isinstance(each, PlannedComparison) and each.is_paid}
        campaign = campaign.of([*paid.values()]) if campaign and paid else None
        yield PlannedSweep(plan, store, data_dir, fresh, rehearse_on, items, campaign)
