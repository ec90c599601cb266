"""Takes a plan's jobs into the store. With `share_quality` that takes rounds: fingerprints, rows, audits, and the
rows of any class that has split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from execubench.devicefarm.budget.work import PaidJob, paid_jobs
from execubench.devicefarm.runs.campaign import Campaign, grid_jobs
from execubench.errors import in_words
from execubench.flows.paid import carry_out, reserved
from execubench.flows.units import measure_all
from execubench.plans.grid import GridBuilder
from execubench.plans.jobs import JobPlan, PlannedJob
from execubench.plans.sharing import QualitySharing
from execubench.report.results import write_grid
from execubench.schemas.grid import Gap, Grid, GridJob, GridPosition
from execubench.store.base import Store
from execubench.tasks.budget import budget_gate
from execubench.tasks.progress import Progress
from execubench.tasks.run import show_as_cached

OVER_THE_CEILING = "Its rows do not fit under the ceiling. Raise --max-device-minutes, and run again."


@dataclass
class Rounds:
    """What the rounds so far have come to."""

    store: Store
    progress: Progress
    local: list[PlannedJob] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """By job id, why a job can't be used."""
    worst_minutes: float = 0
    used_minutes: float = 0
    shortfall: bool = False
    grid: Grid = field(init=False)
    _has_begun: bool = False

    def run(self, builder: GridBuilder, works: Sequence[PaidJob], campaign: Campaign) -> None:
        """Measure a builder's jobs. Of ``works``, only those of the campaign are booked."""
        self.worst_minutes += budget_gate(campaign)
        with reserved(campaign) as reserved_runs:
            paid = grid_jobs(works, reserved_runs.reservation)
            grid, local = builder.finish(paid)
            self._add(grid, len(local) + sum(job.origin != "earlier" for job in paid))
            # Local jobs come first, so that no upload competes with them.
            self._measure(local)
            for job in (job for job in paid if job.origin == "cached"):
                show_as_cached(job.label)
                self.progress.advance()
            pulled = carry_out(reserved_runs.runs, self.store, self.progress.advance)
        for folder, error in pulled.errors().items():
            self.problems[folder.removeprefix("raw/")] = str(error)
        self.used_minutes += pulled.used_minutes
        self.shortfall |= pulled.shortfall

    def run_further(self, jobs: Sequence[PlannedJob]) -> None:
        self._add(self.grid.model_copy(update={"jobs": [job.entry for job in jobs]}), len(jobs))
        self._measure(jobs)

    def run_shared(self, sharing: QualitySharing, first: GridBuilder, campaign: Campaign) -> None:
        """Run round after round, until the store allows no new work. No work is tried twice."""
        tried = set[str]()
        gaps = dict[GridPosition, Gap]()
        decision = sharing.decide()
        while plans := [plan for plan in decision.plans if plan.key not in tried]:
            tried |= {plan.key for plan in plans}
            related = campaign.related | {work.key for work in campaign.works}
            builder, works = round_of(plans, first)
            campaign = replace(campaign, works=works, related=related).cut_to_ceiling()
            for position in (work.job.position for work in works if work not in campaign.works):
                gaps[position] = Gap(**dict(position), state="not_run", reason=OVER_THE_CEILING)
            self.run(builder, works, campaign)
            decision = sharing.decide()
        self.grid = self.grid.model_copy(update={"gaps": [*self.grid.gaps, *gaps.values(), *decision.waiting]})
        write_grid(self.grid, self.store)

    def _add(self, grid: Grid, jobs: int) -> None:
        if self._has_begun:
            known = {job.job_id for job in self.grid.jobs}
            new = [job for job in grid.jobs if job.job_id not in known]
            self.grid = self.grid.model_copy(update={"jobs": [*self.grid.jobs, *new]})
        else:
            self.grid = grid
            self._has_begun = True
        self.progress.add(jobs)
        write_grid(self.grid, self.store)

    def _measure(self, jobs: Sequence[PlannedJob]) -> None:
        self.local += jobs
        for job, result in measure_all(jobs, self.store, self.progress):
            job_id = Path(result.folder).name
            if job_id != job.entry.job_id:
                self.grid = _answered_by(job_id, job.entry, self.grid)
                write_grid(self.grid, self.store)
            if result.error:
                self.problems[job_id] = in_words(result.error)


def round_of(plans: Sequence[JobPlan], first: GridBuilder) -> tuple[GridBuilder, list[PaidJob]]:
    """Return a builder with a later round's plans, and their paid work."""
    builder = GridBuilder(first.plan, first.store, first.fresh, [])
    for plan in plans:
        builder.add_plan(plan)
    return builder, paid_jobs(builder.job_plans, first.store, first.fresh)


def _answered_by(job_id: str, entry: GridJob, grid: Grid) -> Grid:
    """Return the grid with another worker's job in place of one of its own."""
    theirs = entry.model_copy(update={"job_id": job_id, "origin": "cached"})
    return grid.model_copy(update={"jobs": [theirs if job.job_id == entry.job_id else job for job in grid.jobs]})
