"""Everything a run means to measure, written down before it starts."""

from typing import Literal

from pydantic import AwareDatetime, Field

from execubench.schemas.base import Model, Positive, Record, Text
from execubench.schemas.job import JobId
from execubench.schemas.plan import Label, PlanLimits
from execubench.schemas.protocol import Thresholds
from execubench.schemas.workload import Ineligible


class GridPosition(Model):
    """Where in the grid something stands, in the names that people use."""

    model: Text
    device: Text
    executorch: Text
    workload: Text


class GridJob(GridPosition):
    job_id: JobId
    replicate: Positive
    origin: Literal["new", "cached", "earlier"]
    """To be measured; asked for and already in the store; or a further replicate in the store, which is pooled."""
    thresholds: Thresholds | None = None
    """By which this run judges the job. Null stands for those of the job's own spec."""

    @property
    def label(self) -> str:
        return f"{self.workload} of {self.model} on {self.device}, replicate {self.replicate}"


class Gap(GridPosition):
    """Work for which no job could be made."""

    state: Literal["not_applicable", "not_run", "failed"]
    reason: Text
    bucket: Text | None = None
    ineligible: list[Ineligible] = Field(default_factory=list)


class Limit(GridPosition):
    """The most or the least that a metric may be. It is no part of a job, so a cached job is held to a new limit."""

    metric: Text
    at_most: float | None = None
    at_least: float | None = None


class ReferenceLink(Model):
    """That one model of the grid is another's reference."""

    model: Text
    reference: Text


class Precision(Model):
    """That jobs were added until the intervals were narrow enough."""

    target: float
    """The most that either end of an interval may be from its value, as a share of that."""
    looks: list[Positive]
    """The numbers of jobs at which that was tested. The chance that an interval misses is shared among them."""


class Grid(Record):
    """``grid.json``"""

    run_id: JobId
    created: AwareDatetime
    jobs: list[GridJob]
    gaps: list[Gap]
    limits: list[Limit] = Field(default_factory=list)
    references: list[ReferenceLink] = Field(default_factory=list)
    precision: Precision | None = None
    label: Label | None = None
    title: Label | None = None
    device_names: dict[Text, Label] = Field(default_factory=dict)
    """By device id."""
    plan_limits: PlanLimits = PlanLimits()
    """For every model. `limits` are for one workload of one."""
