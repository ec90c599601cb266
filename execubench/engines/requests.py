"""A running engine: what it can be asked, and the endpoints that answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from execubench.devices.base import Watched
from execubench.models.tensor_task import Signature
from execubench.schemas.job import Load, RuntimeIdentity
from execubench.schemas.request import Exchange, GpuUse, Message, Status

Clock = Callable[[], int]


@dataclass(frozen=True)
class Generate:
    """One greedy generation, with thinking off."""

    prompt: str | Sequence[Message]
    """Raw text to continue, or messages for the chat template. A message may be parts: text, pictures and clips."""
    max_tokens: int
    tools: Sequence[Mapping[str, Any]] | None = None
    reuse_cache: bool = False
    ignore_eos: bool = False
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Kept in the request's record, for grading."""


@dataclass(frozen=True)
class Turn:
    """A piece of one greedy generation that ignores end tokens. Another launch can run between two pieces."""

    prompt: str | None
    """Raw text to start from, with an empty cache. None goes on from the last turn's last token."""
    max_tokens: int
    added: str = ""
    """Text that follows that token."""


@dataclass(frozen=True)
class Score:
    """The log-probabilities of given tokens, from an empty cache."""

    prompt: Sequence[int]
    """It goes through prefill."""
    tokens: Sequence[int]
    """They follow the prompt. Each is scored, and then goes through a decode step."""
    top: int = 0
    """How many of the likeliest tokens to give in the place of each."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    watched: Sequence[Sequence[int]] = ()
    """For each of the tokens, others whose log-probabilities are wanted in its place. As many for each."""
    media: Sequence[Mapping[str, Any]] = ()
    """The prompt's pictures and clips."""


@dataclass(frozen=True)
class Execute:
    """One of the job's methods, run several times on the same inputs."""

    method: str
    inputs: Sequence[Signature]
    outputs: Sequence[Signature | None]
    """None for one that is no tensor."""
    executions: int
    warmups: int
    reset: bool = False
    """Whether the method has a state, which must first be as it was when it was loaded."""
    min_ms: float = 0
    """It is executed more often where the request before shows that it would otherwise take less."""
    duration_s: float | None = None
    """It is executed for so long instead. Only counts and the total time come back."""
    fps: float | None = None
    """In that time, it runs on the newest frame at this rate, and waits if there is none."""


@dataclass(frozen=True)
class EncodeDecode:
    """An encoder run on tensors, and then greedy decoding that attends to its output, which stays on the device.

    The decoder takes one token, that output and the token's position.
    """

    encoder: str
    inputs: Sequence[Signature]
    prompt: Sequence[int]
    max_tokens: int
    end_token: int
    banned: Sequence[int] = ()
    """Tokens that are never sampled."""
    banned_first: Sequence[int] = ()
    """Those that the text can't start with either."""


Request = Generate | Turn | Score | Execute | EncodeDecode
Scorer = Callable[[Score, float, Clock], Exchange]
"""Takes a request, its timeout and the clock. A request that fails is an exchange too."""
TurnTaker = Callable[[Turn, float, Clock], Exchange]
EncoderDecoder = Callable[[EncodeDecode, float, Clock], Exchange]


@runtime_checkable
class TensorEndpoint(Protocol):
    """Something that runs a method on tensors."""

    def execute(self, request: Execute, timeout_s: float, clock: Clock) -> Exchange:
        """Run a method. A request that fails is an exchange too."""


class Endpoint(Protocol):
    """Something that generates text."""

    def generate(self, ask: Generate, timeout_s: float, clock: Clock) -> Exchange:
        """Generate text. A request that fails is an exchange too."""


@runtime_checkable
class ServerEndpoint(Endpoint, Protocol):
    """What the contract's checks also ask of a server."""

    def render(self, messages: Sequence[Message]) -> str:
        """Return the prompt that these messages would become."""

    def status(self) -> dict[str, Any]: ...

    def window(self) -> int: ...


def opening(ask: Request, started_ns: int) -> dict[str, Any]:
    """Return the fields of an exchange that are known before it is answered."""
    if isinstance(ask, Turn):
        ask = Generate(ask.prompt or ask.added, ask.max_tokens, reuse_cache=ask.prompt is None, ignore_eos=True)
    if not isinstance(ask, Generate):  # Records have the fields of a generation.
        notes = ask.notes if isinstance(ask, Score) else {}
        cap = ask.max_tokens if isinstance(ask, EncodeDecode) else 1
        return {"max_tokens": cap, "reuse_cache": False, "prompt": "", "notes": notes, "started_ns": started_ns}
    asked = {name: getattr(ask, name) for name in ("max_tokens", "reuse_cache", "ignore_eos", "notes")}
    return {**asked, "prompt" if isinstance(ask.prompt, str) else "messages": ask.prompt, "started_ns": started_ns}


def failed(ask: Request, started_ns: int, clock: Clock, status: Status, error: str) -> Exchange:
    return Exchange(**opening(ask, started_ns), ended_ns=clock(), status=status, error=error)


class Death(NamedTuple):
    what: str
    """A sentence without its end, as in "The runner crashed"."""
    advice: str = ""


PHONE_LOST = Death("The phone was disconnected", "Check its cable, and run again.")


@dataclass(frozen=True)
class RunningEngine:
    endpoint: Endpoint | TensorEndpoint
    process: Watched
    runtime: RuntimeIdentity
    load: Load
    death: Callable[[], Death | None]
    """Asked after a failed request: how the engine ended, if it has."""
    caveats: Sequence[str] = ()
    """What it can't vouch for."""
    scorer: Scorer | None = None
    turn_taker: TurnTaker | None = None
    encoder_decoder: EncoderDecoder | None = None
    rest: Callable[[], None] | None = None
    """Returns once none of its threads runs any more."""
    clear: Callable[[], None] | None = None
    """Loads the model again now, if the next request would have to."""
    runner_sha256: str | None = None
    gpu_use: Callable[[Exchange], GpuUse | None] | None = None
    """Asked after each request that succeeded."""
    first_run_ms: Callable[[], float | None] | None = None
    """For an engine that runs the model before its first request, or within it, and has timed that."""

    def send(self, request: Request, timeout_s: float, clock: Clock) -> Exchange:
        exchange = self._answer(request, timeout_s, clock)
        if self.gpu_use and exchange.status == "ok":
            return exchange.model_copy(update={"gpu": self.gpu_use(exchange)})
        return exchange

    def _answer(self, request: Request, timeout_s: float, clock: Clock) -> Exchange:
        if isinstance(request, Generate):
            assert not isinstance(self.endpoint, TensorEndpoint), "the engine was started for tensor work"
            return self.endpoint.generate(request, timeout_s, clock)
        if isinstance(request, Turn):
            assert self.turn_taker, "planning gives turns only to an engine that takes them"
            return self.turn_taker(request, timeout_s, clock)
        if isinstance(request, Score):
            assert self.scorer, "planning refuses an engine that scores no tokens"
            return self.scorer(request, timeout_s, clock)
        if isinstance(request, EncodeDecode):
            assert self.encoder_decoder, "planning refuses an engine that chains no methods"
            return self.encoder_decoder(request, timeout_s, clock)
        assert isinstance(self.endpoint, TensorEndpoint), "the engine was started for text"
        return self.endpoint.execute(request, timeout_s, clock)
