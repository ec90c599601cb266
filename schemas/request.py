"""One request to an engine: a line of ``requests.jsonl``."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from execubench.schemas.base import Count, Duration, Model, Positive, Rate, Record, Sha256, Text, require
from execubench.schemas.job import JobId, RuntimeIdentity

Status = Literal["ok", "overflow", "timeout", "error"]
FinishReason = Literal["stop", "length", "tool_calls"]
Message = dict[str, JsonValue]

IDENTITY = ("model_sha256", "runtime", "protocol_sha256")
GENERATION = ("prompt", "finish_reason", "prompt_tokens", "cached_tokens", "sampled_tokens")


class ToolCall(Model):
    name: str
    arguments: dict[str, JsonValue]


class Output(Model):
    dtype: Text
    shape: list[Count]
    """Where the engine does not say it, the signature's, which is an upper bound if the shape is dynamic."""
    bytes: Count
    sha256: Sha256
    not_finite: Count | None = None
    """How many of its values are NaN or infinite. Null for a type that has neither."""


class Execution(Model):
    """A method run several times on the same inputs."""

    warmups: Count
    executions: Positive
    latencies_ms: list[Duration]
    """Of each execution, the warm-ups first. Empty in sustained work, and where a runner gives only their sum."""
    total_ms: Duration
    outputs: list[Output]
    """Of the last execution."""
    peak_kib: Positive | None = None
    """Of a process that was launched for this request alone."""
    differing: Count | None = None
    """How many executions gave other outputs than the commonest. They are compared only off the CPU."""
    frames: Positive | None = None
    """At a frame rate: how many were offered."""

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        require(len(self.latencies_ms) in (0, self.warmups + self.executions), "each execution needs its latency")
        return self


class ScoredToken(Model):
    token: Count
    log_probability: float
    """Natural, given the tokens before it."""
    top: list[tuple[Count, float]] = Field(default_factory=list)
    """The likeliest tokens in its place, in order, each with its log-probability."""
    watched: list[float] = Field(default_factory=list)
    """The log-probabilities of the other tokens that the request named for its place."""


class Decoding(Model):
    """The stages of an encoder and its decoder, on the device's clock."""

    encoder_ms: Duration
    first_token_ms: Duration
    """The decoder's calls for the prompt, up to the first sampled token."""
    other_tokens_ms: Duration
    sampled_tokens: Positive
    """With the end token."""

    @property
    def total_ms(self) -> float:
        return self.encoder_ms + self.first_token_ms + self.other_tokens_ms


class GpuUse(Model):
    peak_bytes: Count
    """The most that the library has had allocated through Vulkan at once, since the launch."""
    compiled_shaders: bool
    """Whether it made a pipeline during the timed part of the request."""


class Exchange(Model):
    """What was asked of an engine, and what came back."""

    status: Status
    error: Text | None = None

    max_tokens: Positive
    reuse_cache: bool
    ignore_eos: bool = False
    messages: list[Message] | None = None
    """Null for a raw prompt."""
    notes: dict[str, JsonValue] = Field(default_factory=dict)
    """What the workload keeps for grading."""

    started_ns: Count
    """On the harness's monotonic clock, from the start of the job, like the times of samples."""
    first_text_ns: Count | None = None
    ended_ns: Count

    prompt: str | None = None
    """As rendered."""
    reply: str = ""
    """Untouched, without the end token. After a failure, what had arrived."""
    finish_reason: FinishReason | None = None
    prompt_tokens: Positive | None = None
    cached_tokens: Count | None = None
    sampled_tokens: Positive | None = None
    uncertain: list[Literal["cached_tokens", "sampled_tokens", "prompt"]] | None = None
    """What the engine can't vouch for. No rate is derived from such a count. `prompt` stands for its tokens too."""
    engine_stats: dict[str, JsonValue] = Field(default_factory=dict)
    """Verbatim."""
    execution: Execution | None = None
    """For the tensor workload, which has no prompt and no tokens."""
    scored: list[ScoredToken] | None = None
    """For a request that gives the tokens after its prompt, and asks how likely they were."""
    decoding: Decoding | None = None
    """For a request that turns tensors into text."""
    gpu: GpuUse | None = None

    @model_validator(mode="after")
    def _values_are_possible(self) -> Self:
        first_text = self.started_ns if self.first_text_ns is None else self.first_text_ns
        require(self.started_ns <= first_text <= self.ended_ns, "times must run from start to first text to end")
        require((self.error is None) == (self.status == "ok"), "exactly the requests that failed have an error")
        require((self.cached_tokens or 0) <= (self.prompt_tokens or 0), "more tokens cached than the prompt has")
        require((self.sampled_tokens or 0) <= self.max_tokens, "more tokens sampled than the cap allows")
        return self


class Derived(Model):
    """Computed from the record's other fields, for whoever reads the raw file. Analysis computes them again."""

    prompt_sha256: Sha256 | None = None
    ttft_ms: Duration | None = None
    encoder_ms: Duration | None = None
    """Like `prefill_ms`, only where the prompt has a picture or a clip. The two make up `ttft_ms`."""
    prefill_ms: Duration | None = None
    prefill_tps: Rate | None = None
    decode_steps: Count | None = None
    decode_tps: Rate | None = None
    client_ttft_ms: Duration | None = None
    e2e_ms: Duration | None = None
    latency_ms: Duration | None = None
    clock_disagreement: bool = False


class Placement(Record):
    """Where a request stands in its job, and what it ran on."""

    job_id: JobId
    phase: Literal["warmup", "measure"]
    workload: Text
    bucket: Text
    row: Text
    step: Count
    """How many requests of this conversation came before."""
    model_sha256: Sha256 | None = None
    runtime: RuntimeIdentity | None = None
    protocol_sha256: Sha256 | None = None


class RequestRecord(Exchange, Derived, Placement):
    calls: list[ToolCall] | None = None
    """The tool calls found in the reply, where tools were offered."""

    @model_validator(mode="after")
    def _success_is_traceable(self) -> Self:
        if self.status == "ok":
            needed = IDENTITY if self.execution or self.scored or self.decoding else IDENTITY + GENERATION
            lacking = [name for name in needed if getattr(self, name) is None]
            require(not lacking, f"a successful request needs {', '.join(lacking)}")
        else:
            require(not (self.ttft_ms or self.prefill_tps or self.decode_tps), "a failed request has no speed")
        return self
