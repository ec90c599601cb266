"""The token loop, and its clocks."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from execubench.host.server.api import ApiError, Options
from execubench.host.server.decoder import Decoder, Logits, RunnerError
from execubench.host.server.text_stream import TextStream
from execubench.models.tokenizer import Tokenizer


class Listener(Protocol):
    def text(self, piece: str) -> None: ...

    def check_connected(self) -> None:
        """Raises ``ConnectionError`` if nobody waits for the reply any more."""


class Instant(NamedTuple):
    monotonic_ns: int
    wall_ms: int

    @classmethod
    def now(cls) -> "Instant":
        return cls(time.monotonic_ns(), time.time_ns() // 1_000_000)


@dataclass
class Generation:
    prompt: str
    started: Instant
    prompt_tokens: int
    cached_tokens: int
    sampled: list[Instant] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    first_text_ns: int | None = None
    finish_reason: Literal["stop", "length"] = "length"

    def deliver(self, piece: str, listener: Listener) -> None:
        if piece:
            self.first_text_ns = self.first_text_ns or time.monotonic_ns()
            self.pieces.append(piece)
            listener.text(piece)


@dataclass(frozen=True)
class Generator:
    decoder: Decoder
    tokenizer: Tokenizer
    window: int
    vocabulary: int
    eos_ids: frozenset[int]

    def generate(self, prompt: str, raw: bool, options: Options, listener: Listener) -> Generation:
        started = Instant.now()
        tokens = self.tokenizer.encode_raw(prompt) if raw else self.tokenizer.encode(prompt)
        cap = self._admit(tokens, options.cap)
        # Emptying the cache may mean loading the model again, which is no part of the time to the first token.
        before = Instant.now()
        cached = self.decoder.keep_prefix_of(tokens if options.x_execuserve.cache == "on" else tokens[:1])
        started = Instant(*(at + now - then for at, now, then in zip(started, Instant.now(), before, strict=True)))
        result = Generation(prompt, started, len(tokens), cached)
        stream = TextStream(self.tokenizer, options.stops, tokens[-1:] if raw else ())
        choose = _chooser(options)
        unseen = tokens[cached:]
        while len(result.sampled) < cap and result.finish_reason != "stop":
            token = choose(self.decoder.feed(unseen, listener.check_connected))
            result.sampled.append(Instant.now())
            ended = token in self.eos_ids and not options.ignores_eos
            if not ended:
                result.deliver(stream.add(token), listener)
            if ended or stream.stopped:
                result.finish_reason = "stop"
            unseen = [token]
        result.deliver(stream.finish(), listener)
        return result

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


def _chooser(options: Options) -> Callable[[Logits], int]:
    if not options.temperature:
        return _greedy
    temperature, top_p = options.temperature, options.top_p or 1.0
    random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)

    def sample(logits: Logits) -> int:
        weights = np.exp((logits.astype(np.float64) - logits[_greedy(logits)]) / temperature)
        order = np.argsort(-weights) if top_p < 1 else np.arange(len(weights))
        cumulative = np.cumsum(weights[order])
        return int(order[np.searchsorted(cumulative, random.random() * top_p * cumulative[-1])])

    return sample


def _greedy(logits: Logits) -> int:
    token = int(logits.argmax())
    if not math.isfinite(logits[token]):
        raise RunnerError("The model's logits are not finite, so the export is damaged. Export it again.")
    return token
