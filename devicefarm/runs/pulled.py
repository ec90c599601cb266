"""What a reservation's runs brought into the store, once they have all ended."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from execubench.devicefarm.pull.evidence import NO_NOTE
from execubench.devicefarm.runs.farm_run import why_incomplete
from execubench.errors import EvidenceError, ExecubenchError
from execubench.plans.units import UnitResult, WorkUnit
from execubench.schemas.farm import PaidRun
from execubench.store.base import Store


@dataclass(frozen=True)
class PulledRuns:
    store: Store
    runs: Sequence[PaidRun] = ()
    faults: Mapping[str, str] = field(default_factory=dict)
    """By run name, why one of its steps failed."""

    @property
    def used_minutes(self) -> float:
        return sum(run.minutes for run in self.runs)

    @property
    def shortfall(self) -> bool:
        """Whether some run was paid for, and its evidence is not all there."""
        paid = [run for run in self.runs if run.state != "void"]
        return any(run.is_open or self._missing(run) or NO_NOTE in run.problems for run in paid)

    def errors(self) -> dict[str, ExecubenchError]:
        """Return the error of each folder that was ordered and is not in the store."""
        errors = {}
        for run in self.runs:
            kind = ExecubenchError if run.state == "void" else EvidenceError
            for folder in self._missing(run):
                errors[folder] = kind(self.faults.get(run.name) or why_incomplete(run))
        return errors

    def result_of(self, unit: WorkUnit) -> UnitResult | None:
        """Return what the runs gave for a unit of work. None if none of them held it."""
        for run in self.runs:
            for shard in run.claims:
                if shard.work == unit.key and shard.replicate == unit.replicate:
                    return UnitResult(shard.folder, self.errors().get(shard.folder))
        return None

    def _missing(self, run: PaidRun) -> list[str]:
        """List the folders that are not on this machine. The pull has fetched all that the store has."""
        return [shard.folder for shard in run.claims if not (self.store.root / shard.folder).exists()]
