"""What the flows' forms and run names share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from prefect.runtime import flow_run
from pydantic import BeforeValidator

from execubench.devices.registry import kind_of

# Text in a form. Python callers may pass a path.
StoreAddress = Annotated[str, BeforeValidator(str)]
MAX_NAMED = 3


def plan_run_name() -> str:
    """Name a flow run by its models and devices.

    A name is kept for good, so it holds no folder and no serial number.
    """
    plan: Any = flow_run.get_parameters()["plan"]
    if isinstance(plan, str):
        return f"plan {Path(plan).name}"
    models = [Path(entry.model).name.removesuffix(".pte") for entry in plan.models]
    return f"{_listed(models)} on {_listed('adb' if kind_of(each) == 'adb' else each for each in plan.devices)}"


def data_folder(given: Path | None) -> Path | None:
    """Return the folder of local datasets.

    A worker's flows read the same variable as the command line, or the same plan would be other work.
    """
    return given or (Path(named).absolute() if (named := os.environ.get("EXECUBENCH_DATA_DIR")) else None)


def _listed(names: Iterable[str]) -> str:
    every = list(dict.fromkeys(names))
    named = ", ".join(every[:MAX_NAMED])
    return f"{named} and {len(every) - MAX_NAMED} more" if len(every) > MAX_NAMED else named
