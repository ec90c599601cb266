"""Two builds against each other: what to compare, and a sweep's results."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AliasChoices, BeforeValidator, Field, WithJsonSchema, model_validator

from execubench.schemas.base import Count, Model, Positive, Record, Sha256, Text, require
from execubench.schemas.manifest import Results
from execubench.schemas.pairs import Order, Stage, TokenDifference
from execubench.schemas.plan import (
    Amount,
    BackendOptions,
    FarmSettings,
    Minutes,
    ModelEntry,
    NotSwitch,
    OneOrMore,
    Percentage,
    Share,
    ThreadCount,
    WorkloadEntry,
)
from execubench.schemas.profile import OperatorChange
from execubench.schemas.protocol import Protocol, Thresholds
from execubench.schemas.summary import Better, Estimate
from execubench.schemas.workload import Shape, Tensors

Verdict = Literal["faster", "slower", "unchanged", "undecided", "not_checked", "failed"]
GateVerdict = Literal["worse", "better", "unchanged", "undecided", "not_checked", "not_gated"]
GateName = Literal["time", "prefill", "decode", "memory", "file size", "accuracy", "outputs", "energy"]
TimeMargin = Annotated[float, Field(gt=0, lt=1), Percentage, NotSwitch]
Cosine = Annotated[float, Field(ge=-1, le=1), NotSwitch]
GATES: tuple[GateName, ...] = get_args(GateName)


def _gate_name(given: Any) -> Any:
    name = re.sub(r"[-_\s]+", " ", given.strip().lower()) if isinstance(given, str) else given
    return "file size" if name == "size" else name


def _plainly_a_share(given: Any) -> Any:
    """Someone who types 20 means 20%, and would get a margin that passes anything."""
    is_bare = isinstance(given, str) and re.fullmatch(r"0*[1-9][0-9]*(\.[0-9]*)?", given.strip())
    require(not is_bare, f"write it as {given}%, or as a share below 1")
    return given


Margin = Annotated[float, Field(ge=0), Percentage, BeforeValidator(_plainly_a_share), NotSwitch]
GateNames = Annotated[list[Annotated[GateName, BeforeValidator(_gate_name)]], OneOrMore]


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
    aar: Text | None = None
    threads: ThreadCount | None = None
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
    smoke: Margin = 0.1
    """The net loss on `smoke` that still passes. Rounding alone turns a few of its twenty rows."""
    outputs: Annotated[float, Field(ge=0), NotSwitch] | None = None
    """The largest difference of any element. It takes the place of the default cosine and agreement."""
    min_cosine: Cosine | None = None
    """Of each output with A's. By default 0.98, or 0.999 if both arms run the same file."""
    min_agreement: Share | None = None
    """Of labels, or of an LLM's likeliest tokens, with A's. By default 50%, or 80% if both arms run the same file."""
    perplexity: Margin = 0.1
    """Of an LLM, as a share of A's."""
    size: Margin | None = None
    """Of the model's files, as a share of A's. By default, any size passes."""
    energy: Margin = 0.1
    """For each token or execution, as a share of A's."""

    def of_stages(self, margin: float) -> dict[Stage, float]:
        return {"prefill": self.prefill or margin, "decode": self.decode or margin}


def _arm_schema(title: str) -> WithJsonSchema:
    """Give an arm's schema a title of its own. A form takes it from the definition, which both arms would share."""
    return WithJsonSchema(Arm.model_json_schema() | {"title": title})


class ComparedModel(ModelEntry):
    """A model of a sweep. What it sets takes the place of the plan's, but for `skip_gates`, which adds to them."""

    workloads: Annotated[list[WorkloadEntry], OneOrMore] | None = None
    data_dir: Text | None = None
    """A folder with its own rows."""
    min_cosine: Cosine | None = None
    skip_gates: GateNames = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _from_a_plain_entry(cls, data: Any) -> Any:
        return dict(data) if type(data) is ModelEntry else data

    @property
    def entry(self) -> ModelEntry:
        return ModelEntry(**{name: getattr(self, name) for name in ModelEntry.model_fields})


class ComparePlan(Record):
    a: Annotated[Arm, _arm_schema("A, the baseline")]
    b: Annotated[Arm, _arm_schema("B, the candidate")]
    models: Annotated[list[ComparedModel], Field(min_length=1), OneOrMore]
    devices: Annotated[list[Text], Field(min_length=1), OneOrMore] = Field(default=["host"])
    threads: ThreadCount | None = None
    """For an arm that names none."""
    engine: Text | None = None
    """For an arm that names none, and no runner or APK. By default, the device's if both arms can use it."""
    design: Order | None = None
    """By default turns, where the engines can take them and both arms fit in memory together."""
    margin: TimeMargin = 0.05
    """A smaller change in time counts as unchanged."""
    margins: Margins = Margins()
    skip_gates: GateNames = Field(default=[])
    """These are judged and shown, and decide nothing."""
    looks: Annotated[list[Amount], Field(min_length=1, max_length=10), OneOrMore] | None = None
    """After how many pairs of launches a verdict is tried. By default 4, 6, 8, 12, 24, and more if they are quick."""
    executions: Annotated[int, Field(ge=1, le=10_000), NotSwitch] | None = None
    """In each launch: a tensor model's turns, or an LLM's prefills. By default 10, or 100 for a tiny LLM."""
    prompt_tokens: Amount = 128
    steps: Amount = 64
    turn_steps: Annotated[int, Field(ge=4, le=1_000_000), NotSwitch] = 4
    """The decode steps of one turn. With as many as `steps`, a turn is a whole request."""
    workloads: Annotated[list[WorkloadEntry], OneOrMore] | None = Field(
        default=None, validation_alias=AliasChoices("workloads", "quality")
    )
    """What is scored once in each arm. By default `smoke` for an LLM, and nothing for another model."""
    rows: Amount | None = None
    """Of each such workload that sets none."""
    minutes: Minutes | None = None
    """Also run each arm flat out for so long, and gate its energy."""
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
        are_sound = all(a < b <= 400 and b % 2 == 0 for a, b in pairwise([2, *(self.looks or ())]))
        require(are_sound, "looks must be rising even numbers from 4 to 400")
        return self


class Ratio(Model):
    """B's figure over A's, with its interval."""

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
    gpu_memory_mib: float | None = None
    """The most that any launch had allocated through Vulkan."""
    file_bytes: Count | None = None
    settings: list[Text] = Field(default_factory=list)
    """Its environment variables and backend options."""
    error: Text | None = None
    tensors: Tensors | None = None
    shape: Shape | None = None


class OutputCloseness(Model):
    """One of B's outputs, with A's as its reference."""

    name: Text
    measures: dict[str, float]
    """By the names of tensor-fidelity's metrics."""
    size_varies: bool = False
    """Whether its size can depend on the inputs' values."""


class PassageCloseness(Model):
    """Two LLMs on the same passages."""

    passages: Positive
    a_perplexity: float
    b_perplexity: float
    perplexity: Ratio
    """B's over A's."""
    top1_agreement: float


class Outputs(Model):
    state: Literal["identical", "different", "varies", "not_comparable"]
    detail: Text | None = None
    largest_difference: float | None = None
    new_not_finite: bool | None = None
    """Whether B gives NaN or infinity where A does not. Null if that is not known."""
    first_difference: TokenDifference | None = None
    closeness: list[OutputCloseness] = Field(default_factory=list)
    """Where tensors differ. It is empty unless every output could be measured."""
    rows: Count | None = None
    """Those that tensors were compared on."""
    inputs: Tensors | None = None
    passages: PassageCloseness | None = None


class AccuracyChange(Model):
    name: Text
    a: float
    b: float
    texts_differ: Count
    change: Estimate
    workload: Text | None = None
    better: Better = "higher"
    unit: Text = "share"
    rows_worse: Count | None = None
    rows_left_out: Count = 0
    """Those that fit neither arm's window."""


class SustainedArm(Model):
    """One arm's sustained jobs."""

    share: float | None
    energies_mj: list[float]
    """For each token or execution, by job."""
    scope: Text | None
    reason: Text | None
    """Why there is no energy."""


class SustainedChange(Model):
    name: Text
    a: SustainedArm
    b: SustainedArm


class Lack(Model):
    """Something that a gate needs and does not have."""

    gate: GateName
    reason: Text
    next_step: Text | None = None
    fails_in_b: bool = False
    """B's job failed where A's did not, which is a regression."""


class Gate(Model):
    """The verdict on one thing that can regress."""

    name: Text
    verdict: GateVerdict
    margin: float | None
    finding: Text
    """Its figures, in words."""
    next_step: Text | None = None
    """For one that is undecided or not checked."""
    skipped: bool = False
    on_gpu: bool = False
    """For memory: whether it is that on the GPU, and not the process's."""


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
    """All that ran."""
    pairs_of: dict[str, Count] = Field(default_factory=dict)
    """Those that timed each stage, and that timed both (`time`), where a stage stopped early."""
    ratio: Ratio | None = None
    log_ratio_sd: float | None = None
    stages: dict[str, Ratio] = Field(default_factory=dict)
    """Prefill and decode, for an LLM."""
    design: Order | None = None
    gates: list[Gate] = Field(default_factory=list)
    a: ArmFigures | None = None
    b: ArmFigures | None = None
    memory: Literal["model", "process", "footprint"] | None = None
    """What `memory_mib` is: the growth since before loading, the peak RSS, or on a Mac the peak footprint."""
    outputs: Outputs | None = None
    accuracy: list[AccuracyChange] = Field(default_factory=list)
    sustained: list[SustainedChange] = Field(default_factory=list)
    same_files: bool = False
    """Whether both arms ran the same model."""
    unplanned: list[Lack] = Field(default_factory=list)
    """The work that was asked for and could become no job."""
    lacks: list[Lack] = Field(default_factory=list)
    """The jobs and rows that failed or are missing."""
    min_cosine: float | None = None
    """The model's own."""
    skip_gates: list[GateName] = Field(default_factory=list)
    operators: list[OperatorChange] = Field(default_factory=list)
    thresholds: Thresholds | None = None
    """By which its launches were flagged. Null stands for those of their own specs."""
    flagged_launches: Count = 0
    contended_launches: Count = 0
    stand_in: bool = False
    software_gpu: bool = False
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
    skip_gates: list[GateName] = Field(default_factory=list)
    grading: Positive = 1
    """The version of the grading rules."""
    models: Annotated[list[ComparisonRow], Field(min_length=1)]
