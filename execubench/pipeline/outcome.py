"""How a run went, job by job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from execubench.analysis.conclusion import Check, Wording, conclude
from execubench.analysis.ranking import ranking_of
from execubench.analysis.summarise import rejection
from execubench.errors import EvidenceError, ExecubenchError, failure_of
from execubench.report.answer import wide_rows
from execubench.report.names import as_shown
from execubench.report.tables import Table
from execubench.schemas.grid import Grid, GridJob, GridPosition, Limit
from execubench.schemas.summary import Cell, Metric, Summary
from execubench.store.base import Store
from execubench.store.raw import RawJob

WORDING = Wording(
    "Failed",
    "Every limit is met.",
    phrases=lambda checks: list(dict.fromkeys(f"{each.subject} {each.finding}" for each in checks)),
)


@dataclass(frozen=True)
class Outcome:
    grid: Grid
    store: Store
    device_minutes: float | None
    """Paid minutes, at worst. Stored results know neither these nor the used ones."""
    summary: Summary | None = None
    """None after a dry run."""
    used_minutes: float | None = 0
    shortfall: bool = False
    """Some paid run gave less than was ordered."""
    blockers: Sequence[str] = ()
    """After a dry run: what can't be had. The work that needs it was costed from an outline."""
    unshared_minutes: float | None = None
    """After a dry run with `share_quality`: the worst case if no phones can share their scores."""

    @property
    def is_rehearsal(self) -> bool:
        return any(job.device.startswith("rehearsal-") for job in self.grid.jobs)

    @property
    def results(self) -> Path | None:
        return self.store.results(self.grid.run_id) if self.summary else None

    @property
    def jobs(self) -> list[dict[str, Any]]:
        """The jobs that the plan asked for, and the work that could become no job."""
        asked = [self._job(job) for job in self.grid.jobs if job.origin != "earlier"]
        gaps = [gap.model_dump(exclude={"ineligible"}) | {"raw": None} for gap in self.grid.gaps]
        return asked + [gap for gap in gaps if gap["state"] != "not_run"]

    def error(self) -> ExecubenchError | None:
        """Return what went wrong, of the gravest kind that did."""
        if self.summary and (lost := rejection(self.summary, self.store)):
            return EvidenceError(str(lost)) if self.shortfall else lost
        cells = self.summary.cells if self.summary else []
        reasons = [job["reason"] for job in self.jobs if job["state"] == "failed"]
        reasons += [cell.reason for cell in cells if cell.state == "failed"]
        reasons += [gap.reason for gap in self.grid.gaps if gap.state == "not_run" and not self.grid.jobs]
        if reasons:
            return failure_of(reasons, evidence_lost=self.shortfall)
        checks = [*_contract_checks(cells), *(each for limit in self.grid.limits for each in _misses(limit, cells))]
        if self.summary and self.summary.plan_limits.enforce:
            checks += _plan_limits(self.summary)
        if self.grid.limits or (self.summary and self.summary.plan_limits.enforce):
            checks += _repeatability(cells)
        error = conclude(checks, WORDING).error
        if not error and self.summary and self.grid.gaps and not self.grid.jobs:
            return ExecubenchError(f"Nothing was measured. {self.grid.gaps[0].reason}")
        return error

    def as_json(self) -> dict[str, Any]:
        return {
            "results": str(self.results) if self.results else None,
            "jobs": self.jobs,
            "not_run": [gap.model_dump(exclude={"ineligible"}) for gap in self.grid.gaps if gap.state == "not_run"],
            "earlier_replicates": [
                str(self.store.raw(job.job_id)) for job in self.grid.jobs if job.origin == "earlier"
            ],
            "files": self._file_names(),
            "device_minutes": self.device_minutes,
            "used_device_minutes": self.used_minutes,
            "device_minutes_if_no_class_holds": self.unshared_minutes,
            "blockers": list(self.blockers),
            "ranking": self.ranking(),
        }

    def ranking(self) -> list[dict[str, Any]]:
        return wide_rows(as_shown(self.summary, self.store.file_names())) if self.summary else []

    def _file_names(self) -> dict[str, str]:
        buckets = {cell.bucket for cell in self.summary.cells} if self.summary else set()
        return {bucket: name for bucket, name in self.store.file_names().items() if bucket in buckets}

    def _job(self, job: GridJob) -> dict[str, Any]:
        is_planned = self.summary is None and job.origin == "new"
        folder = None if is_planned else self.store.raw(job.job_id)
        reason = None
        if self.summary:
            reason = self.summary.rejected.get(job.job_id)
            # A stored shard that was cut short counts for the rows that it finished.
            if not reason and folder and job.origin == "new":
                reason = RawJob(folder).job.failure
        if reason:
            state = "failed"
        elif job.origin == "cached":
            state = "cached"
        else:
            state = "planned" if is_planned else "measured"
        raw = str(folder) if folder and folder.exists() else None
        return job.model_dump(exclude={"origin"}) | {"state": state, "reason": reason, "raw": raw}


def _contract_checks(cells: Sequence[Cell]) -> Iterator[Check]:
    results = [(cell.bucket, cell.metrics["passed"].value) for cell in cells if "passed" in cell.metrics]
    if failed := ", ".join(str(name) for name, passed in results if passed not in (None, 1)):
        yield Check(
            "the engine", "contract", "failed", f"does not meet contract 1: {failed} failed. Don't cite its timings"
        )


def _repeatability(cells: Sequence[Cell]) -> Iterator[Check]:
    """A limit that was met says nothing of a device that gives other outputs the next time."""
    for cell in cells:
        if count := cell.flags.get("outputs_differ"):
            finding = f"gave other outputs for the same input, in {count} of its requests"
            yield Check(f"{cell.model} on {cell.device}", "outputs", "failed", finding)


def _plan_limits(summary: Summary) -> Iterator[Check]:
    """What was not measured misses its limit."""
    for entry in ranking_of(summary).entries:
        where = f"{entry.first.model} on {entry.first.device}"
        for each in entry.checks:
            finding = f"misses the limit on {each.what}"
            if each.figure is None:
                causes = (cell.reason for cell in entry.cells if cell.reason and each.what.startswith(cell.workload))
                finding += f", which was not measured{next((f': {why}' for why in causes), '')}".removesuffix(".")
            elif each.figure_meets_it:
                finding += ", with the rows that it did not run counted as wrong"
            yield Check(where, each.what, "passed" if each.is_met else "failed", finding)


def _misses(limit: Limit, cells: Sequence[Cell]) -> Iterator[Check]:
    for cell in cells:
        if any(getattr(cell, name) != getattr(limit, name) for name in GridPosition.model_fields):
            continue
        metric = cell.metrics.get(limit.metric)
        missed = partial(Check, f"{cell.model} on {cell.device}", limit.metric, "failed")
        bound = limit.at_least if limit.at_most is None else limit.at_most
        if metric is None or metric.value is None or cell.left_out or _lacks_rows(cell, metric):
            yield missed(f"has no {limit.metric} for some rows, so it can't be held to {bound:g}")
        elif limit.at_most is not None and metric.value > limit.at_most:
            yield missed(f"has a {limit.metric} of {metric.value:.3g}, over the limit of {bound:g}")
        elif limit.at_least is not None and metric.value < limit.at_least:
            yield missed(f"has a {limit.metric} of {metric.value:.6f}, under the limit of {limit.at_least}")


def _lacks_rows(cell: Cell, metric: Metric) -> bool:
    """Say whether a mean hides rows that were not run or could not be measured."""
    not_finite = cell.metrics.get("not_finite") if cell.tensors else None
    is_partly_scored = bool(cell.tensors) and metric.n < cell.rows_planned
    return cell.rows_finished < cell.rows_planned or is_partly_scored or bool(not_finite and not_finite.value)


COLUMNS = ("model", "device", "executorch", "workload", "replicate", "state", "reason")


def grid_table(outcome: Outcome) -> Table:
    listed = outcome.jobs + outcome.as_json()["not_run"]
    return Table("Grid", COLUMNS, [[str(job.get(name) or "") for name in COLUMNS] for job in listed])


def cost_lines(outcome: Outcome) -> list[str]:
    worst = f"Paid device minutes, at worst: {outcome.device_minutes:g}"
    if outcome.unshared_minutes is None:
        return [worst]
    return [f"{worst} with shared scores", f"With none shared: {outcome.unshared_minutes:g}"]
