"""Lets paid work through only within its ceiling, and only with an operator's approval where there is one."""

import logging
import math
import secrets
from uuid import UUID

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.exceptions import FlowPauseTimeout
from prefect.flow_runs import pause_flow_run
from prefect.input import RunInput
from prefect.runtime import flow_run

from execubench.common.text import for_markdown
from execubench.devicefarm.budget.reservation import Reservation
from execubench.devicefarm.runs.campaign import NO_CEILING, Campaign, ReservedRuns
from execubench.devicefarm.runs.steps import LedgerSession
from execubench.devices.phones import price, usual_spelling
from execubench.errors import GateError
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.stage import stage

log = logging.getLogger(__name__)

APPROVAL_TIMEOUT_S = 12 * 3600
MAX_RUNS_SHOWN = 50


class Approval(RunInput):
    approve: bool = False


@stage("budget_gate")
def budget_gate(campaign: Campaign) -> None:
    _pass_gate(campaign)


@stage("reserve_minutes", remote=True, retries=0)
def reserve_minutes(campaign: Campaign, session: LedgerSession) -> ReservedRuns:
    """Show the worst case, have it approved, and reserve it in the ledger."""
    reservation = _pass_gate(campaign)  # Runs that were collected since the gate can have freed work.
    if reservation.runs:
        _show(reservation, campaign)
    if not _was_started_by_a_person_in_the_ui():  # At a terminal or on a schedule, the ceiling is the approval.
        return campaign.reserve(session, approved_minutes=math.inf)
    if reservation.unsent_minutes:
        _ask_approval(_cost(reservation.unsent_minutes, campaign))
    return campaign.reserve(session, approved_minutes=reservation.unsent_minutes)


def _pass_gate(campaign: Campaign) -> Reservation:
    try:
        return campaign.gate()
    except GateError:
        _show(campaign.preview(), campaign)
        raise


def _ask_approval(cost: str) -> None:
    log.warning("Waiting for approval: choose Resume, and switch on Approve. %s", cost.replace("**", ""))
    question = Approval.with_initial_data(description=cost, approve=False)
    # Prefect keeps an answer under its key, and would give it again to a flow run that is retried.
    key = f"approval-{secrets.token_hex(8)}"
    try:
        answer = pause_flow_run(wait_for_input=question, timeout=APPROVAL_TIMEOUT_S, poll_interval=1, key=key)
    except FlowPauseTimeout:
        raise GateError("Nobody approved the paid run in time. Nothing was scheduled.") from None
    if not answer.approve:
        raise GateError("The paid run was refused. Nothing was scheduled.")


def _was_started_by_a_person_in_the_ui() -> bool:
    with get_client(sync_client=True) as client:
        root = client.read_flow_run(UUID(flow_run.get_root_flow_run_id()))
    retried = root.run_count > 1
    return root.deployment_id is not None and (retried or not root.auto_scheduled)


def _cost(minutes: float, campaign: Campaign) -> str:
    cost = f"At worst this uses **{minutes:,g} device minutes, {price(minutes, campaign.is_metered)}**."
    return f"{cost} It is a rehearsal, so nothing is paid." if campaign.site.rehearsal else cost


def _show(reservation: Reservation, campaign: Campaign) -> None:
    cost = _cost(reservation.unsent_minutes, campaign)
    ceiling = "no ceiling" if campaign.ceiling in (None, NO_CEILING) else f"a ceiling of {campaign.ceiling:,g} minutes"
    lines = [
        f"{cost} {reservation.committed_minutes:,.1f} minutes were used or booked before. There is {ceiling}.",
        "",
        "| Phone | Jobs | Most minutes |",
        "|---|---|---|",
    ]
    for run in reservation.runs[:MAX_RUNS_SHOWN]:
        minutes = f"{run.reserved_minutes:,g}" if run.state == "reserved" else "booked before"
        lines.append(f"| {for_markdown(usual_spelling(run.device))} | {len(run.claims)} | {minutes} |")
    if len(reservation.runs) > MAX_RUNS_SHOWN:
        lines.append(f"\nAnd {len(reservation.runs) - MAX_RUNS_SHOWN:,} more runs.")
    if_reachable(create_markdown_artifact, "\n".join(lines), key="budget", description="The worst case")
