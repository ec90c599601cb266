"""The manifest of a published folder."""

from pydantic import Field

from execubench.schemas.base import FIRST_VERSION, Record, Sha256, Text, Version
from execubench.schemas.job import JobId
from execubench.schemas.manifest import ManifestEntry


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
    """Of the code that drew its pages. Only the same code can draw them again."""
    withheld: list[JobId] = Field(default_factory=list)
    """Jobs whose prompts may not be passed on. Their scores are published as they were graded."""
    scrubbed: list[Text] = Field(default_factory=list)
    """Logs in which local paths or names were replaced."""
    files: list[PublishedFile]
