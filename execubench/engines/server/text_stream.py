"""Turns tokens into text as they come, never splitting a character or sending part of a stop string."""

from collections.abc import Sequence

from execubench.models.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"
# Past this, the bytes are simply not UTF-8, and holding them longer would make each step slower than the last.
MAX_HELD_TOKENS = 16


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), context: Sequence[int] = ()) -> None:
        """``context`` is the end of a raw prompt: some decoders drop the space that starts a text."""
        self._tokenizer = tokenizer
        self._stops = stops
        self._context = [] if INCOMPLETE in tokenizer.decode(context) else list(context)
        self._pending: list[int] = []
        self._unsent = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Take a token, and return the text that is safe to send now."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(INCOMPLETE) and len(self._pending) < MAX_HELD_TOKENS:
            return ""
        self._context = [] if text.endswith(INCOMPLETE) else self._pending
        self._pending = []
        return self._release(text)

    def finish(self) -> str:
        """Return whatever was held back. A character that the cap cut in two becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._pending_text())
        return text + self._unsent

    def _pending_text(self) -> str:
        before = self._tokenizer.decode(self._context)
        return self._tokenizer.decode(self._context + self._pending)[len(before) :]

    def _release(self, text: str) -> str:
        text = self._unsent + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            self._unsent = ""
            return text[: min(found)]
        held = max((n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
        self._unsent = text[len(text) - held :]
        return text[: len(text) - held]
