"""A plan's paid work: its worst case, and the reservation of its runs."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.devicefarm.budget.reservation import Reservation, require_within, work_out
from execubench.devicefarm.budget.work import PaidJob, PaidWork
from execubench.devicefarm.runs.breaker import Breaker
from execubench.devicefarm.runs.dispatch import CARRIER, Dispatcher
from execubench.devicefarm.runs.farm_run import FarmRun
from execubench.devicefarm.runs.session import LedgerSession
from execubench.errors import GateError
from execubench.schemas.grid import GridJob
from execubench.schemas.plan import FarmSettings
from execubench.store.base import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReservedRuns:
    reservation: Reservation
    runs: list[FarmRun]


@dataclass(frozen=True)
class Campaign:
    site: Site
    store: Store
    works: Sequence[PaidWork]
    settings: FarmSettings
    ceiling: float | None
    carrier: Path = CARRIER
    device_arns: Mapping[str, str] = field(default_factory=dict)
    """For phones that need not be looked up in the catalogue."""
    related: frozenset[str] = frozenset()
    """The keys of the plan's work in other rounds. What that has used counts towards the ceiling."""

    @property
    def ledger_file(self) -> LedgerFile:
        return LedgerFile(self.store, self.site.rehearsal)

    def preview(self) -> Reservation:
        """Work out the runs that are needed. This calls nothing of AWS's, and writes nothing."""
        return work_out(self.ledger_file.read(), self.works, self.site, self.settings.campaign, self.related)

    def cut_to_ceiling(self) -> "Campaign":
        """Leave out work until the rest is within the ceiling. One model's work on one phone goes or stays whole."""
        ledger = self.ledger_file.read()
        left = (self.ceiling or 0) - self.preview().committed_minutes
        groups = defaultdict(list)
        for work in self.works:
            groups[work.phone, tuple(model.sha256 for model in work.models)].append(work)
        kept = []
        for works in groups.values():
            minutes = work_out(ledger, works, self.site, self.settings.campaign).new_minutes
            if not minutes or minutes <= left:
                kept += works
                left -= minutes
        return replace(self, works=kept, related=self.related | {work.key for work in self.works})

    def earlier_runs(self) -> list[str]:
        """Return the names of the ledger's runs that hold any of this work."""
        keys = {work.key for work in self.works}
        runs = self.ledger_file.read().runs.values()
        return [run.name for run in runs if any(shard.work in keys for shard in run.claims)]

    def reserve(self, session: LedgerSession, approved_minutes: float) -> ReservedRuns:
        """Reserve the missing runs in the ledger, if they are within the ceiling and within what was approved."""

        def gate(reservation: Reservation) -> None:
            require_within(reservation, self.ceiling)
            if reservation.unsent_minutes > approved_minutes:
                raise GateError("The worst case has grown since it was approved. Run again.")

        reservation = session.reserve(self.works, self.settings.campaign, self.related, gate)
        if reservation.attached:
            log.info("Attaching to %d runs that already hold some of this work", len(reservation.attached))
        works = {(work.key, work.replicate): work for work in self.works}
        steps = session.steps
        dispatcher = Dispatcher(
            steps.farm, works, reservation.runs, self.settings, self.carrier, dict(self.device_arns)
        )
        dispatcher.check()
        breaker = Breaker()
        runs = [FarmRun(run.name, steps, dispatcher, self.settings, breaker) for run in reservation.runs]
        return ReservedRuns(reservation, runs)


def grid_jobs(works: Sequence[PaidJob], reservation: Reservation) -> list[GridJob]:
    """List what the store has of these works, and what the reserved runs will add."""
    jobs = {work.key: work.job for work in works}
    asked = {(work.key, work.replicate) for work in works}
    found = {
        job_id: (key, replicate, "cached" if (key, replicate) in asked else "earlier")
        for key, job in jobs.items()
        for job_id, (replicate, _) in job.shards().items()
    }
    for shard in (shard for run in reservation.runs for shard in run.claims if shard.work in jobs):
        found[shard.folder.removeprefix("raw/")] = (shard.work, shard.replicate, "new")
    return [
        GridJob.model_validate(
            {
                **dict(jobs[key].position),
                "job_id": job_id,
                "replicate": replicate,
                "origin": origin,
                "thresholds": jobs[key].spec.protocol.thresholds,
            }
        )
        for job_id, (key, replicate, origin) in found.items()
    ]
