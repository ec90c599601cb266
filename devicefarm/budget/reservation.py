"""The gate: works out the missing runs, and reserves their worst case in the ledger, in one step."""

import math
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.cost import DOLLARS_PER_MINUTE
from execubench.devicefarm.budget.ledger import forget_ended_rehearsals, release_unwatched
from execubench.devicefarm.budget.sharding import new_runs, positions
from execubench.devicefarm.budget.work import PaidWork
from execubench.errors import ExecubenchError, GateError
from execubench.schemas.farm import Ledger, PaidRun


@dataclass(frozen=True)
class Reservation:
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


def work_out(
    ledger: Ledger, works: Sequence[PaidWork], site: Site, campaign: str | None, related: Set[str] = frozenset()
) -> Reservation:
    """Work out which runs are still needed, and which open ones already hold some of the work.

    ``related`` has the keys of the plan's work in other rounds, whose minutes count towards the same ceiling.
    A pull puts folders in the store before it closes their run, so with the ledger read first none is missed.
    """
    release_unwatched(ledger)
    if site.rehearsal:
        forget_ended_rehearsals(ledger, site.project_arn)
    keys = {work.key for work in works}
    claimed = defaultdict[tuple[str, int], set[int]](set)
    ours = [run for run in ledger.runs.values() if any(shard.work in keys for shard in run.claims)]
    attached = [run for run in ours if run.is_open]
    for shard in (shard for run in attached for shard in run.claims):
        claimed[shard.work, shard.replicate] |= positions(shard)
    missing = {
        work: {at for piece in work.pieces for at in piece} - claimed[work.key, work.replicate] - work.done()
        for work in works
    }
    all_keys = keys | related
    counted = [
        run
        for run in ledger.runs.values()
        if (campaign and run.campaign == campaign) or any(shard.work in all_keys for shard in run.claims)
    ]
    new = new_runs(missing, site.project_arn or "-", campaign)
    return Reservation(new, attached, sum(run.minutes for run in counted))


def checked_ceiling(ceiling: float | None) -> float | None:
    if ceiling is not None and not (math.isfinite(ceiling) and ceiling >= 0):
        raise ExecubenchError(f"--max-device-minutes must be a number of 0 or more, not {ceiling}.")
    return ceiling


def require_within(reservation: Reservation, ceiling: float | None) -> None:
    total = reservation.committed_minutes + reservation.new_minutes
    if not reservation.unsent_minutes or (checked_ceiling(ceiling) is not None and total <= (ceiling or 0)):
        return
    earlier = (
        f", on top of {reservation.committed_minutes:,.1f} used or reserved before"
        if reservation.committed_minutes
        else ""
    )
    limit = "No ceiling is set" if ceiling is None else f"The ceiling is {ceiling:,g}"
    dollars = reservation.new_minutes * DOLLARS_PER_MINUTE
    raise GateError(
        f"This can use {reservation.new_minutes:,g} paid device minutes (${dollars:,.2f})"
        f"{earlier}. {limit}. Allow it with --max-device-minutes {math.ceil(total)}, or make the plan smaller."
    )
