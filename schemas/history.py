"""Metrics across the runs of a store."""

from typing import Literal

from pydantic import AwareDatetime, Field

from execubench.schemas.base import Count, Model, Positive, Record, Text
from execubench.schemas.job import JobId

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
    points: list[Point]


class MetricHistory(Record):
    """``history.json``, and what `history --json` prints."""

    runs: list[JobId]
    series: list[Series]
