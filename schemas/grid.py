"""Everything a run means to measure, written down before it starts."""

from typing import Literal

from pydantic import AwareDatetime, Field

from execubench.schemas.base import Model, Positive, Record, Text
from execubench.schemas.job import JobId
from execubench.schemas.workload import Ineligible


class Place(Model):
    """Where in the grid something stands, in the names that people use."""

    model: Text
    device: Text
    executorch: Text
    workload: Text


class GridJob(Place):
    job_id: JobId
    replicate: Positive
    origin: Literal["new", "cached", "earlier"]
    """To be measured; asked for and already in the store; or a further replicate in the store, which is pooled."""


class Gap(Place):
    """Work for which no job could be made."""

    state: Literal["not_applicable", "not_run", "failed"]
    reason: Text
    bucket: Text | None = None
    ineligible: list[Ineligible] = Field(default_factory=list)


class Grid(Record):
    """``grid.json``"""

    run_id: JobId
    created: AwareDatetime
    jobs: list[GridJob]
    gaps: list[Gap]
