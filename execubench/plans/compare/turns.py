"""Whether a comparison's arms take turns, and their launches if they do."""

from collections.abc import Sequence

from execubench.errors import NotApplicableError
from execubench.plans.targets import Destination
from execubench.schemas.comparison import ArmSpec, Order
from execubench.schemas.job import MemoryPrediction

# Unasked, turns are taken only if both arms would fit this many times over. Paging would spoil their times.
HEADROOM = 2


def choose_order(wanted: Order | None, targets: Sequence[Destination], arms: Sequence[ArmSpec]) -> Order:
    if wanted == "launches":
        return wanted
    obstacle = _obstacle(targets, arms, 1 if wanted else HEADROOM)
    if obstacle and wanted:
        raise NotApplicableError(f"The arms can't take turns. {obstacle} Use --design launches.")
    return "launches" if obstacle else "turns"


def in_turns(arm: ArmSpec, turns: int) -> ArmSpec:
    """Return an arm whose launch has a row for each turn: one request, or one timed execution."""
    (work,) = arm.launch.workloads
    (row,) = work.rows
    once = {"executions": 1} if work.is_tensor else {}
    rows = [
        row.model_copy(update={"id": str(turn), "cool_first": False, "data": row.data | once | {"turn": turn}})
        for turn in range(turns)
    ]
    launch = arm.launch.model_copy(update={"workloads": [work.model_copy(update={"rows": rows})]})
    return arm.model_copy(update={"launch": launch})


def _obstacle(targets: Sequence[Destination], arms: Sequence[ArmSpec], headroom: int) -> str | None:
    for target, arm in zip(targets, arms, strict=True):
        if not target.engine.takes_turns:
            return f"The engine {target.engine.name} can't keep two launches loaded."
        if len(arm.launch.workloads[0].rows) != 1:
            return "The timed request does not fit the model's window."
    models = [arm.launch.model for arm in arms]
    needed = headroom * sum(each.memory.peak_bytes or each.memory.lower_bound_bytes for each in models if each.memory)
    together = MemoryPrediction(peak_bytes=needed or None, lower_bound_bytes=needed, terms={}, reason=None)
    misfit = targets[0].misfit(models[0].model_copy(update={"memory": together}))
    return misfit and f"Together they don't fit in memory. {misfit}"
