"""Calls a function on several items at once, within the current flow run."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext

from execubench.tasks.prefect_api import if_reachable

T = TypeVar("T")
R = TypeVar("R")

LOOK_EVERY_S = 5
WIND_DOWN_S = 2


def in_parallel(
    work: Callable[[T], R], items: Sequence[T], limit: int, on_done: Callable[[T, R], None], halt: Callable[[], None]
) -> None:
    """Work on at most ``limit`` items at a time, in order, and call ``on_done`` for each in this thread.

    If anything ends the wait, ``halt`` tells the work to end. The threads are daemons, unlike those of a
    ThreadPoolExecutor or of Prefect's task runners, since Ctrl-C must not wait for an upload of gigabytes.
    """
    waiting = queue.SimpleQueue[T]()
    ended = queue.SimpleQueue[tuple[T, R] | BaseException]()
    for item in items:
        waiting.put(item)

    def take_turns() -> None:
        with suppress(queue.Empty):
            while True:
                item = waiting.get_nowait()
                try:
                    ended.put((item, work(item)))
                except BaseException as error:  # noqa: BLE001
                    ended.put(error)
                    return

    threads = [threading.Thread(target=copy_context().run, args=[take_turns], daemon=True) for _ in items[:limit]]
    try:
        for thread in threads:
            thread.start()
        for _ in items:
            outcome = _next_unless_cancelled(ended)
            if isinstance(outcome, BaseException):
                raise outcome
            on_done(*outcome)
    except BaseException:
        halt()
        deadline = time.monotonic() + WIND_DOWN_S
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - time.monotonic(), 0))
        raise


def _next_unless_cancelled(ended: queue.SimpleQueue[T]) -> T:
    """Wait for the next result.

    Prefect ends a cancelled flow only if a worker started it. Any other flow has to ask.
    """
    while True:
        if if_reachable(_is_cancelled):
            raise KeyboardInterrupt
        with suppress(queue.Empty):
            return ended.get(timeout=LOOK_EVERY_S)


def _is_cancelled() -> bool:
    context = FlowRunContext.get()
    if context is None or context.flow_run is None:
        return False
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(context.flow_run.id).state
    return state is not None and (state.is_cancelling() or state.is_cancelled())
