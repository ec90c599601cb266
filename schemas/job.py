"""A job: what was asked for, and how it went."""

from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, BeforeValidator, Field, model_validator

from execubench.schemas.base import Count, Duration, Model, Positive, Record, Sha256, Text, digest, require
from execubench.schemas.device import DeviceRecord
from execubench.schemas.protocol import BASELINE, MEASUREMENT_VERSION, Procedure, Protocol
from execubench.schemas.workload import WorkloadSpec

JobId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,199}$")]
BackendOption = bool | int | str

# What a spec says about its work. Of a model only the bytes count.
NOT_IN_KEY: dict[str, Any] = {
    "model": {"name", "origin", "memory", "data_bytes", "keeps_state"},
    "workloads": {"__all__": {"buckets": {"__all__": {"not_applicable", "shape"}}}},
    "protocol": True,
    "replicate": True,
}
# Fields that the specs of release 0.1 and 0.2 get when they are read.
ADDED_SINCE: dict[str, Any] = {
    "measurement_version": True,
    "workloads": {"__all__": {"buckets": {"__all__": {"shape"}}}},
}


class MemoryPrediction(Model):
    """How far loading and running the model should grow a process, derived from its file."""

    peak_bytes: Positive | None
    lower_bound_bytes: Count
    terms: dict[str, Count]
    reason: Text | None
    """Why there is no peak."""


class ModelIdentity(Model):
    name: Text
    origin: Text
    sha256: Sha256
    bytes: Positive
    tokenizer_sha256: Sha256 | None
    chat_template_sha256: Sha256 | None
    window: Count
    """0 for a model that is no LLM."""
    data_sha256: Sha256 | None = None
    data_bytes: Count = 0
    backends: list[str]
    memory: MemoryPrediction | None = None
    kv_cache: Literal["own", "caller", "none"] = "own"
    """Who holds an LLM's KV cache."""
    keeps_state: bool | None = None
    """An LLM seems to have a state that only loading it again clears. This is for the budget."""
    method: Text | None = None
    """Of a file that holds several LLMs, the one that ran."""

    @property
    def is_off_cpu(self) -> bool:
        """Whether a backend other than XNNPACK runs some of it."""
        return any(each != "XnnpackBackend" for each in self.backends)

    @property
    def hashes(self) -> tuple[str | None, ...]:
        """Of its .pte and its .ptd, and then any method that tells it from the file's other LLMs."""
        return self.sha256, self.data_sha256, *filter(None, [self.method])


class RuntimeIdentity(Model):
    executorch: Text
    """`unknown` for a binary of which the plan does not say it."""
    executorch_declared: bool = False
    """The version is the plan's word, which the engine can't confirm."""
    torch: Text | None = None
    engine: Text
    engine_version: Text | None = None
    engine_sha256: Sha256
    """Of its native libraries, or of the user's runner or APK. execubench's own code is not in it."""
    threads: Positive | None = None
    """Null where the engine chooses and does not say."""
    threads_as_in_app: bool | None = None
    """In a spec: they are counted at the launch, as an app's library would."""
    timing_source: Annotated[str, Field(pattern=r"^[a-z_]{1,64}$")]
    """The engine's clock, such as `native_monotonic`."""
    cache_mode: Literal["conversation", "off"]
    environment: dict[str, str] | None = None
    """The variables that the plan gave the runner or the Python worker."""
    backend_options: dict[str, BackendOption] | None = None

    @property
    def settings(self) -> list[str]:
        """Its variables and backend options, as NAME=VALUE."""
        return [
            f"{name}={value}"
            for each in (self.environment, self.backend_options)
            for name, value in (each or {}).items()
        ]

    def __hash__(self) -> int:
        return hash(digest(self.model_dump(mode="json")))


class ShardOf(Model):
    """What a job is a part of, where work is shared among paid runs."""

    of: Sha256
    """The work key of the whole."""
    rows: dict[str, Count]
    """The whole's rows in each bucket."""


class AuditOf(Model):
    """That a job repeats a few rows of another device's work, to check that the two may share its scores."""

    of: Sha256
    """The work key of that work."""
    buckets: list[Text]
    """Those whose scores are shared."""


class JobSpec(Model):
    model: ModelIdentity
    device_id: Text
    """In Device Farm, the model and Android version that were ordered: the firmware shows only at the probe."""
    runtime: RuntimeIdentity
    protocol: Protocol
    workloads: Annotated[list[WorkloadSpec], Field(min_length=1)]
    replicate: Positive
    part: ShardOf | None = None
    audit: AuditOf | None = None
    measurement_version: Count = MEASUREMENT_VERSION
    """0 in a job of release 0.1 or 0.2, which declared none."""

    @property
    def protocol_sha256(self) -> str:
        return digest(self._protocol_values())

    def _protocol_values(self) -> dict[str, Any]:
        return self.protocol.differences(Procedure if self.measurement_version else Protocol)

    def work_key(self) -> str:
        """Return a hash of all that can change the job's raw files. It is equal for the replicates of a job.

        Every value counts but null, so a field that is added to a spec must default to null.
        """
        if self.measurement_version:
            values = self.model_dump(mode="json", exclude=NOT_IN_KEY, exclude_none=True)
        else:  # As such a job's stored key was made, which `validate` checks it against.
            model = self.model.model_copy(update={"name": "-", "origin": "-", "memory": None, "data_bytes": 0})
            first = self.model_copy(update={"model": model, "replicate": 1})
            values = first.model_dump(mode="json", exclude=ADDED_SINCE, exclude_defaults=True)
        return digest(values | {"protocol": self._protocol_values()})

    def whole_rows(self, count: int) -> int:
        """Return the most rows, up to ``count``, that leave no question with only some of its modes."""
        ids = [row.id for workload in self.workloads for row in workload.rows]
        while 0 < count < len(ids) and ids[count - 1] == ids[count]:
            count -= 1
        return count

    @property
    def is_tensor(self) -> bool:
        return self.workloads[0].is_tensor

    @property
    def workload_label(self) -> str:
        """As a grid has it."""
        return f"audit of {self.workloads[0].name}" if self.audit else self.workloads[0].name

    def cache_key(self) -> str:
        return f"{self.work_key()}-r{self.replicate}"


def _with_what_it_lacks(spec: Any) -> Any:
    """Complete an older release's stored spec with the values of its time, in place of today's defaults."""
    if isinstance(spec, dict) and isinstance(spec.get("protocol"), dict):
        return {"measurement_version": 0, **spec, "protocol": BASELINE | spec["protocol"]}
    return spec


StoredSpec = Annotated[JobSpec, BeforeValidator(_with_what_it_lacks)]


class Gpu(Model):
    """As Vulkan describes the one that the model runs on."""

    name: Text
    driver_version: Count
    """Each vendor packs it in a way of its own."""
    is_software: bool
    """Whether the CPU plays it."""


class Load(Model):
    load_ms: Duration | None
    """From opening the file until its method can run. Null where a runner does not say."""
    baseline_rss_kib: Positive | None
    """The engine's resident memory before it opened the tokenizer and the model."""
    baseline_footprint_kib: Positive | None = None
    """On macOS, its physical footprint at that time."""
    gpu: Gpu | None = None
    is_simulated: bool | None = None
    """Qualcomm's simulator played the NPU."""
    app_threads: Positive | None = None
    """On a phone, the count that the AAR's own classes would take for this model."""
    first_run_ms: Duration | None = None
    """The first execution of a method after the load. For an LLM, that is one token."""
    cold_load_ms: Duration | None = None
    """Of another launch, after the model's files were dropped from the page cache."""


class Meter(Model):
    """Where the readings of ``energy.jsonl`` come from."""

    source: Literal["rails", "battery", "rapl"]
    current_from: Text | None = None
    cells: Positive | None = None
    """Of the battery, in series."""
    wraps_uj: dict[str, Positive] | None = None
    """The value at which each counter starts again."""
    idle_ns: tuple[Count, Count] | None = None
    """When the device idled, with the model loaded."""


class Cooldown(Model):
    started_ns: Count
    waited_s: Duration
    outcome: Literal["cool", "idle", "timed_out", "no_sensor"]
    """`idle`: a little over a limit, and no longer cooling. `timed_out`: still warm when the wait was given up."""
    idle_sample_ns: Count | None = None
    """The time of the sample in which the device was found cool or idle."""


class Conditions(Model):
    """The state of the device once the model was loaded. What it does not tell is null."""

    allowed_cpus: list[Count] | None = None
    """Those that the engine may use."""
    clock_domains: list[Text] | None = None
    """Of those CPUs. Only their clocks count."""
    screen: Literal["on", "off"] | None = None
    power: Literal["external", "battery"] | None = None
    low_power_mode: bool | None = None
    sampled_by_commands: bool = False
    """Each reading started a shell on the phone, since adb passed no input to one that stays open."""


class PerformanceMode(Model):
    """Each clock domain's lowest and highest allowed kHz and its governor, around Android's fixed-performance mode."""

    before: list[str]
    during: list[str]
    after: list[str] | None = None
    """Null if the phone was out of reach by then."""


class FarmOrigin(Model):
    run: Text
    """The run's name in the ledger."""
    rehearsal: bool


class JobRecord(Record):
    """``job.json``"""

    job_id: JobId
    cache_key: Text
    execubench: Text
    sources_sha256: Sha256 | None = None
    """Of the Python source that measured it. Like `runner_sha256`, it is provenance, and in no key."""
    runner_sha256: Sha256 | None = None
    """Of the built-in engine's program."""
    state: Literal["running", "complete", "failed", "interrupted"]
    failure: Text | None = None
    started: AwareDatetime
    ended: AwareDatetime | None = None
    device: DeviceRecord | None = None
    farm: FarmOrigin | None = None
    runtime: RuntimeIdentity | None = None
    """As the running engine reported it."""
    caveats: list[Text] = Field(default_factory=list)
    """What the engine can't vouch for, and what about the device a reader must know."""
    load: Load | None = None
    meter: Meter | None = None
    performance_mode: PerformanceMode | None = None
    conditions: Conditions | None = None
    cooldowns: list[Cooldown] = Field(default_factory=list)
    idle_clock_share: Annotated[float, Field(gt=0)] | None = None
    """The ceiling of the fastest cores' clock when the device was first cool or idle, as a share of their top clock."""
    sensor_rules: Literal[1, 2] | None = None
    """No longer written. Release 0.2 wrote 2, and release 0.1 read a phone's sensor text differently."""
    missing_sensors: dict[str, Text] = Field(default_factory=dict)
    """For each reading that is null in the samples, why. Also for `energy` and `cold_load_ms`."""
    contended: bool = False
    """Other processes disturbed most of its requests, by the thresholds of its own spec."""
    files_changed: bool = False
    """Its model, tokenizer, inputs or runner changed while it ran, so none of its requests counts."""
    rows_finished: Count = 0
    """Rows run in the spec's order, so this many from the start were taken to their end."""
    spec: StoredSpec

    @property
    def device_label(self) -> str:
        """As a grid has it."""
        return "host" if self.device and self.device.kind == "host" and not self.farm else self.spec.device_id

    @property
    def whole_key(self) -> str:
        """The work key of the job, or of the whole that it is a part of."""
        return self.spec.part.of if self.spec.part else self.cache_key.rpartition("-r")[0]

    @property
    def needs_quiet(self) -> bool:
        """Whether it is for times, and worth measuring again if it was contended. A paid job never is, unasked."""
        return not self.farm and any(each.is_timed for each in self.spec.workloads)

    @model_validator(mode="after")
    def _state_is_possible(self) -> Self:
        planned = sum(len(workload.rows) for workload in self.spec.workloads)
        require(self.rows_finished <= planned, "more rows finished than were planned")
        require((self.ended is None) == (self.state == "running"), "a job has an end exactly when it is not running")
        require((self.failure is None) == (self.state in ("running", "complete")), "only a job cut short has a failure")
        require(not self.files_changed or self.state == "failed", "a job whose files changed has failed")
        if self.state == "complete":
            require(self.device and self.runtime and self.load, "a complete job needs its device, runtime and load")
            require(self.rows_finished == planned, "a complete job has finished every row")
        return self
