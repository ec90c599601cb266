"""The numbers of a run, and of a store's runs over time."""

from statistics import median
from typing import Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from execubench.schemas.base import Count, Model, Positive, Provenance, Record, Sha256, Text, require
from execubench.schemas.device import DeviceRecord
from execubench.schemas.grid import GridPosition, Precision
from execubench.schemas.job import JobId, ModelIdentity, RuntimeIdentity
from execubench.schemas.manifest import Results
from execubench.schemas.plan import Label, PlanLimits
from execubench.schemas.profile import CellProfile
from execubench.schemas.protocol import Thresholds
from execubench.schemas.workload import BucketKind, DatasetIdentity, Ineligible, Pace, Shape, Tensors, with_stored_shape

Better = Literal["higher", "lower", "neither"]
CellState = Literal["planned", "measured", "derived", "partial", "failed", "not_applicable", "not_run"]
Flag = Literal[
    "clock_disagreement",
    "not_cooled",
    "thermal_event",
    "clock_drop",
    "clock_capped",
    "degenerate",
    "contended",
    "compiled_shaders",
    "outputs_differ",
    "swapped",
]
MedianMethod = Literal["bootstrap_over_jobs", "order_statistics_over_jobs"]


class Interval(Model):
    """A 95% interval."""

    low: float
    high: float
    method: Literal["wilson", "bootstrap_over_rows", "bonett_price"] | MedianMethod

    def overlaps(self, other: "Interval") -> bool:
        return self.low <= other.high and other.low <= self.high

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        require(self.low <= self.high, "an interval's low end exceeds its high end")
        return self


class Estimate(Model):
    value: float | None
    reason: Text | None = None
    """Why the value is null."""
    n: Count
    interval: Interval | None = None

    @model_validator(mode="after")
    def _null_has_a_reason(self) -> Self:
        require((self.value is None) != (self.reason is None), "exactly the null values have a reason")
        require(self.value is None or self.n > 0, "a value needs at least one observation")
        require(self.value is not None or self.interval is None, "a null value has no interval")
        return self


class Metric(Estimate):
    statistic: Literal["median", "max", "mean"]
    unit: Text
    better: Better
    provenance: Provenance
    percentiles: dict[str, float | None] = Field(default_factory=dict)
    """Null where n is too small."""
    by_job: dict[str, float] = Field(default_factory=dict)
    """The same statistic within each job."""
    unflagged: Estimate | None = None
    """The view without flagged requests, where there are any."""
    scope: Text | None = None
    """Of energy: `battery`, `package`, or `rails-` with a hash of their names. Scopes are never compared."""
    source: Text | None = None

    @property
    def median_of_jobs(self) -> float | None:
        return median(self.by_job.values()) if self.by_job else None

    @property
    def best_value(self) -> float | None:
        """Its value, or where too few requests give none, the median of its jobs' own."""
        return self.median_of_jobs if self.value is None else self.value

    @model_validator(mode="after")
    def _value_fits_its_unit(self) -> Self:
        if self.value is not None:
            require(self.unit != "share" or 0 <= self.value <= 1, "a share lies between 0 and 1")
            require(self.unit not in ("ms", "tok/s", "tokens") or self.value >= 0, f"{self.unit} can't be negative")
        return self


class CellKey(Model):
    """Requests pool only if all of this is equal."""

    model_sha256: Sha256
    data_sha256: Sha256 | None = None
    """Of the .ptd file that holds the weights, if there is one."""
    method: Text | None = None
    """Of a file that holds several LLMs."""
    tokenizer_sha256: Sha256 | None
    chat_template_sha256: Sha256 | None
    device_id: Text
    workload: Text
    bucket: Text
    dataset_sha256: Sha256 | None
    method_sha256: Sha256
    protocol_sha256: Sha256
    runtime: RuntimeIdentity
    measurement_version: Count = 0


class SharedFrom(Model):
    """Where the scores of a cell come from that its own device did not measure."""

    cell: Text
    device: Text
    """The one that measured them."""
    fingerprint: Sha256
    """Of both devices."""
    audit_jobs: list[JobId]
    audited_rows: Positive
    """Rows of the workload that this device repeated, with the same replies."""


class Cell(GridPosition):
    id: Text
    bucket: Text | None = None
    state: CellState
    reason: Text | None = None
    kind: BucketKind | None = None
    max_tokens: Count | None = None
    key: CellKey | None = None
    dataset: DatasetIdentity | None = None
    rows_planned: Count = 0
    rows_finished: Count = 0
    ineligible: list[Ineligible] = Field(default_factory=list)
    jobs: list[JobId] = Field(default_factory=list)
    units: Count = 0
    days: Count = 0
    caveats: list[Text] = Field(default_factory=list)
    """What the engine can't vouch for."""
    thresholds: Thresholds | None = None
    """By which its requests were flagged and timed. Null stands for those of its jobs' own specs."""
    flags: dict[Flag, Count] = Field(default_factory=dict)
    left_out: dict[str, Count] = Field(default_factory=dict)
    """Requests that give no speed, counted by reason."""
    outputs: list[list[Sha256]] = Field(default_factory=list)
    """For a tensor cell, each set of output hashes that was seen. More than one means that they vary."""
    worst_rows: list[Text] = Field(default_factory=list)
    """Where the headline is an amount and lower is better: the rows with the most, in words."""
    headline: str | None = None
    """The metric to cite first."""
    metrics: dict[str, Metric] = Field(default_factory=dict)
    fingerprint: Sha256 | None = None
    """For the fingerprint workload. Null if the device did not compute the same each time."""
    shared_from: SharedFrom | None = None
    shape: Shape | None = None
    tensors: Tensors | None = None
    pace: Pace | None = None

    _read_older = model_validator(mode="before")(with_stored_shape)

    @model_validator(mode="after")
    def _state_is_explained(self) -> Self:
        require(self.state in ("planned", "measured") or self.reason, f"a cell that is {self.state} needs a reason")
        require(self.rows_finished <= self.rows_planned, "more rows finished than were planned")
        require(not self.metrics or (self.key and self.jobs), "numbers need a key and the jobs behind them")
        return self


Task = tuple[str, str | None, int | None, str | None]


def task_of(cell: Cell) -> Task:
    """Return what makes two scores comparable: the workload, its bucket, the cap and the data."""
    return cell.workload, cell.bucket, cell.max_tokens, cell.dataset.sha256 if cell.dataset else None


class Agreement(Model):
    """The same rows of one model on two devices or runtimes, or of a model and its reference."""

    a: Text
    b: Text
    """Cell ids."""
    metric: Text
    rows: Count
    texts_differ: Count
    verdicts_differ: Count
    difference: Estimate
    """b minus a."""


class BestThreads(Model):
    """Which thread count is fastest, among cells that differ in nothing else."""

    cells: list[Text]
    metric: Text
    best: Positive | None
    """Null if no count's interval lies beyond those of all the others."""
    candidates: list[Positive]
    """The count with the best median, and those that can't be told apart from it."""


class Source(Model):
    job_id: JobId
    manifest_sha256: Sha256


class Summary(Results):
    """``summary.json``"""

    analysis_sha256: Sha256
    """Of the code that graded and summarised."""
    grading: Positive = 1
    """The version of the grading rules."""
    median_method: MedianMethod = "bootstrap_over_jobs"
    """Of its medians' intervals. The default is version 0.1's, which is no longer computed."""
    precision: Precision | None = None
    label: Label | None = None
    title: Label | None = None
    device_names: dict[Text, Label] = Field(default_factory=dict)
    """By device id."""
    plan_limits: PlanLimits = PlanLimits()
    sources: list[Source]
    rejected: dict[JobId, Text]
    """Jobs of the grid that gave no usable raw folder, and why."""
    models: list[ModelIdentity]
    devices: list[DeviceRecord]
    cells: list[Cell]
    agreements: list[Agreement]
    best_threads: list[BestThreads] = Field(default_factory=list)
    against_references: list[Agreement] = Field(default_factory=list)
    """Each quality cell as b, with that of its model's reference as a."""
    on_common_rows: dict[Text, Metric] = Field(default_factory=dict)
    """By cell id, where the cells of one task ran different rows: the headline on those that all finished ones ran.

    It has no value for a cell that was cut short before it had run them all.
    """
    profiles: list[CellProfile] = Field(default_factory=list)


Change = Literal["better", "worse", "within_noise", "noise_unknown", "same_jobs"]


class Point(Model):
    run: JobId
    created: AwareDatetime
    label: Text | None
    executorch: Text
    model_sha256: Text
    value: float
    low: float | None
    high: float | None
    n: Count | None
    """Null if the run pooled earlier jobs. The value is then the median of its own jobs' values."""
    contended: bool = False
    """Whether it is a time that other processes disturbed."""
    change: Change | None = None
    """From the point before it: the last on the same runtime, if there is one."""
    before: float | None = None
    causes: list[Text] = Field(default_factory=list)
    """What else differs from that point."""


class Series(Model):
    model: Text
    device: Text
    workload: Text
    bucket: Text
    max_tokens: Count | None
    threads: Positive | None
    engine: Text
    metric: Text
    unit: Text
    shape: Shape | None = None
    tensors: Tensors | None = None
    points: list[Point]

    _read_older = model_validator(mode="before")(with_stored_shape)


class MetricHistory(Record):
    """``history.json``, and what `history --json` prints."""

    runs: list[JobId]
    series: list[Series]
