"""A device's readings, in ``samples.jsonl`` and ``energy.jsonl``. A job's ``missing_sensors`` explains gaps."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from execubench.schemas.base import Celsius, Count, Model, Positive, Record, Text, require

Trigger = Literal["tick", "request_start", "request_end", "cooldown"]
ThermalStatus = Annotated[int, Field(ge=0, le=6)]


class Clock(Model):
    domain: Text
    current_khz: Positive | None = None
    ceiling_khz: Positive | None = None
    hardware_max_khz: Positive | None = None


@dataclass(frozen=True)
class Sensor:
    """Marks a field of a sample as a sensor's reading. Its type gives its column and its bounds."""

    metric: str | None = None
    """The name of its highest value over a request, if that is reported."""
    unit: str = ""
    per_unit: int = 1
    """How many of the reading's own units make one of the metric's."""


class SampleRecord(Record):
    t_ns: Count
    """On the harness's monotonic clock, from the start of the job."""
    trigger: Trigger
    # The table of sensors. A new one is a line here, and a reading from a device that has it.
    rss_kib: Annotated[Positive | None, Sensor("rss_mib", "MiB", 1024)] = None
    anon_kib: Annotated[Count | None, Sensor("anon_mib", "MiB", 1024)] = None
    file_kib: Annotated[Count | None, Sensor("file_mib", "MiB", 1024)] = None
    swap_kib: Annotated[Count | None, Sensor("swap_mib", "MiB", 1024)] = None
    hwm_kib: Annotated[Positive | None, Sensor()] = None
    pss_kib: Annotated[Positive | None, Sensor("pss_mib", "MiB", 1024)] = None
    footprint_kib: Annotated[Positive | None, Sensor()] = None
    """macOS's physical footprint. Unlike RSS, it counts Metal's memory, and no clean mapped file."""
    peak_footprint_kib: Annotated[Positive | None, Sensor()] = None
    """The highest since the process started."""
    soc_c: Annotated[Celsius | None, Sensor("soc_c", "C")] = None
    skin_c: Annotated[Celsius | None, Sensor("skin_c", "C")] = None
    battery_c: Annotated[Celsius | None, Sensor("battery_c", "C")] = None
    thermal_status: Annotated[ThermalStatus | None, Sensor("thermal_status", "level")] = None
    engine_run_ms: Annotated[Count | None, Sensor()] = None
    """Since it started, over all its threads. This and the next three are not read at ticks."""
    engine_wait_ms: Annotated[Count | None, Sensor()] = None
    """The time that its threads were ready to run, and had no core."""
    busy_ms: Annotated[Count | None, Sensor()] = None
    """Of all cores since the system started, less the time of the harness or of its shells."""
    cores: Annotated[Positive | None, Sensor()] = None
    clocks: list[Clock] | None = None
    raw: dict[str, str] | None = None
    """On a phone: the lines of each source that the values were read from."""

    @model_validator(mode="after")
    def _parts_fit_the_whole(self) -> Self:
        if self.rss_kib is not None:
            require((self.anon_kib or 0) + (self.file_kib or 0) <= self.rss_kib, "the parts of RSS exceed it")
            require(self.hwm_kib is None or self.hwm_kib >= self.rss_kib, "RSS exceeds its high-water mark")
        return self


class EnergyReading(Record):
    """Those of a phone's rails stand last in their file, since they come from a trace."""

    t_ns: Count
    counters_uj: dict[str, Count] | None = None
    """Of each rail or processor package, since some earlier time."""
    current: int | None = None
    """The battery's, in whatever unit and sign the phone gives it."""
    voltage_mv: Positive | None = None
    charge_uah: Positive | None = None
    level: Annotated[float, Field(gt=0, le=1)] | None = None
    is_powered: bool | None = None
    is_frozen: bool | None = None
    """The battery service repeats its last values."""
    screen: Literal["on", "off"] | None = None


SENSORS = {
    name: mark
    for name, field in SampleRecord.model_fields.items()
    for mark in field.metadata
    if isinstance(mark, Sensor)
}


class Bounds(NamedTuple):
    is_integer: bool
    low: float
    high: float


def number_fields(model: type[Model]) -> dict[str, Bounds]:
    """Return the type and the range of each of a model's numbers, as its JSON Schema states them."""
    found = {}
    for name, schema in model.model_json_schema()["properties"].items():
        number = schema.get("anyOf", [schema])[0]
        if number.get("type") in ("integer", "number") and "const" not in number:
            low = number.get("minimum", math.nextafter(number.get("exclusiveMinimum", -math.inf), math.inf))
            high = number.get("maximum", math.nextafter(number.get("exclusiveMaximum", math.inf), -math.inf))
            found[name] = Bounds(number["type"] == "integer", low, high)
    return found
