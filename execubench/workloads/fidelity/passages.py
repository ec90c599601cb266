"""The texts on which two models are compared: public-domain prose, and conversations in the model's chat template."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from execubench.common.locations import packaged
from execubench.models.chat_template import ChatTemplate
from execubench.models.reference import Passage
from execubench.models.tokenizer import Tokenizer
from execubench.workloads.base import user

PREDICTED_TOKENS = 32
PROSE_PROMPT_TOKENS = (4, 8, 16, 24, 48, 64, 96, 128, 192, 256, 512, 1024)
# Between the starts of two passages of prose.
PROSE_STRIDE_CHARACTERS = 3000
MAX_CHARACTERS_PER_TOKEN = 10


@dataclass(frozen=True)
class NamedPassage:
    id: str
    kind: str
    passage: Passage
    text: str
    """What is predicted."""


def all_passages(tokenizer: Tokenizer, template: ChatTemplate | None) -> list[NamedPassage]:
    return [*_prose(tokenizer), *(_chats(tokenizer, template) if template else ())]


def _prose(tokenizer: Tokenizer) -> Iterator[NamedPassage]:
    book = packaged("data", "workloads", "opticks.txt").read_text(encoding="utf-8")
    for number, length in enumerate(PROSE_PROMPT_TOKENS):
        start = book.index(". ", number * PROSE_STRIDE_CHARACTERS) + 2
        end = length + PREDICTED_TOKENS
        tokens = tokenizer.encode_raw(book[start : start + MAX_CHARACTERS_PER_TOKEN * end])
        passage = Passage(tokens[:length], tokens[length:end])
        yield NamedPassage(f"prose-{length}", "prose", passage, tokenizer.decode(passage.tokens))


def _chats(tokenizer: Tokenizer, template: ChatTemplate) -> Iterator[NamedPassage]:
    for line in packaged("data", "workloads", "fidelity.jsonl").read_text(encoding="utf-8").splitlines():
        chat = json.loads(line)
        prompt = tokenizer.encode(template.render([user(chat["prompt"])]))
        tokens = tokenizer.encode(chat["reply"])[:PREDICTED_TOKENS]
        yield NamedPassage(chat["id"], "chat", Passage(prompt, tokens), tokenizer.decode(tokens))
