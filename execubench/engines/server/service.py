"""The one model that a server holds: the requests that it takes, its replies, and what it says about itself.

Text becomes tokens here, the token loop runs in the runner, and its tokens become text here again.
"""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict, Field

from execubench.devices.procfs import MEMORY_KEYS
from execubench.engines.client import REQUIRED_FEATURES
from execubench.engines.server.decoder import CHECK_TEXT, Decoder, Instant, Sampled, Sampling, check_calling
from execubench.engines.server.messages import MediaShelf, Message, Part
from execubench.engines.wire.runner import Runner, RunnerError
from execubench.errors import ExecubenchError
from execubench.models.chat_template import media_in
from execubench.models.files import ModelFiles
from execubench.models.tokenizer import TextStream, Tokenizer
from execubench.schemas.job import Load, RuntimeIdentity

ERROR_TYPES = {401: "authentication_error", 500: "server_error", 503: "server_error"}


Stop = Annotated[str, Field(min_length=1, max_length=512)]
Cap = Annotated[int, Field(gt=0)]

QUEUE_TIMEOUT_S = 120
FEATURES = [*REQUIRED_FEATURES, "effective_threads", "ignore_eos", "token_times"]

SEEDS = 2**63
# The runner does not know text, so it goes on past a stop string until the server has seen that.
MAX_BATCH_MS_WITH_STOPS = 50


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Extension(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    cache: Literal["on", "off"] = "on"
    ignore_eos: bool = False


class StreamOptions(BaseModel):
    include_usage: bool = False


class Options(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    model: str | None = None
    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool = False
    x_execuserve: Extension = Extension()

    @property
    def cap(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class ChatRequest(Options):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=128)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Prompt(NamedTuple):
    text: str
    media: Sequence[Part] = ()


class Listener(Protocol):
    def text(self, pieces: Sequence[str]) -> None: ...

    def check_connected(self) -> None:
        """Raise ``ConnectionError`` if nobody waits for the reply any more."""


@dataclass
class Generation:
    """A reply. Its instants are the device's."""

    prompt: str
    prompt_tokens: int
    cached_tokens: int
    tokenize_ns: int
    """On this machine, and before ``started``."""
    started: Instant = field(default=Instant(0, 0))
    sampled: list[Instant] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    first_text_ns: int | None = None
    """When the token was sampled that completed the first text."""
    finish_reason: Literal["stop", "length"] = "length"
    encoder_ns: int = 0

    def add_text(self, piece: str) -> None:
        if piece:
            self.first_text_ns = self.first_text_ns or self.sampled[-1].monotonic_ns
            self.pieces.append(piece)


@dataclass
class Service:
    files: ModelFiles
    runtime: RuntimeIdentity
    load: Load
    runner: Runner
    """It has the methods of the model's convention loaded."""
    key: str = field(repr=False)
    batch_ms: int
    """How long the runner may hold tokens back, once the first text is out."""
    shelf: MediaShelf

    def __post_init__(self) -> None:
        self.model_id = self.files.name
        self.created = int(time.time())
        metadata = self.files.llm
        self.tokenizer = Tokenizer(self.files.tokenizer_file)
        self.tokenizer.check_end_tokens(metadata, self.files.pte.name)
        self.decoder = Decoder(self.runner, metadata)
        sample = [token for token in self.tokenizer.encode_raw(CHECK_TEXT) if token < metadata.vocabulary]
        self.decoder.learn_cache_rules(sample)
        self.load_check = check_calling(self.decoder, sample, self.files.pte.name)
        self.eos_ids = self.tokenizer.end_ids(metadata, self.files.chat_template)
        self._runner_status = self.runner.call("status").values
        self._lane = threading.Lock()
        self._totals = Counter(completed=0, failed=0, refused=0, prompt_tokens=0, completion_tokens=0)

    @property
    def window(self) -> int:
        return self.decoder.metadata.window

    def require_model(self, name: str | None) -> None:
        known = self.model_id
        if name and name.casefold() not in (known.casefold(), self.files.pte.name.casefold()):
            message = f"There is no model {name[:200]!r}. This server holds {known!r}."
            raise ApiError(404, message, code="model_not_found", param="model")

    def render(self, request: ChatRequest) -> Prompt:
        if self.files.chat_template is None:
            message = "This model has no chat template. Use /v1/completions, or start with --chat-template."
            raise ApiError(400, message, code="no_chat_template")
        tools = None if (request.model_extra or {}).get("tool_choice") == "none" else request.tools
        try:
            messages = [message.for_template(self.shelf.prepare) for message in request.messages]
            text = self.files.chat_template.render(messages, tools, request.chat_template_kwargs)
            return Prompt(text, media_in(messages))
        except ExecubenchError as error:
            raise ApiError(400, str(error), param="messages") from error

    def generate(self, prompt: Prompt, raw: bool, options: Options, listener: Listener) -> Generation:
        if not self._lane.acquire(timeout=QUEUE_TIMEOUT_S):
            raise ApiError(503, f"Other requests held the model for {QUEUE_TIMEOUT_S} s.", code="server_overloaded")
        outcome = "failed"
        try:
            result = self._reply(prompt, raw, options, listener)
            outcome = "completed"
            self._totals.update(prompt_tokens=result.prompt_tokens, completion_tokens=len(result.sampled))
            return result
        except ApiError:
            outcome = "refused"
            raise
        except RunnerError as error:
            raise ApiError(500, str(error), code="internal_error") from error
        finally:
            self._totals[outcome] += 1
            self._lane.release()

    def _reply(self, prompt: Prompt, raw: bool, options: Options, listener: Listener) -> Generation:
        before_ns = time.monotonic_ns()
        text = prompt.text
        tokens = self.tokenizer.encode_raw(text) if raw else self.tokenizer.encode_chat(text, self.files.chat_template)
        tokenize_ns = time.monotonic_ns() - before_ns
        cap = self._admit(tokens, options.cap)
        tokens = self.with_media(tokens, prompt.media)
        cached = self.decoder.keep_prefix_of(tokens if options.x_execuserve.cache == "on" else tokens[:1])
        result = Generation(text, len(tokens), cached, tokenize_ns)
        stream = TextStream(self.tokenizer, options.stops, tokens[-1:] if raw else ())
        sampling = self._sampling(options)

        sent = 0
        with closing(self.decoder.generate(tokens[cached:], cap, sampling)) as batches:
            for batch in batches:
                result.started = batch.started or result.started
                result.encoder_ns = batch.encoder_ns or result.encoder_ns
                _read_tokens(batch.sampled, sampling, stream, result)
                if result.pieces and not sent:
                    self.decoder.ask_for_batches()
                listener.check_connected()
                listener.text(result.pieces[sent:])
                sent = len(result.pieces)
                if stream.stopped:
                    break
        result.add_text(stream.finish())
        listener.text(result.pieces[sent:])
        return result

    def with_media(self, tokens: Sequence[int], media: Sequence[Mapping[str, Any]]) -> list[int]:
        processor = self.files.processor
        row_token = self.tokenizer.token_id(processor.marks.row) if processor else None
        return self.decoder.with_media(tokens, row_token, media, self.shelf.paths)

    def _sampling(self, options: Options) -> Sampling:
        return Sampling(
            temperature=options.temperature or 0,
            top_p=options.top_p or 1,
            seed=secrets.randbelow(SEEDS) if options.seed is None else options.seed % SEEDS,
            end_tokens=() if options.ignore_eos or options.x_execuserve.ignore_eos else self.eos_ids,
            batch_ms=min(self.batch_ms, MAX_BATCH_MS_WITH_STOPS) if options.stops else self.batch_ms,
        )

    def _admit(self, tokens: list[int], cap: int | None) -> int:
        if not tokens:
            raise ApiError(400, "The prompt is empty.", param="prompt")
        if max(tokens) >= self.decoder.metadata.vocabulary:
            raise ApiError(400, f"The prompt holds token {max(tokens)}, which the model lacks. Check the tokenizer.")
        if len(tokens) + (cap or 1) > self.window:
            raise ApiError(
                400,
                f"The prompt ({len(tokens)} tokens) plus the cap ({cap or 1}) exceeds the window of {self.window}. "
                "Shorten either, or use an export with a larger window.",
                code="context_overflow",
            )
        return cap or self.window - len(tokens)

    def capabilities(self) -> dict[str, Any]:
        memory = ["status_memory"] if "VmRSS" in self._runner_status else []
        return {"benchmark": {"contract": 1, "features": FEATURES + memory}}

    def model_entry(self) -> dict[str, Any]:
        return {
            "id": self.model_id,
            "object": "model",
            "created": self.created,
            "owned_by": "execubench",
            "context_length": self.window,
            "loaded": True,
            "capabilities": ["completions", "chat"] if self.files.chat_template else ["completions"],
        }

    def status(self) -> dict[str, Any]:
        convention = self.decoder.metadata.convention
        resident = {
            "id": self.model_id,
            "context_length": convention.window,
            "held_tokens": len(self.decoder.held),
            "prefill_chunk": convention.chunk,
            "kv_cache": convention.cache,
            "load_check": self.load_check,
        }
        runner = self._latest_runner_status()
        return {
            **self.runtime.model_dump(include={"engine", "executorch", "torch", "threads"}),
            "lane": "generating" if self._lane.locked() else "idle",
            "resident": [resident],
            "totals": dict(self._totals),
            **self.load.model_dump(),
            "runner": {name: value for name, value in runner.items() if name not in MEMORY_KEYS},
            **{name: value for name, value in runner.items() if name in MEMORY_KEYS},
        }

    def _latest_runner_status(self) -> dict[str, Any]:
        """Ask the runner, unless it is generating or has ended. Then its last answer stands."""
        if self._lane.acquire(blocking=False):
            try:
                with suppress(RunnerError):
                    self._runner_status = self.runner.call("status").values
            finally:
                self._lane.release()
        return self._runner_status


def _read_tokens(batch: Sequence[Sampled], sampling: Sampling, stream: TextStream, result: Generation) -> None:
    """Add tokens to the result, up to an end token or a stop string. Any after those are dropped."""
    for token, instant in batch:
        result.sampled.append(instant)
        ended = token in sampling.end_tokens
        if not ended:
            result.add_text(stream.add(token))
        if ended or stream.stopped:
            result.finish_reason = "stop"
            return
