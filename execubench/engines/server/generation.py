"""From a prompt to a reply: text to tokens here, the token loop in the runner, and tokens to text here again."""

import secrets
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal, Protocol

from execubench.engines.server.api import ApiError, Options
from execubench.engines.server.decoder import Decoder, Instant, Sampled, Sampling
from execubench.engines.server.text_stream import TextStream
from execubench.models.tokenizer import Tokenizer

SEEDS = 2**63
# The runner does not know text, so it goes on past a stop string until the server has seen that.
MAX_BATCH_MS_WITH_STOPS = 50


class Listener(Protocol):
    def text(self, pieces: Sequence[str]) -> None: ...

    def check_connected(self) -> None:
        """Raise ``ConnectionError`` if nobody waits for the reply any more."""


@dataclass
class Generation:
    """A reply. Its instants are the device's."""

    prompt: str
    prompt_tokens: int
    cached_tokens: int
    tokenize_ns: int
    """On this machine, and before ``started``."""
    started: Instant = field(default=Instant(0, 0))
    sampled: list[Instant] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    first_text_ns: int | None = None
    """When the token was sampled that completed the first text."""
    finish_reason: Literal["stop", "length"] = "length"

    def add_text(self, piece: str) -> None:
        if piece:
            self.first_text_ns = self.first_text_ns or self.sampled[-1].monotonic_ns
            self.pieces.append(piece)


@dataclass(frozen=True)
class Generator:
    decoder: Decoder
    tokenizer: Tokenizer
    vocabulary: int
    eos_ids: frozenset[int]
    batch_ms: int

    @property
    def window(self) -> int:
        return self.decoder.metadata.window

    def generate(self, prompt: str, raw: bool, options: Options, listener: Listener) -> Generation:
        before_ns = time.monotonic_ns()
        tokens = self.tokenizer.encode_raw(prompt) if raw else self.tokenizer.encode(prompt)
        tokenize_ns = time.monotonic_ns() - before_ns
        cap = self._admit(tokens, options.cap)
        cached = self.decoder.keep_prefix_of(tokens if options.x_execuserve.cache == "on" else tokens[:1])
        result = Generation(prompt, len(tokens), cached, tokenize_ns)
        stream = TextStream(self.tokenizer, options.stops, tokens[-1:] if raw else ())
        sampling = self._sampling(options)

        sent = 0
        with closing(self.decoder.generate(tokens[cached:], cap, sampling)) as batches:
            for batch in batches:
                result.started = batch.started or result.started
                _read_tokens(batch.sampled, sampling, stream, result)
                if result.pieces and not sent:
                    self.decoder.ask_for_batches()
                listener.check_connected()
                listener.text(result.pieces[sent:])
                sent = len(result.pieces)
                if stream.stopped:
                    break
        result.add_text(stream.finish())
        listener.text(result.pieces[sent:])
        return result

    def _sampling(self, options: Options) -> Sampling:
        return Sampling(
            temperature=options.temperature or 0,
            top_p=options.top_p or 1,
            seed=secrets.randbelow(SEEDS) if options.seed is None else options.seed % SEEDS,
            end_tokens=() if options.ignores_eos else self.eos_ids,
            batch_ms=min(self.batch_ms, MAX_BATCH_MS_WITH_STOPS) if options.stops else self.batch_ms,
        )

    def _admit(self, tokens: list[int], cap: int | None) -> int:
        if not tokens:
            raise ApiError(400, "The prompt is empty.", param="prompt")
        if max(tokens) >= self.vocabulary:
            raise ApiError(400, f"The prompt holds token {max(tokens)}, which the model lacks. Check the tokenizer.")
        if len(tokens) + (cap or 1) > self.window:
            raise ApiError(
                400,
                f"The prompt ({len(tokens)} tokens) plus the cap ({cap or 1}) exceeds the window of {self.window}. "
                "Shorten either, or use an export with a larger window.",
                code="context_overflow",
            )
        return cap or self.window - len(tokens)


def _read_tokens(batch: Sequence[Sampled], sampling: Sampling, stream: TextStream, result: Generation) -> None:
    """Add tokens to the result, up to an end token or a stop string. Any after those are dropped."""
    for token, instant in batch:
        result.sampled.append(instant)
        ended = token in sampling.end_tokens
        if not ended:
            result.add_text(stream.add(token))
        if ended or stream.stopped:
            result.finish_reason = "stop"
            return
