"""How a run went, job by job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from execubench.analysis.rebuild import rejection
from execubench.errors import EvidenceError, ExecubenchError, GateError
from execubench.schemas.grid import Grid, GridJob
from execubench.schemas.summary import Summary
from execubench.store.local import Store
from execubench.store.raw import RawJob


@dataclass(frozen=True)
class Outcome:
    grid: Grid
    store: Store
    device_minutes: float
    """Paid minutes, at worst."""
    summary: Summary | None = None
    """None after a dry run."""
    used_minutes: float = 0
    shortfall: bool = False
    """Some paid run gave less than was ordered."""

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
        """What went wrong, of the gravest kind that did."""
        if self.summary and (lost := rejection(self.summary, self.store)):
            return EvidenceError(str(lost)) if self.shortfall else lost
        cells = self.summary.cells if self.summary else []
        reasons = [job["reason"] for job in self.jobs if job["state"] == "failed"]
        reasons += [cell.reason for cell in cells if cell.state == "failed"]
        reasons += [gap.reason for gap in self.grid.gaps if gap.state == "not_run" and not self.grid.jobs]
        if reasons:
            return (EvidenceError if self.shortfall else ExecubenchError)("\n".join(dict.fromkeys(reasons)))
        checks = [(cell.bucket, cell.metrics["passed"].value) for cell in cells if "passed" in cell.metrics]
        if failed := [str(name) for name, passed in checks if passed not in (None, 1)]:
            return GateError(
                f"The engine does not meet contract 1: {', '.join(failed)} failed. Don't cite its timings."
            )
        return None

    def as_json(self) -> dict[str, Any]:
        return {
            "results": str(self.results) if self.results else None,
            "jobs": self.jobs,
            "not_run": [gap.model_dump(exclude={"ineligible"}) for gap in self.grid.gaps if gap.state == "not_run"],
            "earlier_replicates": [
                str(self.store.raw(job.job_id)) for job in self.grid.jobs if job.origin == "earlier"
            ],
            "device_minutes": self.device_minutes,
            "used_device_minutes": self.used_minutes,
        }

    def _job(self, job: GridJob) -> dict[str, Any]:
        folder, reason = self.store.raw(job.job_id), None
        if self.summary:
            # A stored part that was cut short counts for the rows that it finished.
            reason = self.summary.rejected.get(job.job_id) or (
                RawJob(folder).job.failure if job.origin == "new" else None
            )
        state = (
            "failed" if reason else "cached" if job.origin == "cached" else "measured" if self.summary else "planned"
        )
        raw = str(folder) if folder.exists() else None
        return job.model_dump(exclude={"origin"}) | {"state": state, "reason": reason, "raw": raw}
