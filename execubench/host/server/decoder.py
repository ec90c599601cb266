"""A loaded LLM and the tokens in its KV cache.

ExecuTorch's own TextLLMRunner is not used: from Python it can't ignore the end token, aborts on a character that is
split over tokens, fails on prompts longer than its chunk, and times in whole milliseconds of the wall clock.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from execubench.errors import ExecubenchError
from execubench.host.server.native import bindings
from execubench.pte.codes import describe_failure
from execubench.pte.program import Program

Logits = NDArray[np.float32]

INT32 = 3
RING_BUFFER_OPERATOR = "llama::update_cache_with_indices"


class RunnerError(ExecubenchError):
    """The runtime failed."""


class Decoder:
    def __init__(self, path: Path, threads: int) -> None:
        native = bindings()
        import torch

        self._path = path
        self._from_numpy, self._float32 = torch.from_numpy, torch.float32
        native._unsafe_reset_threadpool(threads)
        self.threads: int = native._threadpool_get_thread_count()
        self.held: list[int] = []
        self._load()
        meta = self._program.method_meta("forward")
        if meta.num_inputs() != 2:
            raise RunnerError(
                f"`forward` of {path.name} takes {meta.num_inputs()} inputs, not tokens and a position. "
                "Use an export made for ExecuTorch's text runner."
            )
        # The input's own bound, since export_llm makes it one less than get_max_seq_len says.
        self.chunk: int = meta.input_tensor_meta(0).sizes()[-1]
        self._dtypes = [np.int32 if meta.input_tensor_meta(i).dtype() == INT32 else np.int64 for i in range(2)]
        self._resets_at_zero = self._can_rewind = True
        self._shape_inputs(1)

    def learn_cache_rules(self, program: Program) -> int:
        """Find out by trial what state the model keeps, and return its vocabulary size.

        A plain KV cache can be written again from any position. A recurrent state (LFM2's, say) can't, and some
        exports don't clear it at position 0 either, so that only loading again gives a cold start.
        """
        first, second = self._forward([0], 0).copy(), self._forward([1], 1).copy()
        self._forward([2], 2)
        rewinds = np.array_equal(second, self._forward([1], 1))
        self._can_rewind = rewinds and RING_BUFFER_OPERATOR not in program.methods["forward"].operators
        self._resets_at_zero = np.array_equal(first, self._forward([0], 0))
        self.held = [0]
        self.clear()
        return len(first)

    def clear(self) -> None:
        if self.held and not self._resets_at_zero:
            self._load()
        self.held = []

    def keep_prefix_of(self, prompt: Sequence[int]) -> int:
        """Keep what the cache holds of this prompt, and return its length. The last token must run, to give logits."""
        pairs = zip(self.held, prompt[:-1], strict=False)
        shared = next((i for i, (old, new) in enumerate(pairs) if old != new), min(len(self.held), len(prompt) - 1))
        if shared and (self._can_rewind or shared == len(self.held)):
            del self.held[shared:]
        else:
            self.clear()
        return len(self.held)

    def feed(self, tokens: Sequence[int], between_chunks: Callable[[], None]) -> Logits:
        """Append tokens to the cache, and return the logits that follow the last. The next call overwrites them."""
        for start in range(0, len(tokens), self.chunk):
            between_chunks()
            piece = tokens[start : start + self.chunk]
            position = len(self.held)
            try:
                logits = self._forward(piece, position)
            except RunnerError:
                self.held = [-1]  # Matches no prompt, so the next request starts cold.
                raise
            self.held += piece
        return logits

    def _load(self) -> None:
        self._method: Any = None
        try:
            self._program: Any = bindings()._load_program(str(self._path))
            self._method = self._program.load_method("forward")
        except RuntimeError as error:
            raise RunnerError(f"{self._path.name} does not load. {describe_failure(str(error))}") from error

    def _shape_inputs(self, length: int) -> None:
        self._tokens, self._position = np.zeros((1, length), self._dtypes[0]), np.zeros(1, self._dtypes[1])
        self._inputs = [self._from_numpy(array) for array in (self._tokens, self._position)]

    def _forward(self, tokens: Sequence[int], position: int) -> Logits:
        """Each step evicts Python from the processor's caches, so nothing is allocated or copied that need not be."""
        if len(tokens) != self._tokens.size:
            self._shape_inputs(len(tokens))
        self._tokens[0], self._position[0] = tokens, position
        try:
            output = self._method(self._inputs, clone_outputs=False)[0]
        except RuntimeError as error:
            raise RunnerError(f"{self._path.name} failed to run. {describe_failure(str(error))}") from error
        rows = (output if output.dtype is self._float32 else output.float()).numpy()
        logits: Logits = rows.reshape(-1, rows.shape[-1])[-1]
        return logits
