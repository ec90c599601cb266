"""What the flows' forms and run names share."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, TypeVar

from prefect.runtime import flow_run
from pydantic import BeforeValidator

from execubench.devices.registry import kind_of
from execubench.plans.located_yaml import is_plan_text
from execubench.tasks.forms import is_from_a_form

T = TypeVar("T")

# Text in a form. Python callers may pass a path.
StoreAddress = Annotated[str, BeforeValidator(str)]
MAX_NAMED = 3
MADE_UP_NAME = re.compile(r"[A-Za-z0-9]+-[A-Za-z]+")


def plan_run_name() -> str:
    plan: Any = flow_run.get_parameters()["plan"]
    if isinstance(plan, str):
        return run_name("typed plan" if is_plan_text(plan) else f"plan {Path(plan.strip()).name}")
    return run_name(subject([entry.model for entry in plan.models], plan.devices))


def subject(models: Iterable[str], devices: Iterable[str]) -> str:
    """Name models and devices. A run's name is kept for good, so it holds no folder and no serial number."""
    names = [Path(model).name.removesuffix(".pte") for model in models]
    return f"{_listed(names)} on {_listed('adb' if kind_of(each) == 'adb' else each for each in devices)}"


def run_name(about: str) -> str:
    """Name a flow run by what it is about, unless a name was typed into its form.

    Two words with a hyphen may be typed, or made up by Prefect, so they stay at the front.
    """
    given = flow_run.get_name() or ""
    if not is_from_a_form() or flow_run.get_parent_flow_run_id():
        return about
    return f"{given}: {about}" if MADE_UP_NAME.fullmatch(given) else given


def data_folder(given: Path | None) -> Path | None:
    """Return the folder of local datasets.

    A worker's flows read the same variable as the command line, or the same plan would be other work.
    """
    return given or (Path(named).absolute() if (named := os.environ.get("EXECUBENCH_DATA_DIR")) else None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Hand a flow something that can't be a parameter, since Prefect would keep it."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _listed(names: Iterable[str]) -> str:
    every = list(dict.fromkeys(names))
    named = ", ".join(every[:MAX_NAMED])
    return f"{named} and {len(every) - MAX_NAMED} more" if len(every) > MAX_NAMED else named
