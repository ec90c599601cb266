"""What every kind of plan file shares: errors that name their line, and paths that start from its own folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from execubench.errors import choices_hint
from execubench.plans.located_yaml import Document
from execubench.schemas.base import first_error
from execubench.schemas.comparison import Arm, ComparedModel, ComparePlan, Margins
from execubench.schemas.plan import Assumption, FarmSettings, ModelEntry, PlanLimits, Preprocess, Track, WorkloadEntry
from execubench.schemas.protocol import Protocol

SECTIONS: dict[str | int, type[BaseModel]] = {
    "models": ModelEntry,
    "workloads": WorkloadEntry,
    "preprocess": Preprocess,
    "protocol": Protocol,
    "farm": FarmSettings,
    "limits": PlanLimits,
    "tracks": Track,
    "assume": Assumption,
}
OF_A_COMPARISON: dict[str | int, type[BaseModel]] = SECTIONS | {
    "models": ComparedModel,
    "a": Arm,
    "b": Arm,
    "margins": Margins,
}

Root = TypeVar("Root", bound=BaseModel)
Entry = TypeVar("Entry", bound=ModelEntry)


def validated(document: Document, root: type[Root], defaults: Mapping[str, Any] | None = None) -> Root:
    data = {key: value for key, value in document.data.items() if value is not None}
    if str(data.get("format_version")).isdecimal():
        data["format_version"] = int(data["format_version"])
    try:
        return root.model_validate({**(defaults or {}), **data})
    except ValidationError as error:
        first = first_error(error)
        raise document.error(first["loc"], problem_in(root, first)) from None


def problem_in(root: type[BaseModel], error: ErrorDetails) -> str:
    if error["type"] == "extra_forbidden":
        sections = OF_A_COMPARISON if root is ComparePlan else SECTIONS
        section: type[BaseModel] = next((sections[key] for key in reversed(error["loc"][:-1]) if key in sections), root)
        return f"there is no such key. {choices_hint(str(error['loc'][-1]), section.model_fields)}"
    if error["type"] == "missing":
        return "this key is needed. Add it."
    given = f", not {error['input']!r:.80}" if isinstance(error["input"], str | int | float) else ""
    return f"{error['msg'].removeprefix('Value error, ')}{given}."


@dataclass(frozen=True)
class PlanFolder:
    folder: Path

    def path(self, spelling: str) -> Path:
        return self.folder / Path(spelling.replace("\\", "/")).expanduser()

    def file_or_name(self, spelling: str | None) -> str | None:
        """Leave a name of the inventory, of the Hub or of a workload as it is."""
        path = self.path(spelling or "")
        is_path = (
            spelling
            and not spelling.startswith("hf://")
            and (path.is_file() or path.suffix.lower() in (".pte", ".pt2"))
        )
        return str(path) if is_path else spelling

    def folder_file_or_name(self, spelling: str | None) -> str | None:
        return str(self.path(spelling)) if spelling and self.path(spelling).is_dir() else self.file_or_name(spelling)

    def model(self, entry: Entry) -> Entry:
        files = {key: self.file_or_name(getattr(entry, key)) for key in ("model", "tokenizer", "chat_template", "data")}
        inputs = entry.inputs and [str(self.path(each)) for each in entry.inputs]
        return entry.model_copy(
            update={**files, "reference": self.folder_file_or_name(entry.reference), "inputs": inputs}
        )

    def workloads(self, entries: list[WorkloadEntry] | None) -> list[WorkloadEntry] | None:
        def anchored(entry: WorkloadEntry) -> WorkloadEntry:
            media = {key: str(self.path(file)) for key in ("image", "audio") if (file := getattr(entry, key))}
            return entry.model_copy(update={"name": self.file_or_name(entry.name), **media})

        return entries and list(map(anchored, entries))
