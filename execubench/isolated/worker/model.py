"""The loaded methods of a program, and the KV cache of one that leaves it to its caller."""

import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from execubench.isolated.native import bindings
from execubench.isolated.worker.connection import Request, RequestError
from execubench.pte.method import Method
from execubench.pte.program import read_program

FIRST_CACHE_INPUT = 3
# A mask's values for a place that a token sees, and for one that it does not.
MASK_VALUES = {"uint8": (255, 0), "uint16": (65535, 0)}
FLOAT_MASK_VALUES = (0, -65504)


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
        self._signatures: list[Method] = []
        self._caller_cache: CallerCache | None = None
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
        self.methods = [self._program.load_method(name) for name in self._names]

    def etdump(self) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "etdump")
            if "enable_etdump" in self._options:
                self._program.write_etdump_result_to_file(str(file), os.devnull)
            if not file.exists():
                raise RequestError("The method was loaded without a profile, or this ExecuTorch is older than 1.5.1")
            return file.read_bytes()
