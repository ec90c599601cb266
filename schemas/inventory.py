"""Published exports, each pinned by revision and hash."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Self

from pydantic import AwareDatetime, Field, model_validator

from execubench.schemas.base import AnyCase, Model, Positive, Record, Sha256, Text, require

Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
Repo = Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+$")]

CHUNK = re.compile(r"-chunk(?P<index>\d+)of(?P<count>\d+)$")


class PinnedRecipe(Model):
    """As the export report states it. What it does not state is null."""

    qmode: Text | None = None
    label: Text | None = None
    group_size: Positive | None = None
    embedding_quantize: Text | None = None
    int4_codes: Text | None = None
    kv_cache_dtype: Text | None = None
    prefill_chunk: Positive | None = None


class PinnedPart(Model):
    file: Text
    bytes: Positive
    sha256: Sha256


class ModelPin(Model):
    repo: Repo
    revision: Commit
    file: Text
    bytes: Positive
    sha256: Sha256
    parts: list[PinnedPart] = []
    """The other files of an export that has several, such as MediaTek's later chunks and embedding table."""
    tokenizer: Text
    tokenizer_sha256: Sha256
    window: Positive
    backend: Annotated[Text, AnyCase] = "xnnpack"
    target: Text | None = None
    """The chip, for an NPU."""
    executorch: Text | None = None
    """The version that exported this file, from its own report."""
    recipe: PinnedRecipe = PinnedRecipe()
    source_model: Text | None
    source_revision: Commit | None
    verified: bool = False
    """A scan found that the Hub and the export report agree on each file's size and hash."""

    @property
    def name(self) -> str:
        """Files for different chips share a file name, so the chip is part of this one."""
        stem = CHUNK.sub("", PurePosixPath(self.file).stem)
        return f"{stem}-{self.target.lower()}" if self.target else stem

    @property
    def address(self) -> str:
        return f"hf://{self.repo}@{self.revision}/{self.file}"

    @property
    def role(self) -> tuple[str, str, str | None, int]:
        """Equal for an export and the one that replaces it, whatever their files are called."""
        return self.repo.casefold(), self.backend, self.target, self.window

    @property
    def all_parts(self) -> list[PinnedPart]:
        return [PinnedPart(file=self.file, bytes=self.bytes, sha256=self.sha256), *self.parts]

    @property
    def content(self) -> tuple[str, ...]:
        """Equal for pins of the same bytes, wherever they lie."""
        return (*(part.sha256 for part in self.all_parts), self.tokenizer_sha256)


class ScannedRepo(Model):
    revision: Commit
    unreported: list[Text] = []
    """Its .pte files that no export report describes, and that are therefore not pinned."""


class Inventory(Record):
    scanned_utc: AwareDatetime | None = None
    """Null if no scan wrote this."""
    repos: dict[Repo, ScannedRepo] = {}
    """Every repository that was read, with exports or without. One that is still at its revision is not read again."""
    files: list[ModelPin]

    @model_validator(mode="after")
    def _files_are_distinct(self) -> Self:
        require(len({(pin.repo, pin.file) for pin in self.files}) == len(self.files), "a file is pinned twice")
        return self
