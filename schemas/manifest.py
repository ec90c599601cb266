"""The seal of a folder."""

from pathlib import PurePosixPath
from typing import Self

from pydantic import model_validator

from execubench.schemas.base import Count, Model, Record, Sha256, Text, require


class ManifestEntry(Model):
    path: Text
    bytes: Count
    sha256: Sha256

    @model_validator(mode="after")
    def _stays_inside(self) -> Self:
        path = PurePosixPath(self.path)
        require(not path.is_absolute() and ".." not in path.parts, "a path must lie inside the folder")
        return self


class Manifest(Record):
    """``manifest.json``, written last."""

    id: Text
    """Of the job or the run."""
    files: list[ManifestEntry]

    @model_validator(mode="after")
    def _paths_are_distinct(self) -> Self:
        require(len({entry.path for entry in self.files}) == len(self.files), "a path is listed twice")
        return self
