"""Prompts made and counted on this machine, for engines that can't do it or can't be trusted to."""

from dataclasses import dataclass
from functools import cached_property

from execubench.engines.base import Ask, ModelFiles
from execubench.errors import ExecubenchError
from execubench.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompts:
    files: ModelFiles
    window: int

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files.tokenizer_file)

    def text(self, ask: Ask) -> str:
        """What the host server would run, with every special token spelled out."""
        if isinstance(ask.prompt, str):
            return self.tokenizer.with_start(ask.prompt)
        if self.files.chat_template is None:
            raise ExecubenchError("The model has no chat template. Pass one with --chat-template.")
        return self.files.chat_template.render(ask.prompt, ask.tools)

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def overflow(self, tokens: int, ask: Ask) -> str | None:
        """ExecuTorch's runner does not guard a window that is larger than its prefill chunk."""
        if tokens + ask.max_tokens <= self.window:
            return None
        return f"The prompt ({tokens} tokens) plus the cap ({ask.max_tokens}) exceeds the window of {self.window}."

    def splits_a_character(self, text: str) -> bool:
        """Whether some character of the text takes several tokens."""
        ends = self.tokenizer.token_ends(text)
        return not text.isascii() and len(set(ends)) < len(ends)
