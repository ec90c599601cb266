"""Where a model's time goes."""

from typing import Annotated

from pydantic import Field

from execubench.schemas.base import Count, Duration, Model, Positive, Record, Text


class Layer(Model):
    """An operator with weights, inside a delegate."""

    kind: Text
    weights: list[Count]
    """Their shape."""


class ProgramInstruction(Model):
    """What a profile's event does not say about the instruction that it times."""

    name: Text
    """A kernel's, or a backend's."""
    output: str = ""
    layers: list[Layer] = Field(default_factory=list)


class ProfiledStage(Model):
    name: Text
    file: Annotated[str, Field(pattern=r"^profile[a-z-]*\.etdump$")]
    method: Text
    repetitions: Positive
    """The file holds the stage's calls so many times over."""


class ProfileRecord(Record):
    """``profile.json``"""

    stages: list[ProfiledStage]
    instructions: dict[str, list[ProgramInstruction]]
    """By method, in their order."""


class ProfileRow(Model):
    name: Text
    calls: Count
    ms: Duration
    share: float


class Profile(Model):
    """One stage. Each time is a mean over the stage's repetitions, without the fastest and the slowest."""

    stage: Text
    repetitions: Positive
    total_ms: Duration
    undelegated_share: float
    """Of the time in kernels that no delegate took."""
    operators: list[ProfileRow]
    shapes: list[ProfileRow]
    delegate_calls: list[ProfileRow]


class CellProfile(Profile):
    cell: Text


class OperatorChange(Model):
    stage: Text
    name: Text
    a_calls: Count
    b_calls: Count
    a_ms: Duration
    b_ms: Duration
