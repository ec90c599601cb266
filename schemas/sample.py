"""One reading of a device: a line of ``samples.jsonl``. The job's ``missing_sensors`` says why a value is absent."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from execubench.schemas.base import Celsius, Count, Model, Positive, Record, Text, require

Trigger = Literal["tick", "request_start", "request_end", "cooldown"]


class Clock(Model):
    domain: Text
    current_khz: Positive | None = None
    ceiling_khz: Positive | None = None
    hardware_max_khz: Positive | None = None


class SampleRecord(Record):
    t_ns: Count
    """On the harness's monotonic clock, from the start of the job."""
    trigger: Trigger
    rss_kib: Positive | None = None
    anon_kib: Count | None = None
    file_kib: Count | None = None
    swap_kib: Count | None = None
    hwm_kib: Positive | None = None
    pss_kib: Positive | None = None
    clocks: list[Clock] | None = None
    thermal_status: Annotated[int, Field(ge=0, le=6)] | None = None
    battery_c: Celsius | None = None
    skin_c: Celsius | None = None
    soc_c: Celsius | None = None
    raw: dict[str, str] | None = None
    """On a phone: the lines of each source that the values were read from."""

    @model_validator(mode="after")
    def _parts_fit_the_whole(self) -> Self:
        if self.rss_kib is not None:
            require((self.anon_kib or 0) + (self.file_kib or 0) <= self.rss_kib, "the parts of RSS exceed it")
            require(self.hwm_kib is None or self.hwm_kib >= self.rss_kib, "RSS exceeds its high-water mark")
        return self
