"""What a device is, with the origin of every value."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from execubench.schemas.base import Model, Provenance, Record, Sha256, Text, require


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


class DeviceRecord(Record):
    """A kind of device on one build of its system. Units with the same id pool."""

    id: Text
    kind: Literal["host", "phone", "stand-in"]
    model: Text
    os: Text
    os_version: Text
    fingerprint_sha256: Sha256
    unit: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    """A salted hash that tells units apart and identifies none."""
    facts: dict[str, Fact]
