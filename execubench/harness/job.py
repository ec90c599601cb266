"""One job: identify, stage, load, cool down, warm up, run the workloads, close."""

import logging
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from execubench import __version__
from execubench.devices.android.record import require_64_bit
from execubench.devices.base import Device, as_rehearsal
from execubench.engines.base import Ask, Engine, ModelFiles
from execubench.errors import ExecubenchError, in_words
from execubench.harness.cooldown import cool_down
from execubench.harness.recorder import RecordedSession, Recorder
from execubench.harness.sampler import Sampler
from execubench.schemas.base import digest
from execubench.schemas.job import FarmOrigin, JobRecord, JobSpec
from execubench.schemas.request import Placement
from execubench.schemas.workload import WorkloadSpec
from execubench.store.raw import JOB, PROBE, REQUESTS, SAMPLES, SERVER_LOG
from execubench.store.records import Journal, journal, write_record
from execubench.workloads.registry import find_workload

log = logging.getLogger(__name__)

WARMUP = Ask("Light that passes through a prism falls on the wall in a band of", max_tokens=16, ignore_eos=True)
PROGRESS_EVERY_S = 15


class OutOfTime(KeyboardInterrupt):
    """Raised into a job that must end now, with the reason. The request under way is not recorded."""


def run_job(
    spec: JobSpec, folder: Path, files: ModelFiles, device: Device, engine: Engine, farm: FarmOrigin | None = None
) -> JobRecord:
    """Fill a new raw folder, ready to be sealed.

    A failure of the model, the engine or the device is a result: the record says what it was. Anything else, Ctrl-C
    included, is recorded too and then raised again.
    """
    folder.mkdir(parents=True)
    job = _Job(spec, folder, farm)
    try:
        with journal(folder / REQUESTS) as requests, journal(folder / SAMPLES) as samples:
            job.run(files, device, engine, requests, samples)
    except ExecubenchError as error:
        return job.close("failed", device.scrubbed(str(error)))
    except Exception as error:
        job.close("failed", device.scrubbed(in_words(error)))
        raise
    except BaseException as error:
        why = str(error) if isinstance(error, OutOfTime) else "The job was interrupted."
        job.close("interrupted", f"{why} Finished requests are kept.")
        raise
    return job.close("complete")


class _Job:
    def __init__(self, spec: JobSpec, folder: Path, farm: FarmOrigin | None) -> None:
        self.spec = spec
        self.farm = farm
        self.sound_rows = 0
        self.folder = folder
        self.origin_ns = time.monotonic_ns()
        self.progress_at = time.monotonic()
        self.facts: dict[str, Any] = {"started": datetime.now(UTC), "cooldowns": [], "rows_finished": 0}
        self._write(state="running")

    def clock(self) -> int:
        return time.monotonic_ns() - self.origin_ns

    def run(self, files: ModelFiles, device: Device, engine: Engine, requests: Journal, samples: Journal) -> None:
        found = device.probe(self.folder / PROBE)
        self.facts["device"] = as_rehearsal(found) if self.farm and self.farm.rehearsal else found
        require_64_bit(found)
        if not self.farm and found.id != self.spec.device_id:
            raise ExecubenchError(f"The job was planned for {self.spec.device_id}, and this is {found.id}. Run again.")
        device.undo_leftovers()
        with ExitStack() as stack:
            if self.spec.protocol.fixed_performance:
                stack.enter_context(device.fixed_performance(lambda mode: self.facts.update(performance_mode=mode)))
            running = stack.enter_context(engine.start(device, files, self.spec, self.folder / SERVER_LOG))
            sensors = stack.enter_context(device.sensors(running.process))
            self.facts.update(runtime=running.runtime, load=running.load, caveats=running.caveats)
            self.facts["missing_sensors"] = sensors.missing
            self._write(state="running")
            sampler = Sampler(sensors, samples, self.spec.protocol, self.clock)
            stack.enter_context(sampler.ticking())
            recorder = Recorder(running, sampler, requests, self.spec.protocol, self.clock)
            if self.spec.protocol.cooldown != "never":
                self._cool_down(sampler)
            self._warm_up(recorder)
            for workload in self.spec.workloads:
                self._run_workload(workload, recorder)
            recorder.require_an_answer()

    def close(self, state: str, failure: str | None = None) -> JobRecord:
        if self.spec.part and state != "complete":
            # The rest of a part is run later, so rows that fell with the engine or the phone are left for then.
            self.facts["rows_finished"] = self.spec.whole_rows(self.sound_rows)
        return self._write(state=state, failure=failure, ended=datetime.now(UTC))

    def _cool_down(self, sampler: Sampler) -> None:
        self.facts["cooldowns"].append(
            wait := cool_down(lambda: sampler.take("cooldown"), self.spec.protocol, self.clock)
        )
        if wait.outcome == "timed_out":  # A flag rests on it, even if the job is killed.
            self._write(state="running")

    def _warm_up(self, recorder: Recorder) -> None:
        # A tensor request has warm-ups of its own, since its engine may start a process for it.
        for number in range(0 if self.spec.is_tensor else self.spec.protocol.warmups):
            record = recorder.send(WARMUP, self._placement("warmup", "warmup", "warmup", str(number)))
            recorder.require_working_engine()
            if record.status not in ("ok", "overflow"):
                raise ExecubenchError(f"The model loaded, but its warm-up failed: {record.error}")

    def _run_workload(self, spec: WorkloadSpec, recorder: Recorder) -> None:
        workload, buckets = find_workload(spec.name), {bucket.name: bucket for bucket in spec.buckets}
        for number, row in enumerate(spec.rows, 1):
            if row.cool_first and self.spec.protocol.cooldown == "each":
                self._cool_down(recorder.sampler)
            session = RecordedSession(recorder, self._placement("measure", spec.name, row.bucket, row.id))
            workload.converse(row, buckets[row.bucket], session)
            self.facts["rows_finished"] += 1
            self.sound_rows = self.sound_rows if recorder.is_failing else self.facts["rows_finished"]
            recorder.require_working_engine()
            if time.monotonic() - self.progress_at > PROGRESS_EVERY_S:
                log.info("  %s: %d of %d rows", spec.name, number, len(spec.rows))
                self.progress_at = time.monotonic()

    def _placement(self, phase: Literal["warmup", "measure"], workload: str, bucket: str, row: str) -> Placement:
        return Placement(
            job_id=self.folder.name,
            phase=phase,
            workload=workload,
            bucket=bucket,
            row=row,
            step=0,
            model_sha256=self.spec.model.sha256,
            runtime=self.facts["runtime"],
            protocol_sha256=digest(self.spec.protocol),
        )

    def _write(self, **state: Any) -> JobRecord:
        identity = {"job_id": self.folder.name, "cache_key": self.spec.cache_key(), "execubench": __version__}
        record = JobRecord.model_validate({**identity, "spec": self.spec, "farm": self.farm, **self.facts, **state})
        write_record(self.folder / JOB, record)
        return record
