"""Published exports, each pinned by revision and hash."""

from pathlib import PurePosixPath
from typing import Annotated, Self

from pydantic import Field, model_validator

from execubench.schemas.base import Model, Positive, Record, Sha256, Text, require

Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]


class ModelPin(Model):
    repo: Text
    revision: Commit
    file: Text
    bytes: Positive
    sha256: Sha256
    tokenizer: Text
    tokenizer_sha256: Sha256
    window: Positive
    source_model: Text | None
    source_revision: Commit | None

    @property
    def name(self) -> str:
        return PurePosixPath(self.file).stem


class Inventory(Record):
    files: list[ModelPin]

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        require(len({pin.name.casefold() for pin in self.files}) == len(self.files), "two files have one name")
        return self
