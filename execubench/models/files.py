"""A model's files on one machine, and its name. Within one set of results, a name stands for one .pte with one .ptd."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from execubench.common.files import MIB, replacing
from execubench.common.hashing import remembered_sha256
from execubench.common.locations import cache_dir
from execubench.common.text import shared_length, without_local_names
from execubench.errors import ExecubenchError, NotApplicableError
from execubench.models.chat_template import ChatTemplate
from execubench.models.media.processor import Processor
from execubench.pte.encoders import NOUNS, Modality
from execubench.pte.flatbuffer import open_file
from execubench.pte.llm import LlmMetadata, llm_metadata
from execubench.pte.program import read_program
from execubench.pte.storage import bundled_program

if TYPE_CHECKING:  # `inspect` imports this module, and loads no pydantic.
    from execubench.schemas.job import ModelIdentity

# Between a name and the label or date that tells the versions of a replaced file apart.
VERSION_MARK = " \N{MIDDLE DOT} "
# In the order in which they are looked for.
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model")


@dataclass(frozen=True)
class ModelFiles:
    """Paths belong to one machine, so they travel beside a job's spec and never in it."""

    name: str
    pte: Path
    tokenizer: Path | None
    chat_template: ChatTemplate | None
    inputs: Mapping[str, Path] = field(default_factory=dict)
    """The raw tensors that the rows name, by sha256."""
    data: Path | None = None
    is_remote: bool = False
    """The .pte is known only by its pin, and ``pte`` is just its name. A test host downloads it."""
    method: str | None = None
    """Of a file that holds several LLMs, the one that is meant."""
    processor: Processor | None = None
    processor_problem: str | None = None
    """Why a model with an encoder has none."""

    def require_processor(self, modality: Modality) -> Processor:
        if self.processor and self.processor.encoder.modality == modality:
            return self.processor
        if self.processor_problem:
            raise ExecubenchError(f"{self.name} can take only text. {self.processor_problem}")
        raise NotApplicableError(
            f"{self.name} has no encoder for a {NOUNS[modality]}. Leave that out, or use a model that has one."
        )

    @property
    def tokenizer_file(self) -> Path:
        if self.tokenizer is None:
            raise ExecubenchError(f"{self.name} is no LLM export, so only tensor workloads can run it.")
        return self.tokenizer

    @property
    def llm(self) -> LlmMetadata:
        """What the .pte says of itself as a language model."""
        return llm_metadata(read_program(self.pte), self.pte.name, self.method)


def companion(pte: Path, *names: str) -> Path | None:
    """Find the nearest file of one of these names, in any letter case, and first with the model's name before it."""
    places = [(pte.parent, f"{pte.stem}.{name}") for name in names]
    places += [(pte.parent, name) for name in names]
    # The Hub's layout keeps the tokenizer above the backend's folder.
    places += [(pte.parent.parent, name) for name in names if name in TOKENIZERS]
    found = (path for folder, wanted in places for path in folder.glob("*") if path.name.lower() == wanted.lower())
    return next(filter(Path.is_file, found), None)


def unbundled(path: Path) -> Path:
    """Return a copy of the .pte that a bundle holds, or else the file itself."""
    with open_file(path) as source:
        program = bundled_program(source)
        if program is None:
            return path
        copy = cache_dir("unbundled") / remembered_sha256(path) / f"{path.stem}.pte"
        copy.parent.mkdir(exist_ok=True)
        with replacing(copy) as draft, draft.open("wb") as file:
            for offset in range(0, program.size, MIB):
                file.write(program.read(offset, min(MIB, program.size - offset)))
    return copy


class ModelNames:
    def __init__(self) -> None:
        self._by_hashes: dict[tuple[str | None, ...], str] = {}

    def of(self, model: "ModelIdentity") -> str:
        """Return the first name that these files were seen under. Other files of that name get a hash added."""
        if model.hashes not in self._by_hashes:
            hashes = f"@{model.sha256[:8]}" + (f"+{model.data_sha256[:8]}" if model.data_sha256 else "")
            self._by_hashes[model.hashes] = model.name + (hashes if model.name in self._by_hashes.values() else "")
        return self._by_hashes[model.hashes]


def is_name_of(label: str, model: "ModelIdentity") -> bool:
    """Say whether a name in results is a model's own, with or without the hash that tells it from another's."""
    return _without_hash(without_version(label), model) == _without_hash(model.name, model)


def without_version(name: str) -> str:
    return name.partition(VERSION_MARK)[0]


def _without_hash(name: str, model: "ModelIdentity") -> str:
    return name.removesuffix(f"+{(model.data_sha256 or '')[:8]}").removesuffix(f"@{model.sha256[:8]}")


def file_label(path: str, other: str | None, shown: int = 1) -> str:
    """Name a file by the last parts of its path, and by the first folder that tells it from another of that name."""
    ours = Path(path).parts[::-1]
    shared = shared_length(ours, Path(other).parts[::-1]) if other else 0
    name = "/".join(reversed(ours[:shown]))
    if not shown <= shared < len(ours):
        return name
    folder = "home" if Path(*reversed(ours[shared:])) == Path.home() else ours[shared]
    return f"{folder}/{name}" if shared == shown else f"{folder}/.../{name}"


def names_with_folders(spellings: Iterable[str], earlier: Callable[[], Sequence[str]] = list) -> dict[str, str]:
    """Name the local files that share their name with another, as in `v1/model` and `v2/model`.

    Once ``earlier`` runs have told such files apart, one that is alone is named by its folder too.
    """
    files = {each: Path(each).expanduser().absolute() for each in spellings}
    files = {each: file for each, file in files.items() if os.path.isfile(file)}  # noqa: PTH113
    names = {}
    known = earlier() if files else []
    for spelling, file in files.items():
        if alike := [other for other in files.values() if other.name == file.name and other != file]:
            nearest = max(alike, key=lambda other: shared_length(file.parts[::-1], other.parts[::-1]))
            label = file_label(str(file), str(nearest)).removesuffix(file.suffix)
            names[spelling] = "/".join(map(without_local_names, label.split("/")))
        elif (used := [name for name in known if name.rpartition("/")[2] == file.stem]) and "/" in used[0]:
            own = (name for name in used if name.partition("/")[0] in file.parts[:-1] and "/.../" in name)
            folder = "home" if file.parent == Path.home() else without_local_names(file.parent.name)
            names[spelling] = next(own, f"{folder}/{file.stem}")
    return names
