"""The workload seam: plan rows, hold each conversation, grade the finished ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from execubench.engines.requests import Generate, Request, ServerEndpoint
from execubench.errors import ExecubenchError, NotApplicableError, UnavailableError
from execubench.models.chat_template import ChatTemplate
from execubench.models.files import ModelFiles
from execubench.models.reference import Reference, TensorReference
from execubench.models.tokenizer import Tokenizer
from execubench.options import Option
from execubench.pte.encoders import Encoder
from execubench.pte.encoders import Modality as MediaModality
from execubench.pte.program import Program
from execubench.schemas.job import JobSpec
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Exchange, Message, ToolCall
from execubench.schemas.workload import Bucket, Modality, Row, WorkloadSpec
from execubench.workloads.replies import in_history, whole_reply
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Verdict

if TYPE_CHECKING:  # The harness imports this module, and a test host has no numpy.
    from execubench.models.tensor_inputs import InputMaker

GRADING_VERSION = 3
"""Results name the rules that graded them. Raise it with every change to what a reply scores."""

CallReader = Callable[[str], Sequence[ToolCall]]


@dataclass(frozen=True)
class Subject:
    """What a workload may know of a model while it plans."""

    llm_tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None
    window: int
    seed: int = 0
    data_dir: Path | None = None
    open_input_maker: "Callable[[str | None], InputMaker] | None" = None
    """Takes the method."""
    inputs: Sequence[Path] = ()
    """The files that the plan gives the method."""
    sizes: Sequence[str] = ()
    """Those at which the plan has it seeded."""
    methods: Sequence[str] = ()
    """Those that the plan chose for tensor work."""
    vocabulary: int = 0
    """The width of an LLM's logits."""
    program: Program | None = None
    open_reference: Callable[[], Reference] | None = None
    """None if the plan names none."""
    open_tensor_reference: Callable[[], TensorReference] | None = None
    template_error: UnavailableError | None = None
    """Why the chat template that it may have can't be had."""
    files: ModelFiles | None = None

    @property
    def encoder(self) -> Encoder | None:
        """That of an LLM which can be asked about pictures or clips."""
        processor = self.files and self.files.processor
        return processor.encoder if processor and self.chat_template else None

    def media(self, modality: MediaModality, files: Sequence[Path]) -> dict[str, Any]:
        """Prepare pictures or clips for the model, and return what a row holds of them."""
        from execubench.models.media.parts import media_part, thumbnail  # A test host has no numpy.

        assert self.files
        processor = self.files.require_processor(modality)
        data: dict[str, Any] = {"media": [media_part(file, processor) for file in files]}
        return data | ({"thumbnails": list(map(thumbnail, files))} if modality == "image" else {})

    @property
    def tokenizer(self) -> Tokenizer:
        if self.llm_tokenizer is None:
            raise NotApplicableError("The model is no LLM export.")
        return self.llm_tokenizer

    def input_maker(self, method: str | None = None) -> "InputMaker":
        """Return what makes the inputs of a method, by default the first."""
        if self.open_input_maker is None:
            raise NotApplicableError("There is no model file to take a method from.")
        return self.open_input_maker(method)

    def reference(self) -> Reference:
        if self.open_reference is None:
            raise ExecubenchError(
                f"The workload needs a reference. Pass the model's source, or a .pte, as {Option.REFERENCE}."
            )
        return self.open_reference()

    def tensor_reference(self) -> TensorReference:
        if self.open_tensor_reference is None:
            raise ExecubenchError(
                f"The workload needs a reference. Pass a .pte, a .pt2 or saved outputs as {Option.REFERENCE}."
            )
        return self.open_tensor_reference()

    def template_if_any(self) -> ChatTemplate | None:
        if self.template_error:
            raise self.template_error
        return self.chat_template

    def require_template(self) -> ChatTemplate:
        template = self.template_if_any()
        if template is None:
            raise NotApplicableError(f"The model has no chat template. Pass one with {Option.CHAT_TEMPLATE}.")
        return template

    def prompt_tokens(self, ask: Generate) -> int:
        if isinstance(ask.prompt, str):
            return len(self.tokenizer.encode_raw(ask.prompt))
        template = self.require_template()
        return len(self.tokenizer.encode_chat(template.render(ask.prompt, ask.tools), template))


class Session(Protocol):
    """One conversation. Each request is recorded before ``ask`` returns, failed or not."""

    @property
    def endpoint(self) -> ServerEndpoint: ...

    @property
    def warmups(self) -> int:
        """The protocol's. A tensor request has its own, since its engine may start a process for it."""

    def ask(self, ask: Request, read_calls: CallReader | None = None) -> Exchange: ...


class OfflineGrader(Protocol):
    """What a dataset offers without a model. A module with these two functions is one."""

    def grade_replies(self, lines: Sequence[Mapping[str, Any]], data_dir: Path | None) -> list[dict[str, Any]]:
        """Grade replies that were made elsewhere: for each line, its ``verdict`` and any ``extra`` figures."""

    def dataset_stats(self, data_dir: Path | None) -> dict[str, Any]:
        """Count the dataset's own figures."""


class Workload(ABC):
    offline_grader: ClassVar[str | None] = None
    """The module that is its ``OfflineGrader``, for `grade` and `datasets stats`."""
    modality: ClassVar[Modality] = "text"
    tensor_counterpart: ClassVar[str | None] = None
    """The workload that takes its place for a model that is no LLM."""
    needs_reference: ClassVar[bool] = False
    """Whether it measures the distance from the model's reference, which then need not run it too."""
    scores: ClassVar[Mapping[str, ScoreDefinition]] = {}
    also_shown: ClassVar[Sequence[str]] = ()
    """The scores that tables show besides the headline."""
    category: ClassVar[str] = "category"
    """What follows a score's name after a colon."""
    settings: ClassVar[frozenset[str]] = frozenset({"max_tokens"})
    """The keys of a plan's entry that it takes, besides name, rows and replicates."""
    parts: ClassVar[Sequence[str]] = ()
    """What may follow its name after a colon."""
    sizes: ClassVar[Mapping[str, tuple[int, float]]] = {"": (100, 1)}
    """The rows of each part, and the generations that one takes on average."""
    nominal_tokens: ClassVar[tuple[int, int]] = (256, 256)
    """A usual prompt's tokens and the cap, for an outline."""
    scores_answers: ClassVar[bool] = True
    """Whether its result is the quality of replies, which devices that compute alike can share."""
    uses_chat_template: ClassVar[bool] = True
    """Whether it does so for an LLM that has one."""

    def check_size(self, entry: WorkloadEntry) -> None:
        """Refuse an entry that would make too many rows. A workload that only chooses from a file has no need to."""
        return

    def nominal_rows(self, entry: WorkloadEntry) -> int:
        """Count an entry's rows for a budget, which has neither the dataset nor the model."""
        return sum(rows for rows, _ in self._nominal_sizes(entry))

    def nominal_generations(self, entry: WorkloadEntry) -> int:
        return math.ceil(sum(rows * each for rows, each in self._nominal_sizes(entry)))

    def fixed_seconds(self, entry: WorkloadEntry) -> float | None:
        """Return how long it takes, if that is so on any device."""
        return None

    def outline(self, entry: WorkloadEntry, window: int) -> list[tuple[int, int]]:
        """Return the likely prompt and cap of each generation, in tokens, where the rows themselves can't be had."""
        prompt, cap = self.nominal_tokens
        return [(min(prompt, window), entry.max_tokens or cap)] * self.nominal_generations(entry)

    def _nominal_sizes(self, entry: WorkloadEntry) -> list[tuple[int, float]]:
        named = entry.name.partition(":")[2].replace("_", "-") if self.parts else ""
        chosen = [size for part, size in self.sizes.items() if named in ("", part.replace("_", "-"))]
        return [(min(entry.rows or rows, rows), each) for rows, each in chosen]

    def split(self, work: WorkloadSpec) -> list[WorkloadSpec]:
        """Return the parts of its rows that need a job each."""
        return [work]

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        """Say what a row expected, and why its reply falls short. ``detail`` is its verdict's."""
        return Explanation(why=detail)

    def warmups(self, spec: JobSpec) -> list[Request]:
        """Return the requests that it needs before its rows, besides the harness's own."""
        return []

    def generations(self, row: Row) -> int:
        """Return how many requests to allow time for."""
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

    def verdict(self, conversation: Conversation) -> Verdict:
        """Grade one finished conversation from its records alone. Work that is only timed has no scores."""
        if self.scores:
            raise NotImplementedError(f"{type(self).__name__} has scores, so it must define verdict or grade")
        return Verdict({})

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        """Return a verdict for each finished conversation of one job, in order.

        Override it where the rows share a grader's process, or depend on each other. ``data_dir`` is only for pinned
        files that a grader itself needs.
        """
        return list(map(self.verdict, conversations))


class ChatWorkload(Workload):
    """A workload whose rows are a user's prompts, asked in turns."""

    def prompts(self, row: Row) -> list[str]:
        return [turn["prompt"] for turn in row.data["turns"]] if "turns" in row.data else [row.data["prompt"]]

    def opening(self, row: Row, bucket: Bucket) -> Generate:
        return Generate([user(self.prompts(row)[0], row.media)], bucket.max_tokens)

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        hold_chat(self.prompts(row), bucket.max_tokens, session, row.media)


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ExecubenchError(f"The plan asks for {count:,} {what}, and the most is {limit:,}. Ask for fewer.")


def user(text: Any, media: Sequence[dict[str, Any]] = ()) -> Message:
    """Return a user's message. Its pictures or clips come before its text."""
    return {"role": "user", "content": [*media, {"type": "text", "text": str(text)}] if media else str(text)}


def hold_chat(prompts: Sequence[Any], max_tokens: int, session: Session, media: Sequence[dict[str, Any]] = ()) -> None:
    """Ask in turns, with the model's own answers as the history. A failed turn ends the conversation."""
    history: list[Message] = []
    for prompt in prompts:
        asked = user(prompt, () if history else media)
        exchange = session.ask(Generate([*history, asked], max_tokens, reuse_cache=bool(history)))
        if exchange.status != "ok":
            return
        history += [asked, {"role": "assistant", "content": in_history(whole_reply(exchange))}]
