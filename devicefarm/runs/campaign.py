"""A plan's paid work: its worst case, the gate, and the reservation of its runs."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from execubench.compare.planning import PlannedComparison
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.cost import History
from execubench.devicefarm.budget.ledger import LedgerFile, forget_ended_rehearsals, release_unwatched
from execubench.devicefarm.budget.reservation import (
    PricedUnit,
    Reservation,
    new_runs,
    positions,
    priced,
    require_within,
)
from execubench.devicefarm.runs.campaign_models import CampaignModels
from execubench.devicefarm.runs.dispatch import CARRIER, Dispatcher
from execubench.devicefarm.runs.farm_run import Breaker, FarmRun
from execubench.devicefarm.runs.reconcile import is_in_doubt
from execubench.devicefarm.runs.steps import LedgerSession
from execubench.devicefarm.target import FarmTarget, farm_targets
from execubench.devices.phones import farm_phones
from execubench.engines.registry import named_engine
from execubench.environments import runtime_pins
from execubench.errors import GateError, UnavailableError
from execubench.plans.jobs import PaidJob
from execubench.schemas.farm import Ledger, PaidRun
from execubench.schemas.plan import FarmSettings, Plan
from execubench.store.base import Store, one_listing
from execubench.workloads.registry import recorded_name

log = logging.getLogger(__name__)

# A rehearsal costs nothing, so it needs no ceiling.
NO_CEILING = 1e12


@dataclass(frozen=True)
class ReservedRuns:
    reservation: Reservation
    runs: list[FarmRun]


@dataclass(frozen=True)
class Campaign:
    site: Site
    store: Store
    works: Sequence[PricedUnit]
    settings: FarmSettings
    ceiling: float | None
    carrier: Path = CARRIER
    device_arns: Mapping[str, str] = field(default_factory=dict)
    """For phones that need not be looked up in the catalogue."""
    related: frozenset[str] = frozenset()
    """The keys of the plan's work in other rounds. What that has used counts towards the ceiling."""
    models: CampaignModels | None = None

    @property
    def ledger_file(self) -> LedgerFile:
        return LedgerFile(self.store, self.site.rehearsal)

    @property
    def keys(self) -> set[str]:
        return {work.unit.key for work in self.works}

    @property
    def is_metered(self) -> bool:
        return self.settings.billing == "metered"

    def targets(self, name: str, plan: Plan) -> list[FarmTarget]:
        if self.models is None or named_engine(plan):
            return farm_targets(name, plan, self.site)
        targets = []
        for version in plan.runtimes or [runtime_pins().default]:
            own = plan.model_copy(update={"runtimes": [version] if plan.runtimes else []})
            found = farm_targets(name, own, self.site, self.models.default_engines(version))
            targets += [self.models.with_booked_engine(each, version) for each in found]
        return targets

    def of(self, units: Sequence[PaidJob | PlannedComparison], related: Set[str] = frozenset()) -> Self:
        """Return the campaign with another round's work. All rounds share the ceiling."""
        history = History(self.store)
        works = []
        with one_listing():
            for unit in units:
                assert isinstance(unit.target, FarmTarget)
                works.append(priced(unit, unit.target.phone, history))
        return replace(self, works=works, related=self.related | self.keys | related)

    def preview(self) -> Reservation:
        """Work out the runs that are needed. This calls nothing of AWS's, and writes nothing."""
        return self._needed(self.ledger_file.read())

    def preview_rounds(self, rounds: Sequence["Campaign"]) -> Reservation:
        """Work out the runs of several rounds. Each is reserved by itself, so no new run holds the work of two."""
        every = [each.preview() for each in rounds]
        attached = {run.name: run for each in every for run in each.attached}
        committed = max((each.committed_minutes for each in every), default=0)
        new = [run for each in every for run in each.new]
        return Reservation(new, [*attached.values()], committed, self.is_metered)

    def gate(self) -> Reservation:
        """Refuse work that is over its ceiling, or has no project, before any AWS call."""
        reservation = self.preview()
        blockers = (
            work.unit.target.blocker for work in self.works if isinstance(work.unit, PaidJob | PlannedComparison)
        )
        if reservation.new and (blocker := next(filter(None, blockers), None)):
            raise UnavailableError(blocker)
        require_within(reservation, self.ceiling)
        if reservation.runs:
            self.site.require_project()
        return reservation

    def needs_device_farm(self) -> bool:
        """Pass the gate, and say whether a run must be sent, waited for, or looked for."""
        return bool(self.gate().runs) or any(map(is_in_doubt, self.earlier_runs()))

    def cut_to_ceiling(self) -> Self:
        """Leave out work until the rest is within the ceiling. One model's work on one phone goes or stays whole."""
        ledger = self.ledger_file.read()
        left = (self.ceiling or 0) - self.preview().committed_minutes
        groups = defaultdict(list)
        for work in self.works:
            groups[work.phone, tuple(model.sha256 for model in work.models)].append(work)
        kept = []
        for works in groups.values():
            minutes = replace(self, works=works)._needed(ledger).new_minutes
            if not minutes or minutes <= left:
                kept += works
                left -= minutes
        return replace(self, works=kept, related=self.related | self.keys)

    def earlier_runs(self) -> list[PaidRun]:
        """Return the ledger's runs that hold any of this work."""
        return _holding(self.ledger_file.read(), self.keys)

    def reserve(self, session: LedgerSession, approved_minutes: float) -> ReservedRuns:
        """Reserve the missing runs in one step, if they are within the ceiling and within what was approved."""

        def add_runs(ledger: Ledger) -> Reservation:
            reservation = self._needed(ledger)
            require_within(reservation, self.ceiling)
            if reservation.unsent_minutes > approved_minutes:
                raise GateError("The worst case has grown since it was approved. Run again.")
            if self.models:
                self.models.record(ledger)
            ledger.runs.update({run.name: run for run in reservation.new})
            session.watch(ledger, (run.name for run in reservation.runs))
            return reservation

        reservation = self.ledger_file.update(add_runs)
        if reservation.attached:
            log.info("Attaching to %d runs that already hold some of this work", len(reservation.attached))
        works = {(work.unit.key, work.unit.replicate): work for work in self.works}
        steps = session.steps
        dispatcher = Dispatcher(
            steps.farm, works, reservation.runs, self.settings, self.carrier, dict(self.device_arns)
        )
        dispatcher.check()
        breaker = Breaker()
        runs = [FarmRun(run.name, steps, dispatcher, dispatcher.settings, breaker) for run in reservation.runs]
        return ReservedRuns(reservation, runs)

    def _needed(self, ledger: Ledger) -> Reservation:
        """Work out which runs are still needed, and which open ones already hold some of the work.

        A pull puts folders in the store before it closes their run, so with the ledger read first none is missed.
        """
        release_unwatched(ledger)
        if self.site.rehearsal:
            forget_ended_rehearsals(ledger, self.site.project_arn)
        attached = [run for run in _holding(ledger, self.keys) if run.is_open]
        claimed = defaultdict[tuple[str, int], set[int]](set)
        for shard in (shard for run in attached for shard in run.claims):
            claimed[shard.work, shard.replicate] |= positions(shard)
        missing = {}
        with one_listing():
            for work in self.works:
                taken = claimed[work.unit.key, work.unit.replicate] | work.unit.finished_rows(self.store)
                missing[work] = {at for piece in work.pieces for at in piece} - taken
        name = self.settings.campaign
        counted = {run.name: run for run in _holding(ledger, self.keys | self.related)}
        counted |= {run.name: run for run in ledger.runs.values() if name and run.campaign == name}
        new = new_runs(missing, self.site.project_arn or "-", name)
        return Reservation(new, attached, sum(run.minutes for run in counted.values()), self.is_metered)


@contextmanager
def open_campaign(
    work: Sequence[tuple[str, str]],
    settings: FarmSettings,
    ceiling: float | None,
    store: Store,
    rehearse_on: str | None,
) -> Iterator[Campaign]:
    """Yield a campaign that has no work yet. With ``rehearse_on``, that device plays its phones for the block.

    ``work`` has each paid device with the name of each workload there. Plans with no campaign name keep the models
    of those that ran the same workload on the same phone, since only they can hold the same work.
    """
    unnamed = {f"{recorded_name(name)} on {phone.spelling}" for device, name in work for phone in farm_phones(device)}
    names = [settings.campaign] if settings.campaign else sorted(unnamed)
    with ExitStack() as stack:
        site = Site.from_environment()
        if rehearse_on:
            from execubench.devicefarm.rehearsal.server import rehearsal

            site, _ = stack.enter_context(rehearsal(rehearse_on, [device for device, _ in work], store.root))
            ceiling = NO_CEILING if ceiling is None else ceiling
        models = CampaignModels(LedgerFile(store, site.rehearsal), names)
        yield Campaign(site, store, [], settings, ceiling, models=models)


def _holding(ledger: Ledger, keys: Set[str]) -> list[PaidRun]:
    return [run for run in ledger.runs.values() if any(shard.work in keys for shard in run.claims)]
