"""One comparison: both arms on one unit, in ABBA order, until a look gives a verdict."""

import secrets
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from execubench.compare.launches import Launch, launch_name, paired_times, quality_name, side_at
from execubench.compare.paired import decide
from execubench.compare.texts import first_difference, replies_of
from execubench.devices.base import Device
from execubench.errors import ExecubenchError, in_words
from execubench.harness.job import OutOfTime, run_job
from execubench.harness.order import Kit
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.comparison import SIDES, ComparisonRecord, ComparisonSpec, Side
from execubench.schemas.job import FarmOrigin, JobSpec
from execubench.store.raw import OUTPUTS, RawJob
from execubench.store.records import write_record
from execubench.store.seal import seal

RECORD = "comparison.json"


def run_comparison(
    spec: ComparisonSpec, folder: Path, kits: Sequence[Kit], device: Device, farm: FarmOrigin | None = None
) -> ComparisonRecord:
    """Fill a new folder, ready to be sealed. Failures are handled as by ``run_job``."""
    folder.mkdir(parents=True)
    comparison = _Comparison(spec, folder, dict(zip(SIDES, kits, strict=True)), device, farm)
    try:
        comparison.run()
    except ExecubenchError as error:
        return comparison.write("failed", device.scrubbed(str(error)))
    except Exception as error:
        comparison.write("failed", device.scrubbed(in_words(error)))
        raise
    except BaseException as error:
        comparison.write(
            "interrupted", str(error) if isinstance(error, OutOfTime) else "The comparison was interrupted."
        )
        raise
    return comparison.write("complete")


class _Comparison:
    def __init__(
        self, spec: ComparisonSpec, folder: Path, kits: dict[Side, Kit], device: Device, farm: FarmOrigin | None
    ) -> None:
        self.spec, self.folder, self.kits, self.device, self.farm = spec, folder, kits, device, farm
        self.arms, self.first = dict(zip(SIDES, spec.arms, strict=True)), secrets.choice(SIDES)
        self.launches: dict[Side, list[Launch]] = {side: [] for side in SIDES}
        self.facts: dict[str, Any] = {"id": folder.name, "started": datetime.now(UTC), "farm": farm, "spec": spec}
        self.write("running")

    def run(self) -> None:
        for pairs in range(1, max(self.spec.design.critical_t) + 1):
            # Both arms are tried even if the first fails: a model that only one can load is a finding.
            if any([self._launch(number).error for number in (2 * pairs - 2, 2 * pairs - 1)]):  # noqa: C419
                self.device.run("true")  # Raises if the device has gone, which is no arm's fault.
                return
            if pairs == 1:
                self._answer()
            if decide(paired_times(self.launches["a"], self.launches["b"]), self.spec.design).verdict != "undecided":
                return

    def write(self, state: str, failure: str | None = None) -> ComparisonRecord:
        record = ComparisonRecord.model_validate(
            {**self.facts, "first": self.first, "state": state, "failure": failure}
        )
        write_record(self.folder / RECORD, record)
        return record

    def _launch(self, number: int) -> Launch:
        side = side_at(number, self.first)
        raw = self._job(launch_name(number, side), self.arms[side].launch, side, keep_outputs=number < 2)
        self.launches[side].append(launch := Launch(raw))
        return launch

    def _answer(self) -> None:
        """Between the first two pairs, so that a job that runs out of time has its answers."""
        replies = []
        for side in SIDES:
            jobs = [self._job(quality_name(n, side), each, side) for n, each in enumerate(self.arms[side].quality)]
            replies.append(replies_of([self.launches[side][0].raw, *jobs]))
        if tokenizer := self.kits["a"].files.tokenizer:
            self.facts["first_difference"] = first_difference(replies[0], replies[1], Tokenizer(tokenizer))

    def _job(self, name: str, spec: JobSpec, side: Side, keep_outputs: bool = False) -> RawJob:
        folder, kit = self.folder / name, self.kits[side]
        try:
            run_job(spec, folder, kit.files, self.device, kit.engine, self.farm)
        finally:
            if folder.exists():
                if not keep_outputs:
                    shutil.rmtree(folder / OUTPUTS, ignore_errors=True)
                seal(folder)
        return RawJob(folder)
