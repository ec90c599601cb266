"""A reference's predictions, cut down to what a row can hold. They are computed once, and kept in the cache."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.special import log_softmax

from execubench.common.files import write_text
from execubench.common.hashing import sha256_json
from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError
from execubench.models.reference import Logits, Passage, Reference
from execubench.schemas.protocol import MEASUREMENT_VERSION
from execubench.workloads.fidelity.divergence import SAMPLED_TOKENS, TOP_TOKENS

log = logging.getLogger(__name__)

# In place of minus infinity, which JSON lacks.
LOWEST = -1e4
DECIMALS = 7

Expectation = dict[str, Any]


def expectations_key(reference: Reference, passages: Sequence[Passage]) -> str:
    return sha256_json(
        [reference.identity, MEASUREMENT_VERSION, TOP_TOKENS, SAMPLED_TOKENS, [vars(each) for each in passages]]
    )


def expectations(reference: Reference, passages: Sequence[Passage]) -> list[list[Expectation]]:
    """Return for each passage what the reference expects at each of its tokens."""
    file = cache_dir("references") / f"{expectations_key(reference, passages)}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(file.read_bytes())
        if kept["sha256"] == sha256_json(kept["passages"]):
            return list(kept["passages"])
    log.info("Running the reference, %s, on %d passages (once)", reference.name, len(passages))
    random = np.random.RandomState(0)  # Its stream is frozen, so any numpy repeats it.
    found = [
        [_expectation(row, token, random) for row, token in zip(rows, passage.tokens, strict=True)]
        for rows, passage in zip(reference.logits(passages), passages, strict=True)
    ]
    write_text(file, json.dumps({"sha256": sha256_json(found), "passages": found}))
    return found


def _expectation(logits: Logits, token: int, random: np.random.RandomState) -> Expectation:
    """Keep the likeliest tokens, and a sample of the others that is drawn by their probability."""
    values = np.asarray(logits, dtype=np.float64)
    if not np.isfinite(values.max()):
        raise ExecubenchError("The reference gives logits that are NaN or infinite. Check its weights.")
    log_probabilities = np.maximum(log_softmax(values), LOWEST)
    order = np.argsort(-log_probabilities, kind="stable")
    rest = order[TOP_TOKENS:]
    sampled = random.choice(rest, SAMPLED_TOKENS, p=np.exp(log_softmax(log_probabilities[rest])))
    watched = [*order[:TOP_TOKENS].tolist(), *sampled.tolist()]
    return {
        "own": round(float(log_probabilities[token]), DECIMALS),
        "watched": watched,
        "log_probabilities": log_probabilities[watched].round(DECIMALS).tolist(),
        "rest": float(np.exp(log_probabilities[rest]).sum()),
    }
