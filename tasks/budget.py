"""Lets paid work through only within its ceiling, and only with an operator's approval where there is one."""

import logging
from uuid import UUID

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.exceptions import FlowPauseTimeout
from prefect.flow_runs import pause_flow_run
from prefect.input import RunInput
from prefect.runtime import flow_run

from execubench.devicefarm.booking import DOLLARS_PER_MINUTE, Booking, require_within
from execubench.devicefarm.campaign import Campaign
from execubench.errors import GateError
from execubench.tasks.stage import stage
from execubench.text import for_markdown

log = logging.getLogger(__name__)

APPROVAL_TIMEOUT_S = 12 * 3600
MAX_RUNS_SHOWN = 50


class Approval(RunInput):
    approve: bool = False


@stage("budget_gate")
def budget_gate(campaign: Campaign) -> float:
    booking = campaign.preview()
    if booking.runs:
        create_markdown_artifact(_table(booking, campaign), key="budget", description="The worst case")
    require_within(booking, campaign.ceiling)
    return booking.unsent_minutes


def ask_approval(minutes: float, rehearsal: bool) -> float:
    """A run from the UI waits for a person. At a terminal or on a schedule, setting the ceiling was the approval."""
    if _was_started_from_the_ui():
        question = Approval.with_initial_data(description=_cost(minutes, rehearsal), approve=False)
        log.warning("Waiting for approval. %s", _cost(minutes, rehearsal))
        try:
            answer = pause_flow_run(wait_for_input=question, timeout=APPROVAL_TIMEOUT_S, poll_interval=1)
        except FlowPauseTimeout:
            raise GateError("Nobody approved the paid run in time. Nothing was scheduled.") from None
        if not answer.approve:
            raise GateError("The paid run was refused. Nothing was scheduled.")
    return minutes


def _was_started_from_the_ui() -> bool:
    with get_client(sync_client=True) as client:
        root = client.read_flow_run(UUID(flow_run.get_root_flow_run_id()))
    return root.deployment_id is not None and not root.auto_scheduled


def _cost(minutes: float, rehearsal: bool) -> str:
    cost = f"At worst this uses **{minutes:,g} device minutes, ${minutes * DOLLARS_PER_MINUTE:,.2f}**."
    return cost + " It is a rehearsal, so nothing is paid." * rehearsal


def _table(booking: Booking, campaign: Campaign) -> str:
    ceiling = "no ceiling" if campaign.ceiling is None else f"a ceiling of {campaign.ceiling:,g}"
    head = _cost(booking.unsent_minutes, campaign.site.rehearsal)
    head += f" {booking.committed_minutes:,.1f} were used or reserved before, under {ceiling}."
    rows = [
        f"| {for_markdown(run.device)} | {len(run.claims)} | {run.timeout_minutes} | {run.state} |"
        for run in booking.runs[:MAX_RUNS_SHOWN]
    ]
    more = [f"\nAnd {len(booking.runs) - MAX_RUNS_SHOWN:,} more runs."] * (len(booking.runs) > MAX_RUNS_SHOWN)
    return "\n".join([head, "", "| Phone | Jobs | Timeout, minutes | State |", "|---|---|---|---|", *rows, *more])
