"""Calls to Prefect's server that no result depends on. They are skipped if the server is out of reach."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect.client.orchestration import get_client
from prefect.context import SettingsContext, get_settings_context
from prefect.settings import Settings

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")


def server_answers() -> bool:
    """Ask once. Any other call would be retried for a minute."""
    current = get_settings_context()
    with SettingsContext(profile=current.profile, settings=_without_retries(current.settings)):
        try:
            with get_client(httpx_settings={"timeout": 10}, sync_client=True) as client:
                return client.api_healthcheck() is None
        except Exception:  # noqa: BLE001
            return False


def _without_retries(settings: Settings) -> Settings:
    """Copy the part that differs. Prefect's own `temporary_settings` validates all of them again, in 0.2 s."""
    return settings.model_copy(update={"client": settings.client.model_copy(update={"max_retries": 0})})


def if_reachable(call: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R | None:
    """Make the call, and return None if Prefect fails it."""
    if not server_answers():
        return None
    try:
        return call(*arguments, **keywords)
    except Exception:
        log.debug("A call to Prefect's server failed", exc_info=True)
        return None
