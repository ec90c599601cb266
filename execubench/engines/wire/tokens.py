"""The requests to an LLM that go as tokens, past the server."""

from dataclasses import dataclass, field, replace

from execubench.engines.requests import Clock, Score, Turn, failed, opening
from execubench.engines.server.decoder import Decoder
from execubench.engines.server.service import Service
from execubench.engines.timing import MONOTONIC_MARKS
from execubench.engines.wire.runner import RunnerError
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.request import Exchange


def score_on(service: Service, request: Score, timeout_s: float, clock: Clock) -> Exchange:
    decoder = service.decoder
    started_ns = clock()
    length = len(request.prompt) + len(request.tokens)
    if length > decoder.metadata.window:
        problem = f"The request has {length} tokens, and the window {decoder.metadata.window}."
        return failed(request, started_ns, clock, "overflow", problem)
    try:
        scored = decoder.score(replace(request, prompt=service.with_media(request.prompt, request.media)), timeout_s)
    except RunnerError as error:
        return failed(request, started_ns, clock, error.status, str(error))
    known = opening(request, started_ns)
    return Exchange(**known, ended_ns=clock(), status="ok", prompt_tokens=len(request.prompt), scored=scored)


@dataclass
class Turns:
    """One generation in turns. They go as tokens, since text may split into others when it is read again."""

    decoder: Decoder
    tokenizer: Tokenizer
    sequence: list[int] = field(default_factory=list)

    def take(self, turn: Turn, timeout_s: float, clock: Clock) -> Exchange:
        started_ns = clock()
        if turn.prompt is not None:
            self.sequence = self.tokenizer.encode_raw(turn.prompt)
        self.sequence += self.tokenizer.encode(turn.added) if turn.added else []
        known = len(self.sequence)
        try:
            cached = self.decoder.keep_prefix_of(self.sequence if turn.prompt is None else self.sequence[:1])
            sampled, started, _ = self.decoder.generate_quietly(self.sequence[cached:], turn.max_tokens, timeout_s)
        except RunnerError as error:
            return failed(turn, started_ns, clock, error.status, str(error))
        assert started
        self.sequence += [each.token for each in sampled]
        times_ns = (started.monotonic_ns, sampled[0].at.monotonic_ns, sampled[-1].at.monotonic_ns)
        return Exchange(
            **opening(turn, started_ns),
            ended_ns=clock(),
            status="ok",
            reply=self.tokenizer.decode(self.sequence[known:]),
            finish_reason="length",
            prompt_tokens=known,
            cached_tokens=cached,
            sampled_tokens=len(sampled),
            engine_stats={"monotonic": dict(zip(MONOTONIC_MARKS, times_ns, strict=True))},
        )
