"""What flows that can spend money share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from prefect.client.schemas.objects import FlowRun
from prefect.runtime import flow_run

from execubench.devicefarm.booking import Booking
from execubench.devicefarm.campaign import Campaign, Underway
from execubench.devicefarm.reconcile import stop_runs_of
from execubench.devicefarm.rehearsal.server import rehearsal
from execubench.devicefarm.site import Site
from execubench.devicefarm.work import Work
from execubench.schemas.plan import FarmSettings
from execubench.store.local import Store
from execubench.store.opening import open_store
from execubench.tasks.budget import ask_approval

# A rehearsal costs nothing, so it needs no ceiling, and its runs queue for its one device.
NO_CEILING, LONGEST_QUEUE = 1e12, 1440


@contextmanager
def site_for(rehearse_on: str | None, devices: Sequence[str], store: Store) -> Iterator[Site]:
    if rehearse_on:
        with rehearsal(rehearse_on, devices, store.root) as (site, _):
            yield site
    else:
        yield Site.from_environment()


def campaign_of(
    works: Sequence[Work], site: Site, store: Store, settings: FarmSettings, ceiling: float | None, rehearsing: bool
) -> Campaign:
    if rehearsing:
        settings = settings.model_copy(update={"max_queue_minutes": LONGEST_QUEUE})
    return Campaign(site, store, works, settings, NO_CEILING if rehearsing and ceiling is None else ceiling)


def root_run_id() -> str | None:
    """Of the run that a worker knows, and calls the hooks for."""
    return flow_run.get_root_flow_run_id()


def booked(campaign: Campaign) -> AbstractContextManager[Underway]:
    def approve(booking: Booking) -> float:
        return ask_approval(booking.unsent_minutes, campaign.site.rehearsal)

    return campaign.booked(approve, root_run_id())


def stop_paid_runs(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """A worker calls this after it has killed the flow's process, so it reads what to stop from the ledger."""
    store = open_store(flow_run.parameters.get("store") or Path("execubench-store"))
    stop_runs_of(str(flow_run.id), Site.from_environment(), store)


HOOKS: dict[str, Any] = {"on_cancellation": [stop_paid_runs], "on_crashed": [stop_paid_runs]}
