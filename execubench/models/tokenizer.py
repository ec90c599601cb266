"""A model's tokenizer. The planner and the server both count with this, so their counts agree."""

import re
from collections.abc import Sequence
from pathlib import Path

from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError, UnavailableError
from execubench.models.chat_template import ChatTemplate, ChatTemplateError
from execubench.models.vocabularies import read_vocabulary, tokenizer_advice
from execubench.pte.llm import LlmMetadata

# Embedding tables are padded past the last token: mostly by a few hundred rows, and by 2.3% in LFM2.5-2.6B.
USUAL_PADDING_ROWS = 2048
SMALL_MODELS_PADDING_SHARE = 0.25
LARGE_MODELS_PADDING_SHARE = 0.03
USUAL_END_TOKENS = ("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>")
USUAL_PADDING_TOKENS = ("[PAD]", "<pad>", "<|pad|>")
SAMPLE_REPLY = "Yes"
SAMPLE_CHAT = [
    {"role": "user", "content": "Ready?"},
    {"role": "assistant", "content": SAMPLE_REPLY},
    {"role": "user", "content": "Go."},
]

# As <|im_end|> and <end_of_turn> are spelled.
TURN_MARK = re.compile(r"<[^<>\s]*[|_\uff5c][^<>\s]*>")

INCOMPLETE = "\ufffd"
# Past this, the bytes are simply not UTF-8, and holding them longer would make each step slower than the last.
MAX_HELD_TOKENS = 16


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.kind, self._vocabulary = read_vocabulary(path)
        self.sha256 = sha256_file(path)
        self.encode = self._vocabulary.encode
        """For text that a chat template has rendered, and that so has its special tokens already."""
        self.decode = self._vocabulary.decode
        self.token = self._vocabulary.token
        self.token_id = self._vocabulary.token_id
        self.token_ends = self._vocabulary.token_ends

    def encode_raw(self, text: str) -> list[int]:
        """Encode a raw prompt. The family's start token is added if it is missing."""
        start = list(self._vocabulary.start_ids)
        own = self.encode(text)
        return own if not own or own[: len(start)] == start else start + own

    def encode_chat(self, text: str, template: ChatTemplate | None) -> list[int]:
        """Encode what a template has rendered. A processor adds the start token if the template writes none."""
        return self.encode_raw(text) if template and template.marks else self.encode(text)

    def encode_input(self, text: str, most: int) -> tuple[list[int], bool]:
        """Encode an encoder's text between its special tokens, and say whether it was cut to fit."""
        start, closing = self._vocabulary.start_ids, self._vocabulary.closing_ids
        own = self.encode(text)
        room = max(most - len(start) - len(closing), 0)
        return [*start, *own[:room], *closing], len(own) > room

    @property
    def padding_id(self) -> int:
        stated = self._vocabulary.padding_id
        return min(self._special_ids(USUAL_PADDING_TOKENS), default=0) if stated is None else stated

    def with_start(self, text: str) -> str:
        """Return a raw prompt with its start token spelled out, for an engine that adds none or guesses it."""
        tokens = self.encode_raw(text)
        return self.decode(tokens[: len(tokens) - len(self.encode(text))]) + text

    def start_token(self) -> str | None:
        return next(map(self.token, self._vocabulary.start_ids), None)

    def usual_special_tokens(self) -> dict[str, str | None]:
        """Return the start and end tokens by a template's names for them, as far as the tokenizer alone tells."""
        end = min(self._special_ids(USUAL_END_TOKENS), default=None)
        return {"bos_token": self.start_token(), "eos_token": None if end is None else self.token(end)}

    def end_ids(self, model: LlmMetadata, template: ChatTemplate | None) -> frozenset[int]:
        """Return the tokens that end a reply: the model's, and its template's. If neither has one, the usual ones."""
        found = set(model.eos_ids)
        if template:
            found |= self._special_ids([template.special_tokens.get("eos_token", "")])
            found |= self._end_of_turn(template)
        return frozenset(found or self._special_ids(USUAL_END_TOKENS))

    def check_size(self, model: LlmMetadata, model_name: str) -> None:
        """Refuse a tokenizer that has too many or too few tokens to be the model's.

        A wrong tokenizer runs without an error and gives nonsense, so what can be checked is checked first.
        """
        vocabulary = self._vocabulary
        rows = model.vocabulary
        padding = max(min(USUAL_PADDING_ROWS, SMALL_MODELS_PADDING_SHARE * rows), LARGE_MODELS_PADDING_SHARE * rows)
        if vocabulary.ordinary_size > rows or rows - vocabulary.size > padding:
            raise ExecubenchError(
                f"{self.name} is the wrong tokenizer for {model_name}: it has {vocabulary.size:,} tokens and the model "
                f"has {rows:,}. It is a {self.kind} file. {tokenizer_advice()}"
            )

    def check_end_tokens(self, model: LlmMetadata, model_name: str) -> None:
        """Refuse a tokenizer for which the model's end tokens are ordinary ones."""
        # Ranks don't include special tokens, so an export of them may state any.
        if model.eos_ids and not any(map(self._vocabulary.is_mark, model.eos_ids)) and self.kind != "tiktoken":
            raise ExecubenchError(
                f"{model_name} ends its replies with token {min(model.eos_ids)}, which is no special token of "
                f"{self.name}. Either that is the wrong tokenizer, or the export's get_eos_ids is wrong. "
                f"{tokenizer_advice()}"
            )

    def check_template(self, template: ChatTemplate) -> None:
        """Refuse a template whose turns end with a token that was added to a SentencePiece model outside its file."""
        mark = TURN_MARK.match(_after_reply(template)) if self.kind == "SentencePiece" else None
        if mark and self.token_id(mark[0]) is None:
            raise UnavailableError(
                f"The chat template ends a turn with {mark[0]}, which {self.name} lacks, so no reply would end there. "
                f"{tokenizer_advice()}"
            )

    def _special_ids(self, tokens: Sequence[str]) -> set[int]:
        return {each for each in map(self.token_id, tokens) if each is not None}

    def _end_of_turn(self, template: ChatTemplate) -> set[int]:
        """Return the special token that a template puts after a reply. Gemma's is not its `eos_token`."""
        after = _after_reply(template)
        # SentencePiece may put a space first. Digits and signs can be user-defined pieces too.
        first = {each: self.decode([each]).strip() for each in self.encode(after)[:2] if self._vocabulary.is_mark(each)}
        return {each for each, text in first.items() if after.startswith(text) and any(map(str.isalpha, text))}


def _after_reply(template: ChatTemplate) -> str:
    try:
        _, found, after = template.render(SAMPLE_CHAT, None).rpartition(SAMPLE_REPLY)
    except ChatTemplateError:
        return ""
    return after.lstrip() if found else ""


class TextStream:
    """Turns tokens into text as they come, never splitting a character or sending part of a stop string."""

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
