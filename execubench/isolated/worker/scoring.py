"""How likely a language model finds given tokens."""

import numpy as np

from execubench.isolated.worker.caller import ModelCaller
from execubench.isolated.worker.connection import Connection
from execubench.isolated.worker.model import LoadedModel
from execubench.isolated.worker.request import Request, RequestError
from execubench.isolated.worker.sampler import index_of_largest

MAX_TOP = 1024
# What a token gets that the model rules out.
LOWEST = float(np.finfo(np.float32).min)


def score(model: LoadedModel, request: Request, connection: Connection) -> None:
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
