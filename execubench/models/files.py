"""A model's files on one machine: the program, and what lies beside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from execubench.common.files import MIB, replacing
from execubench.common.hashing import remembered_sha256
from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError
from execubench.models.chat_template import ChatTemplate
from execubench.pte.program import bundled_program
from execubench.pte.source import open_file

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

    @property
    def tokenizer_file(self) -> Path:
        if self.tokenizer is None:
            raise ExecubenchError(f"{self.name} is no LLM export, so only tensor workloads can run it.")
        return self.tokenizer


def companion(pte: Path, name: str) -> Path | None:
    """Find a file beside a model, in any letter case, and first with the model's own name before it."""
    # The Hub's layout keeps the tokenizer above the backend's folder.
    above = [pte.parent.parent] if name in TOKENIZERS else []
    places = [(pte.parent, f"{pte.stem}.{name}"), *((folder, name) for folder in (pte.parent, *above))]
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
