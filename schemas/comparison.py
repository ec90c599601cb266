"""Two builds against each other: what to compare, one comparison's record, and a sweep's results."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from execubench.schemas.base import Count, Model, Positive, Record, Sha256, Text, digest, require
from execubench.schemas.job import FarmOrigin, JobId, JobSpec
from execubench.schemas.plan import Amount, FarmSettings, ModelEntry, NotSwitch, OneOrMore, WorkloadEntry
from execubench.schemas.protocol import Protocol
from execubench.schemas.summary import Estimate

Verdict = Literal["faster", "slower", "unchanged", "undecided", "failed"]
Side = Literal["a", "b"]
SIDES: tuple[Side, Side] = ("a", "b")


class Arm(Model):
    """What sets one side apart. What it leaves out is as in a plain run."""

    runtime: Text | None = None
    runner: Text | None = None
    """llama_main, executor_runner, or a folder with both."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default={})
    """Environment variables for the runner."""
    apk: Text | None = None
    threads: Annotated[int, Field(ge=1, le=1024), NotSwitch] | None = None
    model: Text | None = None
    """Another export: a model, or a folder with files of the same names as the sweep's."""


class ComparePlan(Record):
    a: Arm
    """The baseline."""
    b: Arm
    models: Annotated[list[ModelEntry], Field(min_length=1), OneOrMore]
    devices: Annotated[list[Text], Field(min_length=1), OneOrMore] = Field(default=["host"])
    threads: Annotated[int, Field(ge=1, le=1024), NotSwitch] | None = None
    """For an arm that names none."""
    margin: Annotated[float, Field(gt=0, lt=1), NotSwitch] = 0.05
    """A smaller change in time counts as unchanged."""
    looks: Annotated[list[Amount], Field(min_length=1, max_length=10), OneOrMore] = Field(default=[4, 8, 12, 24])
    """After how many pairs of launches a verdict is tried."""
    executions: Annotated[int, Field(ge=1, le=10_000), NotSwitch] = 10
    """Of a tensor model, in each launch."""
    prompt_tokens: Amount = 128
    steps: Amount = 64
    quality: Annotated[list[WorkloadEntry], OneOrMore] = Field(default=[WorkloadEntry(name="smoke")])
    """What an LLM answers once in each arm."""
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


class ArmSpec(Model):
    launch: JobSpec
    quality: list[JobSpec] = Field(default_factory=list)


class ComparisonSpec(Model):
    arms: tuple[ArmSpec, ArmSpec]
    design: Design
    replicate: Positive = 1

    def work_key(self) -> str:
        jobs = [[job.work_key() for job in (arm.launch, *arm.quality)] for arm in self.arms]
        return digest(_Key(jobs=jobs, design=self.design))


class _Key(Model):
    jobs: list[list[str]]
    design: Design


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
    error: Text | None = None


class Outputs(Model):
    state: Literal["identical", "different", "varies", "not_comparable"]
    detail: Text | None = None
    largest_difference: float | None = None
    first_difference: TokenDifference | None = None


class AccuracyChange(Model):
    name: Text
    a: float
    b: float
    texts_differ: Count
    change: Estimate


class ComparisonRow(Model):
    model: Text
    device: Text
    verdict: Verdict
    reason: Text | None = None
    pairs: Count | None = None
    ratio: Ratio | None = None
    log_ratio_sd: float | None = None
    stages: dict[str, Ratio] = Field(default_factory=dict)
    """Prefill and decode, for an LLM. They have no verdict."""
    a: ArmFigures | None = None
    b: ArmFigures | None = None
    memory: Literal["model", "process"] | None = None
    """Whether `memory_mib` is the growth since before loading, or the whole process's peak."""
    outputs: Outputs | None = None
    accuracy: list[AccuracyChange] = Field(default_factory=list)
    flagged_launches: Count = 0
    stand_in: bool = False
    folder: Text | None = None
    manifest_sha256: Sha256 | None = None


class ComparisonResults(Record):
    """``compare.json``"""

    run_id: JobId
    created: AwareDatetime
    a: Text
    b: Text
    paired: bool
    margin: float
    require_identical: bool = False
    models: list[ComparisonRow]
