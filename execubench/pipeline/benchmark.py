"""A run from its plan to its outcome, apart from the measuring, which is the flow's.

Planning, a dry run, a refusal and an answer that is wholly in the store need nothing else, and so no Prefect server.
"""

import logging
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from execubench.analysis.precision import is_precise, is_timed
from execubench.analysis.summarise import rebuild
from execubench.errors import in_words
from execubench.models.locate import require_any_model
from execubench.options import Option
from execubench.pipeline.outcome import Outcome
from execubench.pipeline.steps import WITHOUT_PREFECT, campaign_for, in_campaign, step
from execubench.plans.assembly import PlanningSteps, assemble, tracks_of
from execubench.plans.grid import GridBuilder
from execubench.plans.jobs import JobGroup, PlannedJob
from execubench.plans.load import checked_plan
from execubench.plans.sharing import QualitySharing
from execubench.plans.units import UnitResult
from execubench.report.results import write_grid, write_results
from execubench.schemas.farm import PaidRun
from execubench.schemas.grid import Gap, Grid, GridPosition
from execubench.schemas.plan import Plan
from execubench.schemas.summary import Summary
from execubench.store.base import Store

if TYPE_CHECKING:
    from execubench.devicefarm.budget.reservation import Reservation
    from execubench.devicefarm.runs.campaign import Campaign
    from execubench.devicefarm.runs.farm_run import PulledRuns

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Round:
    """Jobs that can be measured with what is known.

    A plan has one round. With `share_quality` it has several: fingerprints, rows, audits, and the rows of any class
    that has split.
    """

    builder: GridBuilder
    campaign: "Campaign | None"
    """The paid jobs that are to be booked, if there are any."""


@dataclass(frozen=True)
class PlannedRun:
    plan: Plan
    store: Store
    data_dir: Path | None
    fresh: bool
    dry_run: bool
    rehearse_on: str | None
    first: GridBuilder
    sharing: QualitySharing
    campaign: "Campaign | None"
    """That of the first round. None if the plan names no phone in Device Farm."""

    def stored_outcome(self) -> Outcome | None:
        """Finish the run from the store alone. Return None if something must be measured, and the gate allows it."""
        if self.dry_run:
            return self.preview()
        run = Run(self)
        for each in run.rounds():
            if each.campaign and each.campaign.needs_device_farm():
                return None
            if any(job.entry.origin == "new" for job in run.begin(each)):
                return None
        summary = step(rebuild)(run.grid, self.store, self.data_dir)
        if run.further_jobs(summary):
            return None
        for number, job in enumerate(run.local_jobs, 1):
            log.info("[%d/%d] %s: cached", number, len(run.local_jobs), job.label)
            step(self.store.seal)(self.store.raw(job.entry.job_id))  # A shared store may have been out of reach.
        write_grid(run.grid, self.store)
        step(write_results)(summary, self.store)
        return run.outcome(summary)

    def first_round(self) -> Round:
        return Round(self.first, self.campaign if self.first.paid_jobs else None)

    def later_round(self, groups: Sequence[JobGroup], related: Set[str] = frozenset()) -> Round:
        builder = GridBuilder(self.first.plan, self.store, self.fresh, [])
        for group in groups:
            builder.add_group(group)
        jobs = builder.paid_jobs
        return Round(builder, self.campaign.of(jobs, related) if self.campaign and jobs else None)

    def worst_case(self, shared: bool = True) -> "Reservation | None":
        """Price every round: with scores shared wherever phones are not known to differ, or else with none shared."""
        return self._priced(self._expected_rounds(shared))

    def preview(self) -> Outcome:
        """Return the outcome of a dry run."""
        run = Run(self)
        rounds = self._expected_rounds(shared=True)
        worst = self._priced(rounds)
        for each in rounds:
            run.begin(each, worst.runs if worst else ())
        outcome = Outcome(run.grid, self.store, _minutes(worst), blockers=list(dict.fromkeys(self.first.blockers)))
        if self.sharing.groups:
            return replace(outcome, unshared_minutes=_minutes(self.worst_case(shared=False)))
        return outcome

    def _expected_rounds(self, shared: bool) -> list[Round]:
        later = self.sharing.decide(assume_agreement=True).groups if shared else self.sharing.groups
        return [self.first_round(), *([self.later_round(later)] if later else [])]

    def _priced(self, rounds: Sequence[Round]) -> "Reservation | None":
        paid = [each.campaign for each in rounds if each.campaign]
        return self.campaign.preview_rounds(paid) if self.campaign else None


def _minutes(worst: "Reservation | None") -> float:
    return worst.unsent_minutes if worst else 0


@contextmanager
def planned_run(
    plan: Plan,
    store: Store,
    data_dir: Path | None = None,
    fresh: bool = False,
    dry_run: bool = False,
    rehearse_on: str | None = None,
    steps: PlanningSteps = WITHOUT_PREFECT,
) -> Iterator[PlannedRun]:
    """Find a plan's devices, models and rows, and look its jobs up in the store. A rehearsal lasts for the block."""
    plan = checked_plan(plan)
    work = [(device, each.name) for _, track in tracks_of(plan) for device in track.devices for each in track.workloads]
    with campaign_for(plan, work, store, rehearse_on) as campaign:
        if not campaign:  # A campaign may know a name that the inventory has lost.
            require_any_model((entry.model for _, track in tracks_of(plan) for entry in track.models), store.root)
        first = assemble(plan, store, fresh, data_dir, in_campaign(steps, campaign), dry_run)
        sharing = QualitySharing(first.shareable, first.fingerprints, store, data_dir)
        campaign = campaign and campaign.of(first.paid_jobs, related=sharing.keys())
        yield PlannedRun(plan, store, data_dir, fresh, dry_run, rehearse_on, first, sharing, campaign)


@dataclass
class Run:
    """What a run's rounds have come to so far."""

    planned: PlannedRun
    local_jobs: list[PlannedJob] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """By job id, why a job can't be used."""
    worst_minutes: float = 0
    used_minutes: float = 0
    shortfall: bool = False
    _grid: Grid | None = None

    @property
    def grid(self) -> Grid:
        assert self._grid, "no round has begun"
        return self._grid

    def rounds(self) -> Iterator[Round]:
        """Yield each round once the one before it is in the store, until no new work is left. None is tried twice."""
        yield self.planned.first_round()
        tried = set[str]()
        gaps = dict[GridPosition, Gap]()
        decision = self.planned.sharing.decide()
        while groups := [group for group in decision.groups if group.key not in tried]:
            tried |= {group.key for group in groups}
            later = self.planned.later_round(groups, related=tried)
            if later.campaign:
                campaign = later.campaign.cut_to_ceiling()
                booked = {work.unit for work in campaign.works}
                for position in (job.group.position for job in later.builder.paid_jobs if job not in booked):
                    reason = f"Its rows do not fit under the ceiling. Raise {Option.MAX_DEVICE_MINUTES}, and run again."
                    gaps[position] = Gap(**dict(position), state="not_run", reason=reason)
                later = replace(later, campaign=campaign if booked else None)
            yield later
            decision = self.planned.sharing.decide()
        self._grid = self.grid.model_copy(update={"gaps": [*self.grid.gaps, *gaps.values(), *decision.waiting]})

    def begin(self, round: Round, reserved: Sequence[PaidRun] = ()) -> list[PlannedJob]:
        """Add a round's jobs to the grid, with the shards that were reserved for it. Return its local jobs."""
        grid, local = round.builder.finish(reserved)
        known = {job.job_id for job in self._grid.jobs} if self._grid else set()
        new = [job for job in grid.jobs if job.job_id not in known]
        self._grid = self._grid.model_copy(update={"jobs": [*self._grid.jobs, *new]}) if self._grid else grid
        self.local_jobs += local
        return local

    def further_jobs(self, summary: Summary) -> list[PlannedJob]:
        """Add the jobs that take each cell that is not yet as precise as the plan asks to its next look."""
        precision = self.grid.precision
        if precision is None:
            return []
        entries = {entry.job_id: entry for entry in self.grid.jobs}
        further = {}
        for cell in summary.cells:
            if not is_timed(cell) or cell.state != "measured" or is_precise(cell, precision):
                continue
            job = next((job for job in self.local_jobs if job.entry.job_id in cell.jobs), None)
            if job is None:
                continue
            # Jobs that failed count too, so that the limit holds whatever becomes of them.
            alike = (each.entry.job_id for each in self.local_jobs if each.key == job.key)
            attempts = {*cell.jobs, *alike} & entries.keys()
            goal = next((look for look in precision.looks if look > len(attempts)), 0)
            newest = max(entries[job_id].replicate for job_id in attempts)
            for number in range(newest + 1, newest + 1 + goal - len(attempts)):
                further[job.key, number] = job.as_replicate(number)
        jobs = sorted(further.values(), key=lambda job: job.replicate)
        self._grid = self.grid.model_copy(update={"jobs": [*self.grid.jobs, *(job.entry for job in jobs)]})
        self.local_jobs += jobs
        return jobs

    def add_result(self, job: PlannedJob, result: UnitResult) -> None:
        job_id = Path(result.folder).name
        if job_id != job.entry.job_id:  # Another worker's job answers for it.
            theirs = job.entry.model_copy(update={"job_id": job_id, "origin": "cached"})
            jobs = [theirs if each.job_id == job.entry.job_id else each for each in self.grid.jobs]
            self._grid = self.grid.model_copy(update={"jobs": jobs})
            write_grid(self.grid, self.planned.store)
        if result.error:
            self.problems[job_id] = in_words(result.error)

    def add_pulled(self, pulled: "PulledRuns", worst_minutes: float) -> None:
        self.worst_minutes += worst_minutes
        self.problems |= {folder.removeprefix("raw/"): str(error) for folder, error in pulled.errors().items()}
        self.used_minutes += pulled.used_minutes
        self.shortfall |= pulled.shortfall

    def outcome(self, summary: Summary) -> Outcome:
        return Outcome(self.grid, self.planned.store, self.worst_minutes, summary, self.used_minutes, self.shortfall)
