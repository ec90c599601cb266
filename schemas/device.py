"""What a device is, with the origin of every value."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from execubench.schemas.base import Celsius, Count, Model, Positive, Provenance, Record, Sha256, Text, require

CoreClass = Literal["efficiency", "performance"]
Implementer = Annotated[str, Field(pattern=r"^0x[0-9a-f]{2}$")]
PartNumber = Annotated[str, Field(pattern=r"^0x[0-9a-f]{3}$")]


class Fact(Model):
    value: bool | int | float | str | None
    provenance: Provenance
    source: Text
    """The raw file, the link or the formula; for an unknown value, the reason."""

    @model_validator(mode="after")
    def _null_means_unknown(self) -> Self:
        require((self.value is None) == (self.provenance == "unknown"), "a value is null exactly when it is unknown")
        require(self.provenance != "published" or "://" in self.source, "a published value needs a link")
        return self


class Core(Model):
    """One CPU as the device reports it. What it does not report is null."""

    cpu: Count
    implementer: Implementer | None = None
    part: PartNumber | None = None
    design: Text | None = None
    """Looked up by implementer and part, like the class."""
    core_class: CoreClass | None = None
    max_khz: Positive | None = None
    source: Text


class ClockDomain(Model):
    """The CPUs that share a clock: a cpufreq policy, as the device reports it."""

    name: Text
    cpus: list[Count]
    min_khz: Positive | None = None
    max_khz: Positive | None = None
    governor: Text | None = None
    source: Text


class Temperature(Model):
    """A sensor's reading in Android's thermal service at the time of the probe."""

    name: Text
    type: int
    """0 CPU, 1 GPU, 2 battery, 3 skin, 4 USB, 5 power amplifier, 9 NPU, -1 unknown."""
    celsius: Celsius
    status: Count


class DeviceRecord(Record):
    """A kind of device on one build of its system. Units with the same id pool."""

    id: Text
    kind: Literal["host", "phone", "stand-in", "computer"]
    """`host` is the machine that execubench ran on, and `computer` any other that is no phone."""
    model: Text
    os: Text
    os_version: Text
    fingerprint_sha256: Sha256
    unit: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")] | None = None
    """A salted hash that tells units apart and identifies none. Null in a record built from dumps."""
    facts: dict[str, Fact]
    cores: list[Core] = []
    clock_domains: list[ClockDomain] = []
    """The fastest first."""
    npu_libraries: dict[str, list[str]] = {}
    """The runtime libraries that the device lists, by maker. They do not show that ExecuTorch can use the NPU."""
    temperatures: list[Temperature] = []

    @property
    def is_phone(self) -> bool:
        return self.kind in ("phone", "stand-in")
