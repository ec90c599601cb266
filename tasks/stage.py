"""What every task shares."""

import logging
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.utilities.annotations import quote

from execubench.devices.registry import between_measurements
from execubench.errors import TransientError
from execubench.pipeline.steps import RETRY_DELAYS_S

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")


class _Stage(Task[P, R]):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the task with its arguments quoted.

        Unquoted, Prefect would walk through every row of a job and every metric of a summary, three times.
        """
        call: Callable[..., Any] = super().__call__
        return call(*map(quote, arguments), **keywords)


def retried_after(task: Task[P, R], delays_s: Sequence[float]) -> Task[P, R]:
    """Return a task with other delays between its attempts. ``with_options`` would lose the quoting above."""
    changed = copy(task)
    changed.retries = len(delays_s)
    changed.retry_delay_seconds = list(delays_s)
    return changed


def _is_transient(_task: Task[..., Any], _run: TaskRun, state: State[Any]) -> bool:
    if transient := isinstance(state.data, TransientError):
        log.warning("%s", state.data)
    return transient


def stage(
    name: str, run_name: str | None = None, measures: bool = False, remote: bool = False, **options: Any
) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Make a task that is retried for transient errors alone, and is not cached unless ``options`` say so.

    One that ``measures`` is never retried, since a second try could hide a crash. One that is ``remote`` mostly
    waits for Device Farm. Any other keeps out of the way of a measurement on this machine.
    """
    settings: dict[str, Any] = {
        "name": name,
        "task_run_name": run_name or name,
        "retries": 0 if measures else len(RETRY_DELAYS_S),
        "retry_delay_seconds": RETRY_DELAYS_S,
        "retry_condition_fn": _is_transient,
        "cache_policy": NO_CACHE,
        "persist_result": False,
    }

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        if not (measures or remote):
            function = between_measurements()(function)
        return _Stage(function, **settings | options)

    return decorate
