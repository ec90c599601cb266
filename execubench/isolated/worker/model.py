"""The loaded methods of a program, and calling a language model as a request says: token ids in, logits out."""

import math
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from execubench.isolated.native import bindings
from execubench.isolated.worker.connection import Connection, Request, RequestError
from execubench.isolated.worker.embedder import Embedder
from execubench.isolated.worker.sampler import Logits
from execubench.pte.method import Method, Value
from execubench.pte.program import read_program

FIRST_CACHE_INPUT = 3
# A mask's values for a place that a token sees, and for one that it does not.
MASK_VALUES = {"uint8": (255, 0), "uint16": (65535, 0)}
FLOAT_MASK_VALUES = (0, -65504)

MAX_WINDOW = 2**31 - 1
DECODE_METHOD = 0
PREFILL_METHOD = 1


def capacity_of(method: Method) -> int:
    mask = method.inputs[1].shape if len(method.inputs) > FIRST_CACHE_INPUT else ()
    if len(mask) < 2 or mask[-1] <= mask[-2]:
        raise RequestError("The method does not take a mask and a cache as Qualcomm's static LLMs do")
    return mask[-1] - mask[-2]


class CallerCache:
    """The built-in runner's caller_cache.h describes the layout."""

    def __init__(self, decode: Method) -> None:
        caches = decode.inputs[FIRST_CACHE_INPUT:]
        self._views = [torch.zeros(each.shape, dtype=getattr(torch, str(each.dtype))) for each in caches]
        self._memory = [view.reshape(-1) for view in self._views]
        # Keys come first, and have the tokens on their last axis.
        self._token_axes = [-1 if index < len(caches) // 2 else -2 for index in range(len(caches))]
        self._capacity = capacity_of(decode)

    def inputs(self, method: Method, held: int, tokens: Any, positions: Any) -> list[Any]:
        """Lay the first ``held`` tokens out for a method, and return its inputs with these tokens and positions."""
        if held >= capacity_of(method):
            raise RequestError("The cache is full")
        if capacity_of(method) != self._capacity:
            self._lay_out(method, min(held, self._capacity))
        return [tokens, self._mask(method, held), positions, *self._views]

    def store(self, outputs: Sequence[Any], held: int, count: int) -> None:
        """Copy the keys and values of the chunk's first ``count`` tokens to the places from ``held`` on."""
        for view, axis, update in zip(self._views, self._token_axes, outputs[1:], strict=True):
            view.narrow(axis, held, count).copy_(update.narrow(axis, 0, count))

    def _lay_out(self, method: Method, kept: int) -> None:
        for index, value in enumerate(method.inputs[FIRST_CACHE_INPUT:]):
            axis = self._token_axes[index]
            entries = self._views[index].narrow(axis, 0, kept).clone()
            self._views[index] = self._memory[index][: math.prod(value.shape)].view(value.shape)
            self._views[index].narrow(axis, 0, kept).copy_(entries)
        self._capacity = capacity_of(method)

    def _mask(self, method: Method, held: int) -> Any:
        """Return the mask by which a token sees those that are held, and the chunk up to itself."""
        mask = method.inputs[1]
        columns = torch.arange(mask.shape[-1])
        rows = torch.arange(mask.shape[-2]).unsqueeze(1)
        seen = (columns < held) | ((columns >= self._capacity) & (columns <= self._capacity + rows))
        values = MASK_VALUES.get(str(mask.dtype), FLOAT_MASK_VALUES)
        return torch.where(seen, *values).to(getattr(torch, str(mask.dtype))).reshape(mask.shape)


class LoadedModel:
    """A method is known by its place among those that the request named."""

    def __init__(self, request: Request) -> None:
        self._names = request.values("method") or [request.text("method")]
        self._path = request.text("program")
        self._options: dict[str, Any] = {}
        if request.integer("profile", 0, 1):
            self._options["enable_etdump"] = True
        if request.values("data"):
            self._options["data_path"] = request.text("data")
        self._are_apart = bool(request.values("apart"))
        self._signatures: list[Method] = []
        self._caller_cache: CallerCache | None = None
        self.first_run_ns = 0
        self.reset()

    def signature(self, method: int) -> Method:
        """Return a method as the file describes it. The bindings don't say which inputs are scalars."""
        if not self._signatures:
            methods = read_program(Path(self._path)).methods
            self._signatures = [methods[name] for name in self._names]
        return self._signatures[method]

    @property
    def caller_cache(self) -> CallerCache:
        """The KV cache of a model that leaves it to its caller. It is made at the first call."""
        self._caller_cache = self._caller_cache or CallerCache(self.signature(0))
        return self._caller_cache

    def reset(self) -> None:
        """Load the methods again, which is the only way to clear a recurrent state."""
        self.context: Any = None
        """An encoder's output, which the calls that follow take as their second input."""
        self.methods: list[Any] = []
        self._program: Any = bindings()._load_program(self._path, **self._options)
        # The methods of one program share their memory, so another would write over a decoder's cache.
        self._others = [
            bindings()._load_program(self._path, **self._options) if self._are_apart else self._program
            for _ in self._names[1:]
        ]
        programs = [self._program, *self._others]
        self.methods = [program.load_method(name) for program, name in zip(programs, self._names, strict=True)]

    def etdump(self) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "etdump")
            if "enable_etdump" in self._options:
                self._program.write_etdump_result_to_file(str(file), os.devnull)
            if not file.exists():
                raise RequestError("The method was loaded without a profile, or this ExecuTorch is older than 1.5.1")
            return file.read_bytes()


class IntegerInput:
    """An input of whole numbers.

    Each step evicts Python from the processor's caches, so its tensor is made again only when its length changes.
    """

    def __init__(self, signature: Value) -> None:
        if signature.dtype not in ("int32", "int64"):
            raise RequestError("The method's tokens and position are not int32 or int64")
        self._signature = signature
        self._array = np.zeros(0, signature.dtype)
        self._tensor: Any = None

    def filled(self, values: Sequence[int], length: int) -> Any:
        """Return a tensor with the values along its last axis, and zeros after them up to ``length``."""
        if length != self._array.size:
            self._array = np.zeros(length, self._signature.dtype)
            rank = len(self._signature.shape)
            self._tensor = torch.from_numpy(self._array).reshape([*[1] * (rank - 1), length] if rank else [])
        self._array[: len(values)] = values
        self._array[len(values) :] = 0
        return self._tensor


class ModelCaller:
    def __init__(self, model: LoadedModel, request: Request, connection: Connection) -> None:
        self._model = model
        self._connection = connection
        self.window = request.integer("window", 1, MAX_WINDOW)
        self._chunk = request.integer("chunk", 1, MAX_WINDOW)
        self._each_position = request.integer("each_position", 0, 1)
        self._padded = request.integer("padded", 0, 1)
        self._selects_logits = request.integer("selects_logits", 0, 1)
        self._logit_scale = request.real("logit_scale", 0, float(np.finfo(np.float32).max))
        self._logit_zero_point = request.integer("logit_zero_point", 0, 2**16 - 1)
        cache = request.text("cache")
        steps = {"own": self._feed_own_cache, "caller": self._feed_caller_cache, "none": self._feed_without_cache}
        if cache not in steps:
            raise RequestError("The request's `cache` is unknown")
        self._feed_chunk = steps[cache]
        self.position = request.integer("position", 0, 0 if cache == "none" else self.window - 1)

        inputs = model.signature(DECODE_METHOD).inputs
        has_context = model.context is not None
        if cache != "caller" and len(inputs) != (1 if cache == "none" else 2 + self._selects_logits + has_context):
            raise RequestError("The method does not take the inputs of this convention")
        self._has_prefill = bool(request.values("has_prefill"))
        self._embedder = None
        tokens = model.signature(PREFILL_METHOD if self._has_prefill else DECODE_METHOD).inputs[0]
        if request.values("embedding_method"):
            signatures = list(map(model.signature, range(len(model.methods))))
            self._embedder = Embedder(signatures, self._run, request, self.position)
            self._feed_chunk = self._feed_embeddings
            tokens = signatures[self._embedder.embedding_method].inputs[0]
        self._tokens = IntegerInput(tokens)
        self._most_tokens = max(tokens.shape, default=1)
        self._position_first = bool(self._embedder) and "int" in str(inputs[0].dtype)
        if cache != "caller" and self._padded and tokens.shape[-1:] != (self._chunk,):
            raise RequestError("The request's `chunk` is not the method's")
        if self._position_first:
            self._positions = IntegerInput(inputs[0])
        elif cache != "none":
            self._positions = IntegerInput(inputs[2 if cache == "caller" or has_context else 1])
        self._text: list[int] = []

    @property
    def vocabulary(self) -> int:
        return self._model.signature(DECODE_METHOD).outputs[0].shape[-1]

    @property
    def encoder_ns(self) -> int:
        return self._embedder.encoder_ns if self._embedder else 0

    def read_tokens(self, request: Request) -> list[int]:
        tokens = request.integers("tokens", 0, self.vocabulary - 1)
        if not 0 < len(tokens) <= self.window - self.position:
            raise RequestError("The request's `tokens` is empty, or does not fit the window")
        return tokens

    def feed(self, tokens: Sequence[int]) -> Logits | None:
        """Run tokens chunk by chunk, and return the logits after the last. None if the client cancels first."""
        while tokens:
            if self._connection.cancelled:
                return None
            count, logits = self._feed_chunk(tokens)
            self.position += count
            tokens = tokens[count:]
        return logits

    def _feed_own_cache(self, tokens: Sequence[int]) -> tuple[int, Logits]:
        """Run the next chunk. Return how many tokens it took, and the logits after the last."""
        piece = tokens[: self._chunk]
        length = self._chunk if self._padded else len(piece)
        inputs = [self._tokens.filled(piece, length), self._position_tensor(length)]
        if self._model.context is not None:
            inputs.insert(1, self._model.context)
        if self._selects_logits:
            inputs.append(torch.tensor([len(piece) - 1]))
        method = PREFILL_METHOD if self._has_prefill and len(piece) > 1 else DECODE_METHOD
        return len(piece), self._logits(self._run(method, inputs)[0], len(piece))

    def _feed_embeddings(self, tokens: Sequence[int]) -> tuple[int, Logits]:
        assert self._embedder
        most = min(self._chunk, len(tokens))
        if text := min(self._embedder.text_ahead(self.position, most), self._most_tokens):
            rows = self._embedder.embed(self._tokens.filled(tokens[:text], text))
        else:
            rows = self._embedder.encode(self.position, most)
        count = rows.shape[1]
        inputs = [rows, self._position_tensor(count)]
        return count, self._logits(self._run(DECODE_METHOD, inputs[::-1] if self._position_first else inputs)[0], count)

    def _feed_caller_cache(self, tokens: Sequence[int]) -> tuple[int, Logits]:
        model = self._model
        # The prefill method's cache is shorter, so the end of a long prompt goes through the other.
        prefills = (
            len(tokens) > 1
            and len(model.methods) > PREFILL_METHOD
            and self.position < capacity_of(model.signature(PREFILL_METHOD))
        )
        method = PREFILL_METHOD if prefills else DECODE_METHOD
        signature = model.signature(method)
        length = signature.inputs[0].shape[-1]
        piece = tokens[: min(length, max(capacity_of(signature) - self.position, 0))]

        cache = model.caller_cache
        tensors = (self._tokens.filled(piece, length), self._position_tensor(length))
        outputs = self._run(method, cache.inputs(signature, self.position, *tensors))
        cache.store(outputs, self.position, len(piece))
        return len(piece), self._logits(outputs[0], len(piece))

    def _feed_without_cache(self, tokens: Sequence[int]) -> tuple[int, Logits]:
        self._text += tokens
        if len(self._text) > self._chunk:
            raise RequestError("The text is longer than the method takes")
        text = self._tokens.filled(self._text, self._chunk if self._padded else len(self._text))
        return len(tokens), self._logits(self._run(DECODE_METHOD, [text])[0], len(self._text))

    def _position_tensor(self, length: int) -> Any:
        count = length if self._each_position else 1
        return self._positions.filled(range(self.position, self.position + count), count)

    def _run(self, method: int, inputs: list[Any]) -> Any:
        started_ns = time.monotonic_ns()
        try:
            outputs = self._model.methods[method](inputs, clone_outputs=False)
        except RuntimeError:
            self._model.reset()  # A method that has failed refuses to run again.
            raise
        if method == DECODE_METHOD or not self._embedder:
            self._model.first_run_ns = self._model.first_run_ns or time.monotonic_ns() - started_ns
        return outputs

    def _logits(self, output: Any, count: int) -> Logits:
        """Return the logits of the last of ``count`` real tokens. There is one row, or one for each and any padding."""
        rows = output.reshape(-1, output.shape[-1])
        row = rows[min(len(rows), count) - 1].float()
        if not output.is_floating_point():
            row = (row - self._logit_zero_point) * self._logit_scale
        logits: Logits = row.numpy()
        return logits
