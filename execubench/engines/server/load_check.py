"""Checks that a model is called as it was exported: a text must give the same logits in chunks and token by token."""

import math
from collections.abc import Sequence

from execubench.engines.server.decoder import Decoder
from execubench.errors import ExecubenchError

TEXT = (
    "The Rays of Light which differ in Colour, differ also in Degrees of Refrangibility, and the Sun is made of them."
)
PIECES = 3
PIECE_TOKENS = 6
# The most by which the two may differ, as a share of the logits' spread. docs/models.md has the measurements.
FLOAT32_LIMIT = 0.02
QUANTIZED_LIMIT = 0.4
# Enough for the figure, and quick where a vocabulary has a quarter of a million tokens.
MAX_COMPARED = 4096


def check_calling(decoder: Decoder, tokens: Sequence[int], name: str) -> float | None:
    """Return by how much the two ways differ, or raise if that is too much. None if the model has only one way."""
    metadata = decoder.metadata
    convention = metadata.convention
    if convention.chunk == 1 or convention.cache == "none":
        return None
    tokens = tokens[: min(PIECES * PIECE_TOKENS, convention.window - 1)]
    starts = range(0, len(tokens), PIECE_TOKENS)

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
    limit = FLOAT32_LIMIT if metadata.is_float32 else QUANTIZED_LIMIT
    if difference > limit:
        raise ExecubenchError(
            f"{name} is being called wrongly, so its text would be wrong. It was taken to have {convention}. But a "
            f"text gives other logits in chunks than token by token: they differ by {difference:.0%} of their spread, "
            f"and rounding explains {limit:.0%}. Export it as docs/models.md says, or use `--workload tensor`."
        )
    return difference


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
