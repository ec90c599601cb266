"""Scores given tokens on a runner."""

from execubench.engines.base import Clock, Score, failed, opening
from execubench.engines.server.decoder import Decoder
from execubench.engines.wire.runner import RunnerError
from execubench.schemas.request import Exchange


def score_on(decoder: Decoder, request: Score, timeout_s: float, clock: Clock) -> Exchange:
    started_ns = clock()
    length = len(request.prompt) + len(request.tokens)
    if length > decoder.metadata.window:
        problem = f"The request has {length} tokens, and the window {decoder.metadata.window}."
        return failed(request, started_ns, clock, "overflow", problem)
    try:
        scored = decoder.score(request, timeout_s)
    except RunnerError as error:
        return failed(request, started_ns, clock, error.status, str(error))
    known = opening(request, started_ns)
    return Exchange(**known, ended_ns=clock(), status="ok", prompt_tokens=len(request.prompt), scored=scored)
