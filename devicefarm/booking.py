"""The gate: works out the missing runs, and reserves their worst case in the ledger, in one step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from execubench.devicefarm.ledger import alter, release_unwatched, watched_runs
from execubench.devicefarm.sharding import new_runs, positions
from execubench.devicefarm.site import Site
from execubench.devicefarm.work import Work
from execubench.errors import ExecubenchError, GateError
from execubench.schemas.farm import Ledger, PaidRun

DOLLARS_PER_MINUTE = 0.17


@dataclass(frozen=True)
class Booking:
    new: list[PaidRun]
    attached: list[PaidRun]
    """Open runs that already hold some of the work."""
    committed_minutes: float
    """Used or reserved by earlier attempts at this work, and by the rest of its campaign."""

    @property
    def runs(self) -> list[PaidRun]:
        return self.attached + self.new

    @property
    def new_minutes(self) -> float:
        return sum(run.reserved_minutes for run in self.new)

    @property
    def unsent_minutes(self) -> float:
        """The most that going on can add to the bill."""
        return sum(run.reserved_minutes for run in self.runs if run.state == "reserved")


def work_out(ledger: Ledger, works: Sequence[Work], site: Site, campaign: str | None) -> Booking:
    """A pull puts folders in the store before it closes their run, so with the ledger read first none is missed."""
    release_unwatched(ledger)
    if site.rehearsal:
        _close_ended_rehearsals(ledger, site)
    keys, claimed = {work.key for work in works}, defaultdict[tuple[str, int], set[int]](set)
    ours = [run for run in ledger.runs.values() if any(claim.work in keys for claim in run.claims)]
    attached = [run for run in ours if run.is_open]
    for claim in (claim for run in attached for claim in run.claims):
        claimed[claim.work, claim.replicate] |= positions(claim)
    missing = {
        work: {at for piece in work.pieces for at in piece} - claimed[work.key, work.replicate] - work.done()
        for work in works
    }
    counted = {
        run.name: run for run in (*ours, *(r for r in ledger.runs.values() if campaign and r.campaign == campaign))
    }
    new = new_runs(missing, site.project_arn or "-", campaign)
    return Booking(new, attached, sum(run.minutes for run in counted.values()))


def checked_ceiling(ceiling: float | None) -> float | None:
    if ceiling is not None and not (math.isfinite(ceiling) and ceiling >= 0):
        raise ExecubenchError(f"--max-device-minutes must be a number of 0 or more, not {ceiling}.")
    return ceiling


def require_within(booking: Booking, ceiling: float | None) -> None:
    total = booking.committed_minutes + booking.new_minutes
    if not booking.unsent_minutes or (checked_ceiling(ceiling) is not None and total <= (ceiling or 0)):
        return
    earlier = (
        f", on top of {booking.committed_minutes:,.1f} used or reserved before" if booking.committed_minutes else ""
    )
    limit = "No ceiling is set" if ceiling is None else f"The ceiling is {ceiling:,g}"
    raise GateError(
        f"This can use {booking.new_minutes:,g} paid device minutes (${booking.new_minutes * DOLLARS_PER_MINUTE:,.2f})"
        f"{earlier}. {limit}. Allow it with --max-device-minutes {math.ceil(total)}, or make the plan smaller."
    )


def _close_ended_rehearsals(ledger: Ledger, site: Site) -> None:
    """A rehearsal's runs end with its server, and cost nothing. Each server has a project of its own."""
    watched = watched_runs(ledger)
    for run in list(ledger.runs.values()):
        if run.project_arn != site.project_arn and run.name not in watched:
            alter(ledger, run.name, state="void", sent=None)
