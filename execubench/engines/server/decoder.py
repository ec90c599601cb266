"""An LLM that a runner has loaded: the tokens in its KV cache, and the check that it is called as it was exported."""

import math
import struct
import time
from array import array
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

from execubench.common.text import shared_length
from execubench.engines.requests import Score
from execubench.engines.wire.frames import Field, convention_fields, joined
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, Runner, RunnerError, RunnerLostError
from execubench.errors import ExecubenchError
from execubench.options import Option
from execubench.pte.llm import LlmMetadata
from execubench.schemas.request import ScoredToken

# How often the caller gets a turn while no token arrives.
WAKE_S = 0.25
# The longest wait for a token. A job's own deadline is usually far shorter.
SILENCE_TIMEOUT_S = 86_400
# The runner looks for a cancel between chunks.
CANCEL_TIMEOUT_S = 600
QUIET_BATCH_MS = 60_000
REPEAT_TOLERANCE = 1e-4
# Held after a failure. It matches no prompt, so the next request starts cold.
UNKNOWN = -1
CHECK_TEXT = (
    "The Rays of Light which differ in Colour, differ also in Degrees of Refrangibility, and the Sun is made of them."
)
PIECES = 3
PIECE_TOKENS = 6
# The most by which the two may differ, as a share of the logits' spread. Called correctly, tiny float32 models
# give under 1e-6, and SmolLM2-135M in four bits 0.04 to 0.11. With one position for a whole chunk they give over 0.57.
FLOAT32_LIMIT = 0.02
QUANTIZED_LIMIT = 0.4
# Enough for the figure, and quick where a vocabulary has a quarter of a million tokens.
MAX_COMPARED = 4096


class Instant(NamedTuple):
    """A moment on the device's two clocks."""

    monotonic_ns: int
    wall_ms: int


class Sampled(NamedTuple):
    token: int
    at: Instant


class Batch(NamedTuple):
    sampled: list[Sampled]
    started: Instant | None
    """When the runner began the prefill. None in the empty batches that come while it is silent."""
    encoder_ns: int = 0


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_p: float = 1
    seed: int = 0
    end_tokens: Collection[int] = ()
    batch_ms: int = 0
    """How long the runner holds tokens back, after ``Decoder.ask_for_batches``."""

    @property
    def fields(self) -> dict[str, Field]:
        return {**asdict(self), "end_tokens": joined(sorted(self.end_tokens))}


class Decoder:
    def __init__(self, runner: Runner, metadata: LlmMetadata) -> None:
        self.metadata = metadata
        self.held: list[int] = []
        self._runner = runner
        self._resets_at_zero = True
        self._can_rewind = True
        # By the number that stands for each of its rows in a prompt: how many those are, and its field.
        self._media: dict[int, tuple[int, str]] = {}

    def with_media(
        self, tokens: Sequence[int], row_token: int | None, media: Sequence[Mapping[str, Any]], paths: Mapping[str, str]
    ) -> list[int]:
        """Put a negative number for each row of a picture or a clip, so that the cache tells one from another."""
        numbers = []
        for part in media:
            sha256 = part["tensor"]["sha256"]
            number = UNKNOWN - 1 - int(sha256, 16)
            self._media[number] = part["rows"], f"{joined(part['tensor']['shape'])}:{paths[sha256]}"
            numbers += [number] * part["rows"]
        if not numbers:
            return list(tokens)
        if tokens.count(row_token or 0) != len(numbers):
            raise ExecubenchError("The prompt has no place for each picture or clip. Use the model's own tokenizer.")
        left = iter(numbers)
        return [next(left) if token == row_token else token for token in tokens]

    def learn_cache_rules(self, text: Sequence[int]) -> None:
        """Find out by trial what state the model keeps.

        A plain KV cache can be written again from any position. A recurrent state (LFM2's, say) can't, and some
        exports don't clear it at position 0 either, so that only loading again gives a cold start. The trial takes
        tokens of a text, since a padding token can give the same logits after any state.
        """
        if self.metadata.convention.cache == "none":
            return
        one, two, three = ([token] for token in islice(cycle(text or [0]), 1, 4))
        first = self.logits_after(one, 0)
        second = self.logits_after(two, 1)
        self.logits_after(three, 2)
        rewinds = _are_equal(second, self.logits_after(two, 1))
        self._can_rewind = rewinds and self.metadata.convention.can_rewind
        self._resets_at_zero = _are_equal(first, self.logits_after(one, 0))
        self.clear()

    def logits_after(self, tokens: Sequence[int], position: int) -> Sequence[float]:
        """Run tokens from a position, whatever the cache holds, and return the logits after the last."""
        self.held = [UNKNOWN]
        return array("f", self._runner.call("feed", LOAD_TIMEOUT_S, **self._call_fields(tokens, position)).payload)

    def logits_along(self, prompt: Sequence[int], tokens: Sequence[int]) -> Iterator[Sequence[float]]:
        """Yield the logits before each of the tokens that follow a prompt, from an empty cache."""
        self.clear()
        yield self.logits_after(prompt, 0)
        for count, token in enumerate(tokens[:-1]):
            if self.metadata.convention.cache == "none":
                yield self.logits_after([*prompt, *tokens[: count + 1]], 0)
            else:
                yield self.logits_after([token], len(prompt) + count)

    def score(self, request: Score, timeout_s: float) -> list[ScoredToken]:
        """Return how likely each token is after the prompt and the tokens before it, from an empty cache."""
        self.clear()
        self.held = [UNKNOWN]
        tokens = request.tokens
        fields = self._call_fields([*request.prompt, *tokens], 0)
        watched = [token for at_position in request.watched for token in at_position]
        reply = self._runner.call(
            "score", timeout_s, **fields, prompt_tokens=len(request.prompt), top=request.top, watched=joined(watched)
        )
        top_tokens = iter(reply.values["top_tokens"])
        top = len(reply.values["top_tokens"]) // len(tokens)  # The vocabulary may be smaller.
        rows = struct.iter_unpack(f"<{1 + top + len(watched) // len(tokens)}f", reply.payload)
        return [
            ScoredToken(
                token=token,
                log_probability=own,
                top=[(next(top_tokens), each) for each in others[:top]],
                watched=others[top:],
            )
            for token, (own, *others) in zip(tokens, rows, strict=True)
        ]

    def clear(self) -> None:
        if self.held and not self._resets_at_zero:
            self._runner.call("reset", LOAD_TIMEOUT_S)
        self.held = []

    def reload_if_needed(self) -> None:
        """Do now what would delay the next request that starts from an empty cache."""
        if not self._resets_at_zero:
            self.clear()

    def keep_prefix_of(self, prompt: Sequence[int]) -> int:
        """Keep what the cache holds of this prompt, and return its length. The last token must run, to give logits."""
        shared = shared_length(self.held, prompt[:-1])
        while shared and prompt[shared - 1] == prompt[shared] < 0:  # An encoder gives all its rows or none.
            shared -= 1
        if shared and (self._can_rewind or shared == len(self.held)):
            del self.held[shared:]
        else:
            self.clear()
        return len(self.held)

    def generate(self, tokens: Sequence[int], cap: int, sampling: Sampling) -> Generator[Batch, None, None]:
        """Append tokens to the cache, and yield the sampled ones as they arrive. Closing the generator cancels."""
        sequence = [*self.held, *tokens]
        self._runner.send("generate", **self._call_fields(tokens, len(self.held)), cap=cap, **sampling.fields)
        self.held = [UNKNOWN]
        values: dict[str, Any] = {}
        try:
            while "finish" not in values:
                deadline = time.monotonic() + SILENCE_TIMEOUT_S
                while not self._runner.has_reply(WAKE_S):
                    if time.monotonic() > deadline:
                        raise self._runner.give_up()
                    yield Batch([], None)
                values = self._receive(sequence, LOAD_TIMEOUT_S)
                yield _batch_of(values)
        except GeneratorExit:
            if "finish" not in values:
                self._cancel(sequence)
            raise

    def generate_quietly(self, tokens: Sequence[int], cap: int, timeout_s: float) -> Batch:
        """Append tokens to the cache, and return the greedy ones that follow. This process sleeps meanwhile."""
        deadline = time.monotonic() + timeout_s
        sequence = [*self.held, *tokens]
        sampling = Sampling(batch_ms=QUIET_BATCH_MS)
        self._runner.send("generate", **self._call_fields(tokens, len(self.held)), cap=cap, **sampling.fields)
        self.ask_for_batches()
        self.held = [UNKNOWN]
        sampled: list[Sampled] = []
        values: dict[str, Any] = {}
        while "finish" not in values:
            values = self._receive(sequence, deadline - time.monotonic())
            sampled += _batch_of(values).sampled
        return Batch(sampled, _batch_of(values).started)

    def ask_for_batches(self) -> None:
        """Let the runner hold tokens back for the rest of this generation."""
        self._runner.send("batch")

    def _call_fields(self, tokens: Sequence[int], position: int) -> dict[str, Field]:
        media = []
        end = 0
        for start, token in enumerate(tokens):
            if token < UNKNOWN and start >= end:
                rows, tensor = self._media[token]
                media.append(f"{start}:{rows}:{tensor}")
                end = start + rows
        text = joined([0 if token < UNKNOWN else token for token in tokens])
        return {**convention_fields(self.metadata.convention), "position": position, "tokens": text, "media": media}

    def _receive(self, sequence: list[int], timeout_s: float) -> dict[str, Any]:
        """Read one reply, and add its tokens to the sequence. The last reply says how much of that the cache holds."""
        values = self._runner.receive(timeout_s).values
        sequence += values["tokens"]
        if "finish" in values:
            self.held = [] if self.metadata.convention.cache == "none" else sequence[: values["held"]]
        return values

    def _cancel(self, sequence: list[int]) -> None:
        self._runner.send("cancel")
        try:
            while "finish" not in self._receive(sequence, CANCEL_TIMEOUT_S):
                pass
        except RunnerLostError:
            raise
        except RunnerError:  # In a step whose token nobody wants.
            return


def _batch_of(values: dict[str, Any]) -> Batch:
    sampled = map(Sampled, values["tokens"], map(Instant, values["monotonic_ns"], values["wall_ms"]))
    return Batch(list(sampled), Instant(values["start_ns"], values["start_wall_ms"]), values.get("encoder_ns", 0))


def _are_equal(first: Sequence[float], second: Sequence[float]) -> bool:
    """Say whether the same call gave the same logits. On a GPU they need not be equal in every bit."""
    return first == second or all(
        abs(one - other) <= REPEAT_TOLERANCE for one, other in zip(first, second, strict=True)
    )


def check_calling(decoder: Decoder, tokens: Sequence[int], name: str) -> float | None:
    """Check that a text gives the same logits in chunks and token by token.

    Return by how much the two ways differ, or raise if that is too much. None if the model has only one way.
    """
    metadata = decoder.metadata
    convention = metadata.convention
    if convention.chunk == 1 or convention.cache == "none":
        return None
    tokens = tokens[: min(PIECES * PIECE_TOKENS, convention.window - 1)]
    starts = range(0, len(tokens), PIECE_TOKENS)

    if convention.has_own_prefill:
        _require_one_cache(decoder, tokens[::-1], name)
    decoder.clear()
    whole = [decoder.logits_after(tokens[start : start + PIECE_TOKENS], start) for start in starts]
    decoder.clear()
    singly = {}
    for position, token in enumerate(tokens):
        singly[position // PIECE_TOKENS] = decoder.logits_after([token], position)
    decoder.clear()

    difference = sum(map(relative_difference, whole, singly.values())) / len(whole)
    if math.isnan(difference):
        raise ExecubenchError(f"{name} gives logits that are not finite. Export it again, in another precision.")
    limit = _rounding_limit(metadata)
    if difference > limit:
        raise ExecubenchError(
            f"{name} is being called wrongly, so its text would be wrong. It was taken to have {convention}. But a "
            f"text gives other logits in chunks than token by token: they differ by {difference:.0%} of their spread, "
            f"and rounding explains {limit:.0%}. Export it as docs/models.md says, "
            f"or use {Option.WORKLOAD.set_to('tensor')}."
        )
    return difference


def _rounding_limit(metadata: LlmMetadata) -> float:
    return FLOAT32_LIMIT if metadata.is_float32 else QUANTIZED_LIMIT


def _require_one_cache(decoder: Decoder, tokens: Sequence[int], name: str) -> None:
    """Check that the method that decodes sees what the one for prefill has cached."""
    decoder.clear()
    decoder.logits_after(tokens[:-1], 0)
    decoded = decoder.logits_after(tokens[-1:], len(tokens) - 1)
    decoder.clear()
    if relative_difference(decoded, decoder.logits_after(tokens, 0)) > _rounding_limit(decoder.metadata):
        decode, prefill = decoder.metadata.convention.methods
        raise ExecubenchError(
            f"In {name}, `{decode}` does not see what `{prefill}` has cached, so its text would be wrong, in "
            "ExecuTorch's own runner too. Export one `forward`, or for a backend whose methods share their state."
        )


def relative_difference(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the standard deviation of two rows' difference, over that of the second row.

    A token that both rule out, with minus infinity, is left out.
    """
    step = math.ceil(len(first) / MAX_COMPARED)
    pairs = [pair for pair in zip(first[::step], second[::step], strict=True) if pair != (-math.inf, -math.inf)]
    if not pairs:
        return 0
    difference = _deviation([one - other for one, other in pairs])
    spread = _deviation([other for _, other in pairs])
    return difference and difference / (spread or difference)


def _deviation(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / len(values))
