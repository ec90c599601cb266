"""Chooses the next token, and holds tokens until they are sent. This needs no torch."""

import math
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from execubench.isolated.worker.connection import RequestError

Logits = NDArray[np.float32]

MASK = 2**64 - 1
NS_PER_MS = 1_000_000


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
