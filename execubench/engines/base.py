"""The engine seam."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from execubench.models.chat_template import ChatTemplate
from execubench.schemas.job import Load, RuntimeIdentity
from execubench.schemas.request import Exchange, Message

Clock = Callable[[], int]


@dataclass(frozen=True)
class Ask:
    """One greedy generation, with thinking off."""

    prompt: str | Sequence[Message]
    """Raw text to continue, or messages for the chat template."""
    max_tokens: int
    tools: Sequence[Mapping[str, Any]] | None = None
    reuse_cache: bool = False
    ignore_eos: bool = False
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Kept in the request's record, for grading."""


@dataclass(frozen=True)
class ModelFiles:
    """Paths belong to one machine, so they travel beside a job's spec and never in it."""

    name: str
    pte: Path
    tokenizer: Path
    chat_template: ChatTemplate | None


class Endpoint(Protocol):
    """Something that answers requests."""

    def generate(self, ask: Ask, timeout_s: float, clock: Clock) -> Exchange:
        """A request that fails is an exchange too."""

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt that these messages would become."""

    def status(self) -> dict[str, Any]: ...

    def window(self) -> int: ...


@dataclass(frozen=True)
class RunningEngine:
    endpoint: Endpoint
    pid: int
    runtime: RuntimeIdentity
    load: Load
    death: Callable[[], str | None]
    """Asked after a failed request: how the engine ended, if it has."""


class Engine(Protocol):
    def start(self, files: ModelFiles, runtime: RuntimeIdentity, log: Path) -> AbstractContextManager[RunningEngine]:
        """Load the model. Leaving the block stops the engine."""
