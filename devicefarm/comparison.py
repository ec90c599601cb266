"""A comparison as paid work. Both arms have to share a unit, so it is never cut into parts."""

from collections.abc import Collection

from execubench.compare.planning import Planned, stored
from execubench.devicefarm.rates import RUN_START_S, arrival_seconds, launch_seconds, rates_for, row_seconds
from execubench.devicefarm.sharding import USABLE_S
from execubench.devicefarm.target import FarmTarget
from execubench.devicefarm.work import Work
from execubench.harness.order import Errand
from execubench.schemas.job import JobSpec
from execubench.store.local import Store


class ComparisonWork(Work):
    def __init__(self, planned: Planned, store: Store) -> None:
        assert isinstance(planned.target, FarmTarget)
        self.planned, self.store, self.phone = planned, store, planned.target.phone
        self.key, self.replicate = planned.spec.work_key(), planned.spec.replicate
        self.models = list({arm.launch.model.sha256: arm.launch.model for arm in planned.spec.arms}.values())

    @property
    def pieces(self) -> list[dict[int, float]]:
        """Time for every look, or as much as a job has if that covers the first."""
        arms, looks = self.planned.spec.arms, self.planned.spec.design.critical_t
        pair_s = sum(self._seconds(arm.launch) for arm in arms)
        once_s = sum(self._seconds(spec) for arm in arms for spec in arm.quality)
        room_s = USABLE_S - RUN_START_S - arrival_seconds(sum(model.bytes for model in self.models)) - 1
        return [{0: max(min(once_s + max(looks) * pair_s, room_s), once_s + min(looks) * pair_s)}]

    def done(self) -> set[int]:
        return {0} if self.replicate in stored(self.planned.spec, self.store) else set()

    def new_folder(self) -> str:
        return self.planned.new_folder()

    def errand(self, folder: str, positions: Collection[int]) -> Errand:
        return Errand(folder=folder, comparison=self.planned.spec, kits=list(self.planned.kits))

    def _seconds(self, spec: JobSpec) -> float:
        rates = rates_for(spec.model, self.phone, self.store)
        return launch_seconds(spec, rates) + sum(row_seconds(spec, spec.workloads[0], rates))
