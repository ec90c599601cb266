"""For a decoder that takes embeddings: those of tokens, and an encoder's rows for pictures and clips."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from execubench.isolated.worker.connection import MAX_INTEGER, Request, RequestError, parse_number
from execubench.isolated.worker.inputs import read_tensor
from execubench.pte.method import Method


class Media(NamedTuple):
    start: int
    end: int
    tensor: Any


class Embedder:
    """The built-in runner's embedder.h describes its calls."""

    def __init__(
        self, signatures: list[Method], run: Callable[[int, list[Any]], Any], request: Request, position: int
    ) -> None:
        self._run = run
        self.embedding_method = request.integer("embedding_method", 0, len(signatures) - 1)
        self.encoder_ns = 0
        self._media = deque[Media]()
        self._encoded: Any = None
        for field in request.values("media"):
            self._encoder_method = request.integer("encoder_method", 0, len(signatures) - 1)
            first, rows, tensor = field.split(":", 2)
            earliest = self._media[-1].end - position if self._media else 0
            start = position + parse_number(int, "media", first, earliest, MAX_INTEGER)
            end = start + parse_number(int, "media", rows, 1, MAX_INTEGER)
            self._media.append(Media(start, end, read_tensor(tensor, signatures[self._encoder_method].inputs[0])))

    def text_ahead(self, position: int, count: int) -> int:
        return min(count, max(self._media[0].start - position, 0)) if self._media else count

    def embed(self, tokens: Any) -> Any:
        return self._run(self.embedding_method, [tokens])[0].reshape(1, tokens.numel(), -1).clone()

    def encode(self, position: int, count: int) -> Any:
        media = self._media[0]
        if self._encoded is None:
            started_ns = time.monotonic_ns()
            output = self._run(self._encoder_method, [media.tensor])[0]
            self.encoder_ns += time.monotonic_ns() - started_ns
            self._encoded = output.reshape(1, -1, output.shape[-1]).clone()
            if self._encoded.shape[1] != media.end - media.start:
                raise RequestError("The encoder gave another number of rows than the prompt has places for")
        rows = self._encoded[:, position - media.start :][:, :count].clone()
        if position + rows.shape[1] == media.end:
            self._encoded = None
            self._media.popleft()
        return rows
