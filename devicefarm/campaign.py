"""A plan's paid work, from its worst case to its evidence."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from execubench.devicefarm.booking import Booking, require_within, work_out
from execubench.devicefarm.dispatch import Dispatcher
from execubench.devicefarm.driver import Driver
from execubench.devicefarm.evidence import NO_NOTE
from execubench.devicefarm.ledger import LedgerBook
from execubench.devicefarm.reconcile import catch_up
from execubench.devicefarm.session import farm_session
from execubench.devicefarm.site import Site
from execubench.devicefarm.work import JobWork, Work
from execubench.errors import EvidenceError, ExecubenchError, GateError
from execubench.schemas.grid import GridJob
from execubench.schemas.plan import FarmSettings
from execubench.store.local import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Campaign:
    site: Site
    store: Store
    works: Sequence[Work]
    settings: FarmSettings
    ceiling: float | None

    def preview(self) -> Booking:
        """Calls nothing of AWS's, and writes nothing."""
        ledger = LedgerBook(self.store, self.site.rehearsal).read()
        return work_out(ledger, self.works, self.site, self.settings.campaign)

    @contextmanager
    def booked(
        self, approve: Callable[[Booking], float] | None = None, flow_run: str | None = None
    ) -> Iterator["Underway"]:
        """``approve`` gives the most minutes that may be added. Leaving the block stops what is still going."""
        require_within(preview := self.preview(), self.ceiling)
        if preview.runs:
            _ = self.site.project
        with farm_session(self.site, self.store, flow_run) as session:
            keys, ledger = {work.key for work in self.works}, session.steps.book.read()
            earlier = [run.name for run in ledger.runs.values() if any(claim.work in keys for claim in run.claims)]
            if catch_up(session, earlier, stop=False):
                require_within(preview := self.preview(), self.ceiling)
            allowed = approve(preview) if approve and preview.unsent_minutes else None

            def gate(booking: Booking) -> None:
                require_within(booking, self.ceiling)
                if approve and booking.unsent_minutes > (allowed or 0):
                    raise GateError("The worst case has grown since it was approved. Run again.")

            booking = session.book(self.works, self.settings.campaign, gate)
            if booking.attached:
                log.info("Attaching to %d runs that already hold some of this work", len(booking.attached))
            works = {(work.key, work.replicate): work for work in self.works}
            dispatcher = Dispatcher(session.steps.farm, works, booking.runs, self.settings)
            dispatcher.check()
            yield Underway(
                booking, Driver(session.steps, [run.name for run in booking.runs], dispatcher, self.settings)
            )


@dataclass(frozen=True)
class Underway:
    booking: Booking
    driver: Driver

    def await_folder(self, folder: str, between: Callable[[], None] = lambda: None) -> None:
        """Raises if the store does not get it."""
        (name,) = (run.name for run in self.booking.runs if any(claim.folder == folder for claim in run.claims))
        run, store = self.driver.wait_for(name, between), self.driver.steps.book.store
        store.fetch_folder(store.root / folder)
        if not (store.root / folder).exists():
            stopped = [f"The run was stopped: {run.stopped_because}."] if run.stopped_because else []
            why = self.driver.left.get(name) or " ".join([*stopped, *run.problems]) or "It was not delivered."
            raise (ExecubenchError if run.state == "void" else EvidenceError)(why)

    def require_contact(self) -> None:
        if self.driver.failure:
            raise self.driver.failure

    def shortfalls(self) -> list[str]:
        """Runs that were paid for, and whose evidence is not all there."""
        runs = map(self.driver.steps.book.read().runs.get, (run.name for run in self.booking.runs))
        root = self.driver.steps.book.store.root
        return [
            run.name
            for run in runs
            if run
            and run.state != "void"
            and (run.is_open or not all((root / c.folder).exists() for c in run.claims) or NO_NOTE in run.problems)
        ]

    def used_minutes(self) -> float:
        ledger = self.driver.steps.book.read()
        return sum(ledger.runs[run.name].minutes for run in self.booking.runs)


def grid_jobs(works: Sequence[JobWork], booking: Booking) -> list[GridJob]:
    """What the store has of these works, and what the booked runs will add."""
    wholes, asked = {work.key: work.whole for work in works}, {(work.key, work.replicate) for work in works}
    found = {
        job_id: (key, replicate, "cached" if (key, replicate) in asked else "earlier")
        for key, whole in wholes.items()
        for job_id, (replicate, _) in whole.parts().items()
    }
    for claim in (claim for run in booking.runs for claim in run.claims if claim.work in wholes):
        found[claim.folder.removeprefix("raw/")] = (claim.work, claim.replicate, "new")
    return [
        GridJob.model_validate({**dict(wholes[key].place), "job_id": job_id, "replicate": replicate, "origin": origin})
        for job_id, (key, replicate, origin) in found.items()
    ]
