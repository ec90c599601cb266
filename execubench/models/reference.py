"""What the fidelity workload needs of the model that an export is compared with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from execubench.errors import ExecubenchError
from execubench.models.tensor_task import Signature, TensorTask
from execubench.models.tokenizer import Tokenizer
from execubench.pte.encoders import Encoder

Logits = Sequence[float]

SAMPLE_TEXT = "The Rays of Light, in 1704, differ in Degrees of Refrangibility."


@dataclass(frozen=True)
class Passage:
    prompt: list[int]
    """It goes through prefill."""
    tokens: list[int]
    """They are predicted one by one."""
    media: Sequence[Mapping[str, Any]] = ()
    """The prompt's pictures and clips."""

    def as_data(self) -> dict[str, Any]:
        return {name: list(values) for name, values in vars(self).items() if values}


class Reference(Protocol):
    name: str
    """Its name in records, which is never a path."""
    identity: str
    """It changes whenever the logits could."""
    vocabulary: int
    window: int | None
    tokenizer: Tokenizer | None

    def takes(self, encoder: Encoder) -> bool:
        """Say whether it can be given the pictures or clips that were prepared for an export's encoder."""

    def logits(self, passages: Sequence[Passage]) -> Iterator[Sequence[Logits]]:
        """Yield for each passage the logits before each of its tokens."""


class TensorReference(Protocol):
    name: str
    """Its name in records, which is never a path."""

    def outputs(self, tasks: Mapping[str, TensorTask]) -> Iterator[list[Signature]]:
        """Yield the tensors that it gives for each task, kept in the cache. A task is known by its input's name."""


def require_same_vocabulary(
    reference: Reference, vocabulary: int, tokenizer: Tokenizer, texts: Sequence[str] = (SAMPLE_TEXT,)
) -> None:
    theirs = reference.tokenizer
    if reference.vocabulary != vocabulary:
        problem = f"it has {reference.vocabulary:,} tokens, and the model {vocabulary:,}"
    elif theirs and any(theirs.encode(text) != tokenizer.encode(text) for text in texts):
        problem = "its tokenizer gives other tokens for the same text"
    else:
        return
    raise ExecubenchError(f"The reference {reference.name} has another vocabulary: {problem}. Name the model's source.")
