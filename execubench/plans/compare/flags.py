"""A sweep's plan from the command line."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from execubench.errors import ExecubenchError
from execubench.models.inventory.pins import DEFAULT, first_problem
from execubench.plans.compare.arms import parse_arm
from execubench.plans.compare.planning import arm_plan
from execubench.schemas.comparison import ComparePlan


def plan_from_flags(
    *,
    a: str,
    b: str,
    models: Sequence[str],
    quality: Sequence[str] = (),
    rows: int | None = None,
    looks: str | None = None,
    fixed_performance: bool = False,
    **flags: Any,
) -> ComparePlan:
    arms = {"a": parse_arm(a), "b": parse_arm(b)}
    every_model = {name: (path := flags.pop(name, None)) and str(path) for name in ("tokenizer", "chat_template")}
    every_model |= {name: flags.pop(name, None) or None for name in ("method", "inputs")}
    named = [each for name in models or [arms["a"].model or DEFAULT] for each in _models(name)]
    values = {
        **arms,
        **{name: value for name, value in flags.items() if value not in (None, ())},
        **({"looks": re.split(r"[,\s]+", looks.strip())} if looks else {}),
        "models": [{"model": name, **every_model} for name in dict.fromkeys(named)],
        "quality": [{"name": name, "rows": rows} for name in quality or ["smoke"]],
        "protocol": {"fixed_performance": fixed_performance},
    }
    try:
        plan = ComparePlan.model_validate(values)
    except ValidationError as error:
        raise ExecubenchError(f"{first_problem(error)}.") from None
    checked = [arm_plan(plan, arm) for arm in arms.values()]
    return plan.model_copy(update={"devices": checked[0].devices})  # With no serial number in it.


def _models(name: str) -> list[str]:
    if not (folder := Path(name).expanduser()).is_dir():
        return [name]
    if found := sorted(str(file.absolute()) for file in folder.iterdir() if file.suffix.lower() == ".pte"):
        return found
    raise ExecubenchError(f"{name} holds no .pte file.")
