"""KL(reference, model) at one position, from the log-probabilities of a few tokens.

The reference's likeliest tokens give their part of the sum exactly. The part of all the others is estimated, without
bias, from a sample of them.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

TOP_TOKENS = 32
SAMPLED_TOKENS = 16
# What float32 log-probabilities can say of the probability that is left over.
RESOLUTION = 1e-7


class Divergence(NamedTuple):
    estimate: float
    lower_bound: float
    """With all other tokens taken as one. It rests on no sample."""


def divergence(expected: Mapping[str, Any], found: Sequence[float]) -> Divergence:
    """``found`` holds the model's log-probabilities of the tokens that the reference watches."""
    pairs = list(zip(expected["log_probabilities"], found, strict=True))
    top = pairs[:TOP_TOKENS]
    exact = sum(math.exp(theirs) * (theirs - ours) for theirs, ours in top)
    rest = expected["rest"]
    sampled = rest * fmean(theirs - ours for theirs, ours in pairs[TOP_TOKENS:])
    own_rest = max(1 - sum(math.exp(ours) for _, ours in top), RESOLUTION)
    as_one = rest * math.log(rest / own_rest) if rest else 0
    return Divergence(exact + sampled, exact + as_one)
