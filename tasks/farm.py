"""A job in Device Farm as a task run."""

import time
from collections.abc import Callable
from contextlib import suppress

import httpx
from prefect.client.orchestration import get_client
from prefect.exceptions import PrefectHTTPStatusError
from prefect.runtime import flow_run

from execubench.devicefarm.campaign import Underway
from execubench.tasks.stage import stage

LOOK_EVERY_S = 5


@stage("device_farm_job", "{label}", measures=True, retries=0)
def remote_job(underway: Underway, folder: str, label: str) -> None:
    underway.await_folder(folder, _cancellation_check())


def _cancellation_check() -> Callable[[], None]:
    """Prefect ends a cancelled flow only if a worker started it. Any other has to ask."""
    looked = time.monotonic()

    def check() -> None:
        nonlocal looked
        if time.monotonic() - looked > LOOK_EVERY_S and (run_id := flow_run.get_id()):
            looked = time.monotonic()
            with suppress(httpx.HTTPError, PrefectHTTPStatusError), get_client(sync_client=True) as client:
                state = client.read_flow_run(run_id).state  # type: ignore[arg-type]
                if state and (state.is_cancelling() or state.is_cancelled()):
                    raise KeyboardInterrupt

    return check
