"""One job: identify, stage, load, cool down, warm up, run the workloads, close."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter

from execubench import __version__
from execubench.common.hashing import sha256_files
from execubench.common.locations import source_files
from execubench.common.text import without_local_names
from execubench.devices.android.probe import require_64_bit
from execubench.devices.base import Device, DeviceError, NoMeterError, Staged, as_rehearsal
from execubench.devices.host import Host
from execubench.engines.base import Engine
from execubench.engines.registry import find_engine
from execubench.engines.requests import Generate, RunningEngine
from execubench.engines.tensors import keep_expected
from execubench.errors import ExecubenchError, in_words
from execubench.harness.conditions import ceiling_share, fastest_clock, state_caveats
from execubench.harness.measurement import is_mostly_contended
from execubench.harness.metering import metering
from execubench.harness.recorder import CooldownGate, RecordedSession, Recorder, Sampler
from execubench.models.files import ModelFiles
from execubench.schemas.base import Model
from execubench.schemas.job import FarmOrigin, JobRecord, JobSpec
from execubench.schemas.request import Placement
from execubench.schemas.workload import WorkloadSpec
from execubench.store.raw import ENERGY, JOB, PROBE, REQUESTS, SAMPLES, SERVER_LOG
from execubench.store.records import Journal, journal, write_record
from execubench.workloads.registry import find_workload

log = logging.getLogger(__name__)

WARMUP = Generate("Light that passes through a prism falls on the wall in a band of", max_tokens=16, ignore_eos=True)
# The code that measures, for a job's provenance. A test host has all of it.
SOURCES = tuple(
    f"{name}/**/*.py" for name in ("harness", "engines", "devices", "workloads", "models", "pte", "isolated/worker")
)
PROGRESS_EVERY_S = 15
# Loading, and warming up.
STEPS_BEFORE_ROWS = 2
NO_CACHE = "has no KV cache: each step runs the whole text again, so it decodes far slower than an export with one."
NO_CEILING = "The phone hides the ceiling of its fastest cores' clock, so clock_capped can't be raised."
IDLES_WARM = "The device idles over the cool-down's limits, so its heat is judged against its own idle readings."
NO_HEAT = "The phone gives no temperature and no thermal status, so heat is neither waited for nor flagged."


def _read_engine(value: Any) -> Engine:
    if isinstance(value, Engine):
        return value
    return TypeAdapter(find_engine(value["name"])).validate_python(value["settings"])


def _write_engine(engine: Engine, info: SerializationInfo) -> dict[str, Any]:
    mode: Literal["json", "python"] = "json" if info.mode_is_json() else "python"
    return {"name": engine.name, "settings": TypeAdapter(type(engine)).dump_python(engine, mode=mode)}


AnyEngine = Annotated[Engine, PlainValidator(_read_engine), PlainSerializer(_write_engine)]


class LaunchSetup(Model):
    files: ModelFiles
    engine: AnyEngine


def run_job(
    spec: JobSpec,
    folder: Path,
    files: ModelFiles,
    device: Device,
    engine: Engine,
    farm: FarmOrigin | None = None,
    times_cold_load: bool = True,
) -> JobRecord:
    """Fill a new raw folder, ready to be sealed. A failure of the model, engine or device is in the record."""
    job = Job(spec, folder, farm)
    for _ in job.steps(files, device, engine, times_cold_load=times_cold_load):
        pass
    return job.record


@cache
def sources_sha256() -> str:
    return sha256_files(source_files(SOURCES))


class FileWatch:
    """Notes the files that an engine stages, and tells whether any has been written to or replaced since."""

    def __init__(self, device: Device, files: ModelFiles, spec: JobSpec) -> None:
        self._device = device
        self._first = len(device.staged)
        self._on_device: list[Staged] | None = None
        self._host = Host()
        if files.tokenizer and spec.model.tokenizer_sha256:  # This machine reads it too, whatever the device.
            self._host.stage(files.tokenizer, spec.model.tokenizer_sha256)

    def note_staged(self) -> None:
        """Take note once the engine has started, before another job stages its own. A file's last place counts."""
        self._on_device = list({each.sha256: each for each in self._device.staged[self._first :]}.values())

    def changed_file(self) -> str | None:
        if self._on_device is None:
            self.note_staged()
        for device, files in ((self._host, self._host.staged), (self._device, self._on_device or [])):
            for file, stamp in zip(files, device.stamps([each.path for each in files]), strict=True):
                if stamp != file.stamp:
                    return PurePosixPath(file.path).name
        return None


class Job:
    def __init__(self, spec: JobSpec, folder: Path, farm: FarmOrigin | None) -> None:
        self.spec = spec
        self.farm = farm
        self.protocol_sha256 = spec.protocol_sha256
        self.in_turns = spec.workloads[0].is_in_turns
        self.sound_rows = 0
        self.folder = folder
        self.origin_ns = time.monotonic_ns()
        self.progress_at = time.monotonic()
        self.facts: dict[str, Any] = {
            "job_id": folder.name,
            "cache_key": spec.cache_key(),
            "execubench": __version__,
            "sources_sha256": sources_sha256(),
            "started": datetime.now(UTC),
            "farm": farm,
            "cooldowns": [],
            "rows_finished": 0,
            "spec": spec,
        }
        folder.mkdir(parents=True)
        self._write(state="running")

    def clock(self) -> int:
        return time.monotonic_ns() - self.origin_ns

    def steps(
        self, files: ModelFiles, device: Device, engine: Engine, is_second: bool = False, times_cold_load: bool = False
    ) -> Generator[None, None, None]:
        """Run the job, and pause after loading, after warming up and after each row. Closing this interrupts it.

        ``is_second`` says that another job is open on the device, and has prepared it.
        """
        with recording_the_end(self._close, device, "job"), ExitStack() as stack:
            requests = stack.enter_context(journal(self.folder / REQUESTS))
            samples = stack.enter_context(journal(self.folder / SAMPLES))
            self._identify(device)
            if not is_second:
                device.undo_leftovers()
                if self.spec.protocol.fixed_performance:
                    stack.enter_context(device.fixed_performance(lambda mode: self.facts.update(performance_mode=mode)))
            keep_expected(files, self.spec.workloads[0], self.folder)
            watch = FileWatch(device, files, self.spec)
            stack.enter_context(self._discarding_if_changed(watch))
            with engine.start(device, files, self.spec, self.folder / SERVER_LOG) as running:
                watch.note_staged()
                yield from self._measure(device, running, requests, samples)
            if times_cold_load and self.spec.workloads[0].is_timed:
                self._time_cold_load(files, device, engine)

    def _measure(self, device: Device, running: RunningEngine, requests: Journal, samples: Journal) -> Iterator[None]:
        with ExitStack() as stack:
            sensors = stack.enter_context(device.sensors(running.process))
            self.facts.update(runtime=running.runtime, load=running.load, caveats=list(running.caveats))
            self.facts.update(missing_sensors=sensors.missing, runner_sha256=running.runner_sha256)
            sampler = Sampler(sensors, samples, self.spec.protocol, self.clock)
            self._note_conditions(device, running, sampler)
            self._write(state="running")
            gate = CooldownGate(partial(sampler.take, "cooldown"), self.spec.protocol, self.clock)
            stack.enter_context(sampler.ticking())
            recorder = Recorder(
                running,
                sampler,
                requests,
                self.spec.protocol,
                self.clock,
                is_sustained=bool(self.spec.workloads[0].pace),
            )
            stack.callback(self._note_first_run, recorder)
            yield from self._pause(running)
            if self.spec.protocol.cooldown != "never":
                self._cool_down(gate)
            self._warm_up(recorder)
            yield from self._pause(running)
            for workload in self.spec.workloads:
                if workload.pace:
                    self._start_metering(stack, device, workload.pace.seconds, sampler)
                yield from self._run_workload(workload, recorder, gate)
            recorder.require_an_answer()
            self.facts["contended"] = is_mostly_contended(
                sampler.processor_times, recorder.spans, self.spec, self.spec.protocol
            )

    def _start_metering(self, stack: ExitStack, device: Device, seconds: float, sampler: Sampler) -> None:
        meter = metering(device, seconds, self.folder / ENERGY, sampler, self.clock, is_rented=bool(self.farm))
        try:
            self.facts["meter"] = stack.enter_context(meter)
        except NoMeterError as error:
            self.facts["missing_sensors"]["energy"] = str(error)
            log.info("The energy will be unknown, since %s.", error)
        self._write(state="running")

    def _time_cold_load(self, files: ModelFiles, device: Device, engine: Engine) -> None:
        """It has a launch of its own, and comes last, so that its failure costs nothing else."""
        try:
            cold_ms = engine.cold_load_ms(device, files, self.spec, self.folder / SERVER_LOG)
        except ExecubenchError as error:
            self.facts["missing_sensors"]["cold_load_ms"] = without_local_names(device.scrubbed(str(error))).rstrip(".")
        else:
            self.facts["load"] = self.facts["load"].model_copy(update={"cold_load_ms": cold_ms})

    @contextmanager
    def _discarding_if_changed(self, watch: FileWatch) -> Iterator[None]:
        """Check the files however the block ends, since a changed file can also be why it failed."""
        try:
            yield
        except BaseException:
            with suppress(DeviceError):  # What was finished on a device that has gone is kept.
                self._require_unchanged(watch)
            raise
        self._require_unchanged(watch)

    def _require_unchanged(self, watch: FileWatch) -> None:
        if name := watch.changed_file():
            self.facts.update(files_changed=True, rows_finished=0)
            self.sound_rows = 0
            raise ExecubenchError(
                f"{name} was changed, replaced or deleted while the job ran, so nothing that the job measured counts. "
                "Leave the file alone, and run again."
            )

    def _identify(self, device: Device) -> None:
        found = device.probe(self.folder / PROBE)
        is_rehearsal = self.farm and self.farm.rehearsal
        self.facts["device"] = as_rehearsal(found, self.spec.device_id) if is_rehearsal else found
        require_64_bit(found)
        if not self.farm and found.id != self.spec.device_id:
            raise ExecubenchError(f"The job was planned for {self.spec.device_id}, and this is {found.id}. Run again.")

    def _pause(self, running: RunningEngine) -> Iterator[None]:
        if self.in_turns and running.rest:
            running.rest()
        yield

    def _close(self, state: str, failure: str | None = None) -> None:
        if self.spec.part and state != "complete":
            # The rest of a part is run later, so rows that fell with the engine or the phone are left for then.
            self.facts["rows_finished"] = self.spec.whole_rows(self.sound_rows)
        self._write(state=state, failure=failure, ended=datetime.now(UTC))

    def _note_conditions(self, device: Device, running: RunningEngine, sampler: Sampler) -> None:
        """Record the state of the device, what a reader must know of it, and which flags can't be raised."""
        conditions = device.conditions(running.process.pid())
        self.facts["conditions"] = conditions
        if self.spec.model.kv_cache == "none" and not self.spec.is_tensor:
            self.facts["caveats"].append(f"{self.spec.model.name} {NO_CACHE}")
        self.facts["caveats"] += state_caveats(conditions, device.record)
        if not device.record.is_phone:
            return
        sample = sampler.take("cooldown")
        clock = fastest_clock(sample, conditions)
        if not (clock and clock.ceiling_khz):
            self.facts["missing_sensors"]["ceiling_khz"] = "scaling_max_freq can't be read"
            self.facts["caveats"].append(NO_CEILING)
        if {sample.thermal_status, sample.skin_c, sample.battery_c, sample.soc_c} == {None}:
            self.facts["caveats"].append(NO_HEAT)

    def _cool_down(self, gate: CooldownGate) -> None:
        knew_idle_state = gate.idle_sample is not None
        wait = gate.wait()
        self.facts["cooldowns"].append(wait)
        # Flags rest on these outcomes, so they are written now, in case the job is killed.
        if gate.idle_sample and not knew_idle_state:
            self.facts["idle_clock_share"] = ceiling_share(gate.idle_sample, self.facts["conditions"])
            if gate.idle:
                self.facts["caveats"].append(IDLES_WARM)
            self._write(state="running")
        elif wait.outcome == "timed_out":
            self._write(state="running")

    def _note_first_run(self, recorder: Recorder) -> None:
        self.facts["load"] = self.facts["load"].model_copy(update={"first_run_ms": recorder.first_run_ms})

    def _warm_up(self, recorder: Recorder) -> None:
        # A tensor request has warm-ups of its own, since its engine may start a process for it.
        asks = [] if self.spec.is_tensor else [WARMUP] * self.spec.protocol.warmups
        for number, ask in enumerate([*asks, *find_workload(self.spec.workloads[0].name).warmups(self.spec)]):
            record = recorder.send(ask, self._placement("warmup", "warmup", "warmup", str(number)))
            recorder.require_working_engine()
            if record.status not in ("ok", "overflow"):
                raise ExecubenchError(f"The model loaded, but its warm-up failed: {record.error}")

    def _run_workload(self, spec: WorkloadSpec, recorder: Recorder, gate: CooldownGate) -> Iterator[None]:
        workload = find_workload(spec.name)
        buckets = {bucket.name: bucket for bucket in spec.buckets}
        for number, row in enumerate(spec.rows, 1):
            if row.cool_first and self.spec.protocol.cooldown == "each":
                if recorder.engine.clear:  # Loading heats a phone too.
                    recorder.engine.clear()
                self._cool_down(gate)
            session = RecordedSession(recorder, self._placement("measure", spec.name, row.bucket, row.id))
            workload.converse(row, buckets[row.bucket], session)
            self.facts["rows_finished"] += 1
            self.sound_rows = self.sound_rows if recorder.is_failing else self.facts["rows_finished"]
            recorder.require_working_engine()
            if time.monotonic() - self.progress_at > PROGRESS_EVERY_S and not spec.pace:
                log.info("  %s: %d of %d rows", spec.name, number, len(spec.rows))
                self.progress_at = time.monotonic()
            yield from self._pause(recorder.engine)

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
            protocol_sha256=self.protocol_sha256,
        )

    def _write(self, **state: Any) -> None:
        self.record = JobRecord.model_validate(self.facts | state)
        write_record(self.folder / JOB, self.record)


class OutOfTime(KeyboardInterrupt):
    """Raised into a job that must end now, with the reason. The request under way is not recorded."""


@contextmanager
def recording_the_end(close: Callable[[str, str | None], object], device: Device, what: str) -> Iterator[None]:
    """Call ``close`` with the final state of the block's work, and with its failure.

    A failure of the model, the engine or the device is a result: the record says what it was. Anything else, Ctrl-C
    included, is recorded too and then raised again.
    """
    try:
        yield
    except Exception as error:
        close("failed", without_local_names(device.scrubbed(in_words(error))))
        if not isinstance(error, ExecubenchError):
            raise
    except BaseException as error:
        why = str(error) if isinstance(error, OutOfTime) else f"The {what} was interrupted."
        close("interrupted", f"{why} Finished requests are kept.")
        raise
    else:
        close("complete", None)
