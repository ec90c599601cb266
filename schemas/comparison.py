"""Two builds against each other: what to compare, one comparison's record, and a sweep's results."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, WithJsonSchema, model_validator

from execubench.schemas.base import Count, Model, Positive, Record, Sha256, Text, digest, require
from execubench.schemas.job import FarmOrigin, JobId, JobSpec, StoredSpec
from execubench.schemas.manifest import Results
from execubench.schemas.plan import (
    Amount,
    BackendOptions,
    FarmSettings,
    ModelEntry,
    NotSwitch,
    OneOrMore,
    WorkloadEntry,
)
from execubench.schemas.profile import OperatorChange
from execubench.schemas.protocol import Protocol, Thresholds, TimingThresholds
from execubench.schemas.summary import Estimate
from execubench.schemas.workload import Tensors

Verdict = Literal["faster", "slower", "unchanged", "undecided", "failed"]
GateVerdict = Literal["worse", "better", "unchanged", "undecided", "not_gated"]
Side = Literal["a", "b"]
Order = Literal["turns", "launches"]
Stage = Literal["prefill", "decode"]
Margin = Annotated[float, Field(ge=0), NotSwitch]
TimeMargin = Annotated[float, Field(gt=0, lt=1), NotSwitch]
SIDES: tuple[Side, Side] = ("a", "b")


class Arm(Model):
    """What sets one side apart. What it leaves out is as in a plain run."""

    runtime: Text | None = None
    engine: Text | None = None
    runner: Text | None = None
    """llama_main, executor_runner, or a folder with both."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default={})
    """Environment variables for the runner."""
    options: BackendOptions = Field(default={})
    """A backend's, by BACKEND.OPTION."""
    apk: Text | None = None
    threads: Annotated[int, Field(ge=1, le=1024), NotSwitch] | None = None
    model: Text | None = None
    """Another export: a model, or a folder with files of the same names as the sweep's."""


class Margins(Model):
    """How much worse B may be, in all but its whole time."""

    prefill: TimeMargin | None = None
    """By default, that of the whole time."""
    decode: TimeMargin | None = None
    memory: Margin = 0.1
    """As a share of A's."""
    accuracy: Margin = 0.02
    """As a share of the rows: 0.02 is two points."""
    outputs: Margin | None = None
    """The largest difference of any element. By default, only a new NaN or infinity fails."""
    size: Margin | None = None
    """Of the model's files, as a share of A's. By default, any size passes."""

    def of_stages(self, margin: float) -> dict[Stage, float]:
        return {"prefill": self.prefill or margin, "decode": self.decode or margin}


def _arm_schema(title: str) -> WithJsonSchema:
    """Give an arm's schema a title of its own. A form takes it from the definition, which both arms would share."""
    return WithJsonSchema(Arm.model_json_schema() | {"title": title})


class ComparePlan(Record):
    a: Annotated[Arm, _arm_schema("A, the baseline")]
    b: Annotated[Arm, _arm_schema("B, the candidate")]
    models: Annotated[list[ModelEntry], Field(min_length=1), OneOrMore]
    devices: Annotated[list[Text], Field(min_length=1), OneOrMore] = Field(default=["host"])
    threads: Annotated[int, Field(ge=1, le=1024), NotSwitch] | None = None
    """For an arm that names none."""
    engine: Text | None = None
    """For an arm that names none, and no runner or APK. By default, builtin if both arms can use it."""
    design: Order | None = None
    """By default turns, where the engines can take them and both arms fit in memory together."""
    margin: TimeMargin = 0.05
    """A smaller change in time counts as unchanged."""
    margins: Margins = Margins()
    looks: Annotated[list[Amount], Field(min_length=1, max_length=10), OneOrMore] = Field(default=[4, 8, 12, 24])
    """After how many pairs of launches a verdict is tried."""
    executions: Annotated[int, Field(ge=1, le=10_000), NotSwitch] = 10
    """Of a tensor model, in each launch. In turns, also an LLM's requests."""
    prompt_tokens: Amount = 128
    steps: Amount = 64
    quality: Annotated[list[WorkloadEntry], OneOrMore] = Field(default=[WorkloadEntry(name="smoke")])
    """What an LLM answers once in each arm."""
    profile: bool = False
    """Also show which operators changed, from one more launch of each arm."""
    require_identical: bool = False
    """Count changed outputs as a regression."""
    reinstall: bool = False
    """Uninstall ExecuServe where one APK can't replace the other. That deletes the app's models and settings."""
    protocol: Protocol = Protocol()
    max_device_minutes: Annotated[float, Field(ge=0), NotSwitch] | None = None
    farm: FarmSettings = FarmSettings()

    @model_validator(mode="after")
    def _looks_are_whole_rounds(self) -> Self:
        rising = all(a < b for a, b in pairwise([2, *self.looks])) and self.looks[-1] <= 400
        require(rising and not any(look % 2 for look in self.looks), "looks must be rising even numbers from 4 to 400")
        return self


class Design(Model):
    """Fixed before the first launch."""

    margin: float
    comparisons: Positive
    """In the sweep. The error rate is shared among them, and among the looks."""
    critical_t: dict[Positive, float]
    """By the number of pairs at each look."""
    order: Order = "launches"
    stage_margins: dict[Stage, float] = Field(default_factory=dict)
    """For an LLM. Its stages share the error rate too."""


class ArmSpec(Model):
    launch: StoredSpec
    quality: list[StoredSpec] = Field(default_factory=list)
    profile: StoredSpec | None = None

    @property
    def jobs(self) -> list[JobSpec]:
        return [self.launch, *self.quality, *filter(None, [self.profile])]


class ComparisonSpec(Model):
    arms: tuple[ArmSpec, ArmSpec]
    design: Design
    replicate: Positive = 1
    labels: tuple[Text, Text] | None = None
    """What the plan that measured it called its arms."""

    def work_key(self) -> str:
        jobs = [[job.work_key() for job in arm.jobs] for arm in self.arms]
        timing = self.arms[0].launch.protocol.differences(TimingThresholds)
        return digest({"jobs": jobs, "design": self.design.model_dump(mode="json", exclude_none=True), **timing})

    def cache_key(self) -> str:
        return f"{self.work_key()}-r{self.replicate}"


class TokenDifference(Model):
    row: Text
    token: Count
    """From 0, as the model's tokenizer splits the replies."""
    characters: Count
    """How many the replies share."""


class ComparisonRecord(Record):
    """``comparison.json``. Each launch is a job in a folder beside it, named as in ``003-b``."""

    id: JobId
    state: Literal["running", "complete", "failed", "interrupted"]
    failure: Text | None = None
    """Of the comparison. That an arm can't run the model is a result."""
    failed_launch: Text | None = None
    """The launch whose transient failure ended the comparison."""
    started: AwareDatetime
    farm: FarmOrigin | None = None
    first: Side
    """Drawn at random. Pairs then alternate, as in ABBA."""
    first_difference: TokenDifference | None = None
    spec: ComparisonSpec


class Ratio(Model):
    """B's time over A's."""

    value: float
    low: float
    high: float


class ArmFigures(Model):
    runtime: Text
    launches: Count = 0
    median_ms: float | None = None
    """Over all its requests, whatever their launch."""
    load_ms: float | None = None
    memory_mib: float | None = None
    memory_range_mib: tuple[float, float] | None = None
    """The lowest and the highest of its launches."""
    file_bytes: Count | None = None
    settings: list[Text] = Field(default_factory=list)
    """Its environment variables and backend options."""
    error: Text | None = None
    tensors: Tensors | None = None


class OutputCloseness(Model):
    """One of B's outputs, with A's as its reference."""

    name: Text
    measures: dict[str, float]
    """By the names of tensor-fidelity's metrics."""


class Outputs(Model):
    state: Literal["identical", "different", "varies", "not_comparable"]
    detail: Text | None = None
    largest_difference: float | None = None
    new_not_finite: bool | None = None
    """Whether B gives NaN or infinity where A does not. Null if the tensors were not kept."""
    first_difference: TokenDifference | None = None
    closeness: list[OutputCloseness] = Field(default_factory=list)
    """Where tensors differ: of each that both arms kept."""


class AccuracyChange(Model):
    name: Text
    a: float
    b: float
    texts_differ: Count
    change: Estimate


class Gate(Model):
    """The verdict on one thing that can regress."""

    name: Text
    verdict: GateVerdict
    margin: float | None
    finding: Text
    """Its figures, in words."""


class ComparisonRow(Model):
    model: Text
    device: Text
    measured_as: Text | None = None
    """The model's name in the raw files, if that is another."""
    verdict: Verdict
    """On the whole time. `gates` has the others."""
    reason: Text | None = None
    fails_in: Literal["a", "b", "both"] | None = None
    """The arms that can't run the model. Null if it is no arm's fault that a row failed."""
    evidence_lost: bool = False
    """The row failed because its raw files are missing or were altered."""
    pairs: Count | None = None
    ratio: Ratio | None = None
    log_ratio_sd: float | None = None
    stages: dict[str, Ratio] = Field(default_factory=dict)
    """Prefill and decode, for an LLM."""
    design: Order | None = None
    gates: list[Gate] = Field(default_factory=list)
    a: ArmFigures | None = None
    b: ArmFigures | None = None
    memory: Literal["model", "process", "footprint"] | None = None
    """Whether `memory_mib` is the growth since before loading, the whole process's peak RSS, or on a Mac its
    peak physical footprint."""
    outputs: Outputs | None = None
    accuracy: list[AccuracyChange] = Field(default_factory=list)
    operators: list[OperatorChange] = Field(default_factory=list)
    thresholds: Thresholds | None = None
    """By which its launches were flagged. Null stands for those of their own specs."""
    flagged_launches: Count = 0
    contended_launches: Count = 0
    stand_in: bool = False
    folder: Text | None = None
    manifest_sha256: Sha256 | None = None


class ComparisonResults(Results):
    """``compare.json``"""

    a: Text
    b: Text
    paired: bool
    margin: float
    margins: Margins = Margins()
    require_identical: bool = False
    grading: Positive = 1
    """The version of the grading rules."""
    models: Annotated[list[ComparisonRow], Field(min_length=1)]
