"""One comparison as a test host knows it: its design, each arm's jobs, and its record."""

from typing import Literal

from pydantic import AwareDatetime, Field

from execubench.schemas.base import Count, Model, Positive, Record, Text, digest
from execubench.schemas.job import FarmOrigin, JobId, JobSpec, StoredSpec
from execubench.schemas.protocol import TimingThresholds

Side = Literal["a", "b"]
Order = Literal["turns", "launches"]
Stage = Literal["prefill", "decode"]
SIDES: tuple[Side, Side] = ("a", "b")
STAGES: tuple[Stage, ...] = ("prefill", "decode")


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
    last_due_look: Positive | None = None
    """Any later look is taken only if the launches have been quick."""


class ArmSpec(Model):
    launch: StoredSpec
    quality: list[StoredSpec] = Field(default_factory=list)
    outputs: StoredSpec | None = None
    """The job whose outputs are held against the other arm's."""
    profile: StoredSpec | None = None
    sustained: StoredSpec | None = None

    @property
    def jobs(self) -> list[JobSpec]:
        return [self.launch, *self.quality, *filter(None, [self.outputs, self.profile, self.sustained])]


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
