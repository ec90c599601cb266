"""The export reports and folder indexes that are published beside exports. Keys that aren't needed are ignored."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from execubench.errors import EvidenceError
from execubench.models.inventory.pins import first_problem
from execubench.schemas.base import AnyCase, Count, Positive, Sha256, Text
from execubench.schemas.inventory import Commit, PinnedRecipe

D = TypeVar("D", bound=BaseModel)

StatedHash = Annotated[Sha256, AnyCase]


def _readable_recipe(stated: Any) -> dict[str, Any]:
    """Keep the parts of a recipe that have the expected form.

    A recipe only describes, and its form differs by backend. A value of another form is left unknown.
    """

    def fits(key: str) -> bool:
        try:
            PinnedRecipe.model_validate({key: stated[key]})
        except ValidationError:
            return False
        return True

    return {key: stated[key] for key in PinnedRecipe.model_fields if key in stated and fits(key)}


class StatedFile(BaseModel):
    path: Text
    bytes: Count
    sha256: StatedHash


class _Source(BaseModel):
    id: Text | None = None
    sha: Annotated[Commit | None, AnyCase] = None


class _Toolchain(BaseModel):
    executorch: Text | None = None


class _Window(BaseModel):
    context: Positive


class _Metadata(BaseModel):
    get_max_context_len: int | None = None


class PublishedReport(BaseModel):
    backend: Annotated[Text, AnyCase]
    target: Text | None = None
    tokenizer: Text
    source: _Source = _Source()
    toolchain: _Toolchain = _Toolchain()
    recipe: Annotated[
        PinnedRecipe, BeforeValidator(lambda stated: _readable_recipe(stated) if isinstance(stated, dict) else {})
    ] = PinnedRecipe()
    window: _Window
    files: Annotated[list[StatedFile], Field(min_length=1)]
    metadata: _Metadata | None = None


class Variant(BaseModel):
    file: Text | None = None
    files: list[Text] = []
    sha256: StatedHash | dict[str, StatedHash] | None = None
    size_bytes: Count | None = None
    context: Positive | None = None

    @property
    def hashes(self) -> dict[str, str | None]:
        """Each file that it names, without a folder, and its hash if one is stated."""
        names = [self.file] if self.file else self.files
        if isinstance(self.sha256, dict):
            return {**dict.fromkeys(names), **self.sha256}
        return dict.fromkeys(names, self.sha256)


class FolderIndex(BaseModel):
    """A folder's config.json. Its `runtime_version` holds for the widest window alone, so it is not read."""

    variants: list[Variant] = []


def parse_document(kind: type[D], data: bytes, path: str) -> D:
    try:
        return kind.model_validate(json.loads(data))
    except ValidationError as error:
        raise EvidenceError(f"{path}: {first_problem(error)}") from None
    except (ValueError, RecursionError):
        raise EvidenceError(f"{path} is not JSON") from None
