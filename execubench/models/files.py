"""A model's files on one machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from execubench.errors import ExecubenchError
from execubench.models.chat_template import ChatTemplate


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
