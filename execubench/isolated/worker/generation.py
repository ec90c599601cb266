"""The commands for a language model.

ExecuTorch's own TextLLMRunner is not used: from Python it can't ignore the end token, aborts on a character that is
split over tokens, fails on prompts longer than its chunk, and times in whole milliseconds of the wall clock.
"""

import math
import time
from typing import Any

import numpy as np

from execubench.isolated.worker.connection import MAX_INTEGER, Connection, Request, RequestError
from execubench.isolated.worker.model import LoadedModel, Logits, ModelCaller

MASK = 2**64 - 1

MAX_BATCH_MS = 3_600_000
MAX_TEMPERATURE = 100
NS_PER_MS = 1_000_000

MAX_TOP = 1024
# What a token gets that the model rules out.
LOWEST = float(np.finfo(np.float32).min)


def index_of_largest(logits: Logits) -> int:
    best = int(logits.argmax())  # The first NaN, if there is one.
    if not math.isfinite(logits[best]):
        raise RequestError("The model's logits are not finite, so the export is damaged")
    return best


class TokenSampler:
    """The built-in runner has the same algorithm, so a seed gives the same tokens on both."""

    def __init__(self, temperature: float, top_p: float, seed: int) -> None:
        self._temperature = temperature
        self._top_p = top_p
        self._state = seed

    def choose(self, logits: Logits) -> int:
        best = index_of_largest(logits)
        if not self._temperature:
            return best
        order = np.argsort(-logits, kind="stable") if self._top_p < 1 else np.arange(len(logits))
        cumulative = np.cumsum(np.exp((logits[order].astype(np.float64) - logits[best]) / self._temperature))
        threshold = self._next_uniform() * self._top_p * cumulative[-1]
        return int(order[np.searchsorted(cumulative[:-1], threshold, side="right")])

    def _next_uniform(self) -> float:
        """Draw from SplitMix64, scaled to [0, 1)."""
        self._state = (self._state + 0x9E3779B97F4A7C15) & MASK
        mixed = self._state
        mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & MASK
        mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & MASK
        mixed ^= mixed >> 31
        return math.ldexp(mixed >> 11, -53)


class UnsentTokens:
    """Sampled tokens that have not been sent yet. The request's time starts when this is made."""

    def __init__(self) -> None:
        self._start = {"start_wall_ms": time.time_ns() // NS_PER_MS, "start_ns": time.monotonic_ns()}
        self._sampled: list[tuple[int, int, int]] = []

    def add(self, token: int, sampled_ns: int) -> None:
        self._sampled.append((token, sampled_ns, time.time_ns() // NS_PER_MS))

    def take(self) -> dict[str, Any]:
        """Return them as a reply, and forget them."""
        names = ("tokens", "monotonic_ns", "wall_ms")
        columns = {name: [each[index] for each in self._sampled] for index, name in enumerate(names)}
        self._sampled = []
        return {**self._start, **columns}


def feed(model: LoadedModel, request: Request, connection: Connection) -> None:
    caller = ModelCaller(model, request, connection)
    logits = caller.feed(caller.read_tokens(request))
    connection.send({"held": caller.position}, b"" if logits is None else logits.tobytes())


def generate(model: LoadedModel, request: Request, connection: Connection) -> None:
    caller = ModelCaller(model, request, connection)
    unseen = caller.read_tokens(request)
    # The last sampled token does not enter the cache.
    cap = request.integer("cap", 1, caller.window - caller.position - len(unseen) + 1)
    end_tokens = request.integers("end_tokens", 0, MAX_INTEGER)
    batch_ns = request.integer("batch_ms", 0, MAX_BATCH_MS) * NS_PER_MS
    temperature = request.real("temperature", 0, MAX_TEMPERATURE)
    sampler = TokenSampler(temperature, request.real("top_p", 0, 1), request.integer("seed", 0, MAX_INTEGER))
    banned = _optional_tokens(request, "banned", caller.vocabulary)
    banned_now = banned + _optional_tokens(request, "banned_first", caller.vocabulary)

    finish = "length"
    sent_ns = 0
    batch = UnsentTokens()
    for _ in range(cap):
        logits = caller.feed(unseen)
        if logits is None:
            finish = "cancelled"
            break
        if banned_now:
            logits = logits.copy()
            logits[banned_now] = -math.inf
        banned_now = banned
        token = sampler.choose(logits)
        now_ns = time.monotonic_ns()
        batch.add(token, now_ns)
        if token in end_tokens:
            finish = "stop"
            break
        if not connection.batching or now_ns - sent_ns >= batch_ns:
            connection.send(batch.take())
            sent_ns = now_ns
        unseen = [token]
    connection.send({**batch.take(), "finish": finish, "held": caller.position})


def _optional_tokens(request: Request, name: str, vocabulary: int) -> list[int]:
    return request.integers(name, 0, vocabulary - 1) if request.values(name) else []


def score(model: LoadedModel, request: Request, connection: Connection) -> None:
    """Report how likely the model finds given tokens."""
    caller = ModelCaller(model, request, connection)
    tokens = caller.read_tokens(request)
    prompt = request.integer("prompt_tokens", 1, len(tokens) - 1)
    top = request.integer("top", 0, MAX_TOP)
    watched = request.integers("watched", 0, caller.vocabulary - 1)
    if len(watched) % (len(tokens) - prompt):
        raise RequestError("The request's `watched` does not have as many tokens for each position")

    top_tokens: list[int] = []
    values: list[float] = []
    unseen = tokens[:prompt]
    for token, others in zip(tokens[prompt:], np.array_split(watched, len(tokens) - prompt), strict=True):
        logits = caller.feed(unseen)
        if logits is None:
            break
        shifted = logits.astype(np.float64) - logits[index_of_largest(logits)]
        log_probabilities = np.maximum(shifted - np.log(np.exp(shifted).sum()), LOWEST)
        likeliest = np.argsort(-logits, kind="stable")[:top].tolist()
        top_tokens += likeliest
        values += log_probabilities[[token, *likeliest, *others]].tolist()
        unseen = [token]
    connection.send({"top_tokens": top_tokens, "held": caller.position}, np.array(values, np.float32).tobytes())
