"""The seal of a folder and of a published one, and what results say of their origin."""

from pathlib import PurePosixPath
from typing import Self

from pydantic import AwareDatetime, Field, model_validator

from execubench.schemas.base import FIRST_VERSION, Count, Model, Record, Sha256, Text, Version, require
from execubench.schemas.job import JobId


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


class Results(Record):
    """What the results of a run and of a comparison share."""

    run_id: JobId
    created: AwareDatetime
    execubench: Version = FIRST_VERSION
    """The version that made it."""
    pages_sha256: Sha256 | None = None
    """Of the code that drew its pages."""


class PublishedFile(ManifestEntry):
    source: Text | None = None
    """The sealed file of the store that it is a copy of. Null for one that was made for the publication."""
    source_sha256: Sha256 | None = None
    """Differs from its own only where text was withheld or replaced."""


class Publication(Record):
    """``publication.json``"""

    run_id: JobId
    execubench: Version = FIRST_VERSION
    """The version that made it."""
    pages_sha256: Sha256 | None = None
    """Of the code that drew its pages."""
    withheld: list[JobId] = Field(default_factory=list)
    """Jobs whose prompts may not be passed on. Their scores are published as they were graded."""
    scrubbed: list[Text] = Field(default_factory=list)
    """Logs in which local paths or names were replaced."""
    files: list[PublishedFile]
