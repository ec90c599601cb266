"""The manifest of a published folder."""

from pydantic import Field

from execubench.schemas.base import Record, Sha256, Text
from execubench.schemas.job import JobId
from execubench.schemas.manifest import ManifestEntry


class PublishedFile(ManifestEntry):
    source: Text | None = None
    """The sealed file of the store that it is a copy of. Null for one that was made for the publication."""
    source_sha256: Sha256 | None = None
    """Differs from its own only where text was withheld."""


class Publication(Record):
    """``publication.json``"""

    run_id: JobId
    withheld: list[JobId] = Field(default_factory=list)
    """Jobs whose prompts may not be passed on. Their scores are published as they were graded."""
    files: list[PublishedFile]
