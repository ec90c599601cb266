"""Prompts made and counted on this machine, for engines that can't do it or can't be trusted to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from execubench.engines.requests import Generate
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.models.tokenizer import Tokenizer
from execubench.options import Option
from execubench.pte.program import read_program


@dataclass(frozen=True)
class Prompts:
    files: ModelFiles
    window: int

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files.tokenizer_file)

    @cached_property
    def end_marks(self) -> list[str]:
        """The text of the tokens that end a reply. ExecuTorch's text runner hands it over like any other."""
        marks = map(self.tokenizer.token, self.tokenizer.end_ids(self.files.llm, self.files.chat_template))
        return [mark for mark in marks if mark]

    @cached_property
    def chunk(self) -> int:
        """The most tokens that one call of the model takes."""
        return read_program(self.files.pte).number("get_max_seq_len") or self.window

    def text(self, ask: Generate) -> str:
        """Return what execubench's own server would run, with every special token spelled out."""
        if isinstance(ask.prompt, str):
            return self.tokenizer.with_start(ask.prompt)
        if self.files.chat_template is None:
            raise ExecubenchError(f"The model has no chat template. Pass one with {Option.CHAT_TEMPLATE}.")
        return self.files.chat_template.render(ask.prompt, ask.tools)

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def overflow(self, tokens: int, ask: Generate) -> str | None:
        """Say why a request does not fit the window, if it does not.

        ExecuTorch's runner does not guard a window that is larger than its prefill chunk.
        """
        if tokens + ask.max_tokens <= self.window:
            return None
        return f"The prompt ({tokens} tokens) plus the cap ({ask.max_tokens}) exceeds the window of {self.window}."

    def splits_a_character(self, text: str) -> bool:
        """Say whether some character of the text takes several tokens."""
        ends = self.tokenizer.token_ends(text)
        return not text.isascii() and len(set(ends)) < len(ends)


def before_end_mark(text: str, end_marks: Sequence[str]) -> str:
    """Cut a reply at its first end mark. The runner goes on after an end token that comes first."""
    return re.split("|".join(map(re.escape, end_marks)), text, maxsplit=1)[0] if end_marks else text


def text_runner_refusal(engine: str, files: ModelFiles) -> str | None:
    """Say why ExecuTorch's own text runner can't call a model, if it can't.

    It passes a model without a cache only the newest token, which gives wrong text and no error.
    """
    convention = files.llm.convention
    if files.method or convention.takes_embeddings:
        return f"{engine} can't call the method {convention.methods[0]}. Use the built-in engine."
    if convention.cache == "own" and not (convention.padded or convention.selects_logits):
        return None
    return f"{engine} can't call a model with {convention}. Use the built-in engine."
