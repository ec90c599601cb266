"""The workload seam: plan rows, hold each conversation, grade the finished ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from execubench.engines.base import Ask, Endpoint
from execubench.errors import ExecubenchError
from execubench.models.chat_template import ChatTemplate
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Exchange, Message, ToolCall
from execubench.schemas.summary import Better
from execubench.schemas.workload import Bucket, Row, WorkloadSpec

CallReader = Callable[[str], Sequence[ToolCall]]


class NotApplicableError(ExecubenchError):
    """This model can't take this workload. That is a result, not a failure."""


@dataclass(frozen=True)
class Subject:
    """What a workload may know of a model while it plans."""

    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    window: int
    seed: int = 0
    data_dir: Path | None = None

    def require_template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise NotApplicableError("The model has no chat template. Pass one with --chat-template.")
        return self.chat_template

    def prompt_tokens(self, ask: Ask) -> int:
        if isinstance(ask.prompt, str):
            return len(self.tokenizer.encode_raw(ask.prompt))
        return len(self.tokenizer.encode(self.require_template().render(ask.prompt, ask.tools)))


class Session(Protocol):
    """One conversation. Each request is recorded before ``ask`` returns, failed or not."""

    @property
    def endpoint(self) -> Endpoint: ...

    def ask(self, ask: Ask, read_calls: CallReader | None = None) -> Exchange: ...


@dataclass(frozen=True)
class Conversation:
    row: Row
    exchanges: Sequence[Exchange]

    def reply(self, step: int = 0) -> str | None:
        """None if that request failed or was never reached, which makes its answer wrong."""
        answered = step < len(self.exchanges) and self.exchanges[step].status == "ok"
        return self.exchanges[step].reply if answered else None


@dataclass(frozen=True)
class Score:
    """``hits`` out of ``of``. A cell's figure is the sum of the one over the sum of the other."""

    hits: float
    of: float = 1


@dataclass(frozen=True)
class Unscored:
    """The row does not count towards this metric. If no row does, the metric is null with this reason."""

    reason: str


@dataclass(frozen=True)
class Verdict:
    scores: Mapping[str, Score | Unscored]
    """The first is the cell's headline."""
    detail: str | None = None


@dataclass(frozen=True)
class ScoreDefinition:
    formula: str
    better: Better = "higher"
    unit: str = "share"


class Workload(ABC):
    scores: ClassVar[Mapping[str, ScoreDefinition]] = {}
    settings: ClassVar[frozenset[str]] = frozenset({"max_tokens"})
    """The keys of a plan's entry that it takes, besides name, rows and replicates."""
    parts: ClassVar[Sequence[str]] = ()
    """What may follow its name after a colon."""
    sizes: ClassVar[Mapping[str, tuple[int, float]]] = {"": (100, 1)}
    """The rows of each part, and the generations that one takes on average."""

    def nominal_generations(self, entry: WorkloadEntry) -> int:
        """For a budget, which has neither the dataset nor the model."""
        named = entry.name.partition(":")[2].replace("_", "-") if self.parts else ""
        chosen = [size for part, size in self.sizes.items() if named in ("", part.replace("_", "-"))]
        return math.ceil(sum(min(entry.rows or rows, rows) * each for rows, each in chosen))

    def generations(self, row: Row) -> int:
        """How many requests to allow time for."""
        return len(row.data.get("turns", [None]))

    @abstractmethod
    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        """Choose the rows. Only this step may read a dataset.

        Raises:
            NotApplicableError: The model can't take the workload.
            UnavailableError: Its data can't be had.
        """

    @abstractmethod
    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        """Ask what the row calls for. This runs in the harness, perhaps on paid time."""

    @abstractmethod
    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        """A verdict for each finished conversation of one job, in order, from the records alone.

        ``data_dir`` is only for pinned files that a grader itself needs.
        """


def user(text: Any) -> Message:
    return {"role": "user", "content": str(text)}


def hold_chat(prompts: Sequence[Any], max_tokens: int, session: Session) -> None:
    """Ask in turns, with the model's own replies as the history. A failed turn ends the conversation."""
    history: list[Message] = []
    for prompt in prompts:
        exchange = session.ask(Ask([*history, user(prompt)], max_tokens, reuse_cache=bool(history)))
        if exchange.status != "ok":
            return
        history += [user(prompt), {"role": "assistant", "content": exchange.reply}]
