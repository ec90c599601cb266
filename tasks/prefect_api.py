"""Calls to Prefect's server that no result depends on. They are skipped if the server is out of reach."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import lru_cache
from typing import Any, ParamSpec, TypeVar

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.context import SettingsContext, get_settings_context
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings
from pydantic import SecretStr

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

ANSWER_TIMEOUT_S = 10
# For a server that gave no answer the last time. One that is stopped would otherwise cost the whole wait at each call.
SHORT_TIMEOUT_S = 0.5
HISTORY_TIMEOUT_S = 60

_silent_servers: set[str | None] = set()


def using_server(url: str, password: str | None = None) -> SettingsContext:
    return _with_settings("api", url=url, **{"auth_string": SecretStr(password)} if password else {})


def _with_settings(section: str, **changes: object) -> SettingsContext:
    """Copy the part that differs. Prefect's own `temporary_settings` validates all of them again, in 0.2 s."""
    current = get_settings_context()
    changed = getattr(current.settings, section).model_copy(update=changes)
    return SettingsContext(profile=current.profile, settings=current.settings.model_copy(update={section: changed}))


def server_answers() -> bool:
    """Ask once. Any other call would be retried for a minute."""
    url = get_current_settings().api.url
    try:
        with _with_settings("client", max_retries=0):
            client = _asking_client(url, SHORT_TIMEOUT_S if url in _silent_servers else ANSWER_TIMEOUT_S)
            answers = client.api_healthcheck() is None
    except Exception:  # noqa: BLE001
        answers = False
    (_silent_servers.discard if answers else _silent_servers.add)(url)
    return answers


@lru_cache
def _asking_client(_url: str | None, timeout_s: float) -> SyncPrefectClient:
    """A client takes 60 ms to make. It keeps no connection, which the server could close just as it is used."""
    return get_client(httpx_settings={"timeout": timeout_s, "headers": {"Connection": "close"}}, sync_client=True)


def if_reachable(call: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R | None:
    """Make the call, and return None if Prefect fails it."""
    if not server_answers():
        return None
    try:
        return call(*arguments, **keywords)
    except Exception:
        log.debug("A call to Prefect's server failed", exc_info=True)
        return None


def history_was_sent() -> bool:
    """Send the logs and task runs that Prefect's threads still hold, for as long as the server answers."""
    drained: list[Any] = [worker.drain_all(timeout=0, at_exit=False) for worker in (APILogWorker, EventsWorker)]
    pending = {future for each in drained for future in each.not_done}
    deadline = time.monotonic() + HISTORY_TIMEOUT_S
    while server_answers():
        if not (pending := wait(pending, timeout=1).not_done):
            return True
        if time.monotonic() > deadline:
            log.warning("Prefect's history lacks some of this run's tasks. No result depends on it.")
            break
    return False
