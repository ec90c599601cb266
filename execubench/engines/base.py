"""The engine seam."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from execubench.devices.base import Device, Watched
from execubench.engines.timing import Timing
from execubench.models.files import ModelFiles
from execubench.models.tensor_task import Signature
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol as MeasurementProtocol
from execubench.schemas.request import Exchange, Message, Status
from execubench.schemas.workload import WorkloadSpec

Clock = Callable[[], int]

LACKS_CONTRACT = "The plan checks the benchmark contract, which this engine lacks. Use a build that has it."


@dataclass(frozen=True)
class Generate:
    """One greedy generation, with thinking off."""

    prompt: str | Sequence[Message]
    """Raw text to continue, or messages for the chat template."""
    max_tokens: int
    tools: Sequence[Mapping[str, Any]] | None = None
    reuse_cache: bool = False
    ignore_eos: bool = False
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Kept in the request's record, for grading."""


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


@dataclass(frozen=True)
class Execute:
    """One of the job's methods, run several times on the same inputs."""

    method: str
    inputs: Sequence[Signature]
    outputs: Sequence[Signature | None]
    """None for one that is no tensor."""
    executions: int
    warmups: int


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


Request = Generate | Score | Execute | EncodeDecode
Scorer = Callable[[Score, float, Clock], Exchange]
"""Takes a request, its timeout and the clock. A request that fails is an exchange too."""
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
    encoder_decoder: EncoderDecoder | None = None
    rest: Callable[[], None] | None = None
    """Returns once none of its threads runs any more."""
    runner_sha256: str | None = None

    def send(self, request: Request, timeout_s: float, clock: Clock) -> Exchange:
        if isinstance(request, Generate):
            assert not isinstance(self.endpoint, TensorEndpoint), "the engine was started for tensor work"
            return self.endpoint.generate(request, timeout_s, clock)
        if isinstance(request, Score):
            assert self.scorer, "planning refuses an engine that scores no tokens"
            return self.scorer(request, timeout_s, clock)
        if isinstance(request, EncodeDecode):
            assert self.encoder_decoder, "planning refuses an engine that chains no methods"
            return self.encoder_decoder(request, timeout_s, clock)
        assert isinstance(self.endpoint, TensorEndpoint), "the engine was started for text"
        return self.endpoint.execute(request, timeout_s, clock)


@dataclass(frozen=True)
class Platform:
    """What an engine is chosen for."""

    system: str
    """android, or its name in `sys.platform`."""
    architecture: str
    """As Linux spells it."""
    device: Device | None = None
    """None for this machine, and for a phone in Device Farm."""
    default_threads: int | None = None
    """Known only for this machine."""

    @property
    def is_phone(self) -> bool:
        return self.system == "android"


class Engine(ABC):
    """A way to run models. A subclass is a frozen dataclass, so that it can travel to a test host as JSON."""

    name: ClassVar[str]
    """As the registry, plans and records spell it."""
    timings: ClassVar[Sequence[Timing]]
    """Its clocks, each with its formulas."""
    plan_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys of a plan that are its settings."""
    holds_tokenizer: ClassVar[bool] = True
    """Whether the tokenizer is in the process whose memory is measured."""
    scores_tokens: ClassVar[bool] = False
    """Whether it takes ``Score`` requests."""
    chains_methods: ClassVar[bool] = False
    """Whether it takes ``EncodeDecode`` requests."""
    profiles_llms: ClassVar[bool] = False
    takes_turns: ClassVar[bool] = False
    """Whether two launches can stay loaded on one device, and each can rest while the other runs."""

    @classmethod
    def is_named_by(cls, plan: Plan) -> bool:
        """Return whether a plan without the key `engine` asks for it by another, such as `apk`."""
        return False

    @classmethod
    def obstacle(cls, plan: Plan, platform: Platform, version: str | None) -> str | None:
        """Return why it can't be used, if that is plain without building anything. It follows "It can't be used:"."""
        return None

    @classmethod
    def possible_backends(cls, platform: Platform) -> Collection[str] | None:
        """Return the backends that it may turn out to have once it is opened. None if any."""
        return None

    @classmethod
    @abstractmethod
    def open(cls, plan: Plan, platform: Platform, version: str | None) -> "Engine":
        """Find or build the engine for one ExecuTorch version, or for its own if that is None."""

    @classmethod
    def request_seconds(cls, workload: WorkloadSpec, compute_s: float, load_s: float) -> float:
        """Return what a request costs on a paid device, given the time to compute it and to load the model."""
        return compute_s

    @classmethod
    def restated_counts(cls, exchange: Exchange) -> Mapping[str, Any]:
        """Return the fields of an exchange that its own statistics state too. `validate` holds the two equal."""
        return {}

    @property
    def backends(self) -> Collection[str] | None:
        """Those that it can run. None if only a run can tell."""
        return None

    def missing_backends(self, backends: Collection[str]) -> list[str]:
        return [] if self.backends is None else sorted(set(backends) - set(self.backends))

    def missing_kernels(self, kernels: Collection[str]) -> list[str]:
        """Return those of the kernels that it is known to lack."""
        return []

    def serving(self, workload: WorkloadSpec) -> "Engine":
        """Return itself, or the engine of the same build that runs this kind of work."""
        return self

    def refusal(self, workload: WorkloadSpec) -> str | None:
        """Return why it can't run this workload, if it can't."""
        return None

    def model_refusal(self, files: ModelFiles) -> str | None:
        """Return why it can't generate text with this model, if it can't."""
        return None

    def blockers(self, plan: Plan, checks_contract: bool) -> list[str]:
        """Return what must be put right before minutes are paid for this engine."""
        return []

    def prepare(self, device: Device, log: Path) -> None:  # noqa: B027
        """Fail now if the engine can't work on the device. A test host calls this before it downloads a model."""

    @abstractmethod
    def identity(self, threads: int | None, protocol: MeasurementProtocol) -> RuntimeIdentity: ...

    @abstractmethod
    def start(
        self, device: Device, files: ModelFiles, spec: JobSpec, log: Path
    ) -> AbstractContextManager[RunningEngine]:
        """Stage the model and load it. Leaving the block stops the engine."""


def opening(ask: Request, started_ns: int) -> dict[str, Any]:
    """Return the fields of an exchange that are known before it is answered."""
    if not isinstance(ask, Generate):  # Records have the fields of a generation.
        notes = ask.notes if isinstance(ask, Score) else {}
        cap = ask.max_tokens if isinstance(ask, EncodeDecode) else 1
        return {"max_tokens": cap, "reuse_cache": False, "prompt": "", "notes": notes, "started_ns": started_ns}
    asked = {name: getattr(ask, name) for name in ("max_tokens", "reuse_cache", "ignore_eos", "notes")}
    return {**asked, "prompt" if isinstance(ask.prompt, str) else "messages": ask.prompt, "started_ns": started_ns}


def failed(ask: Request, started_ns: int, clock: Clock, status: Status, error: str) -> Exchange:
    return Exchange(**opening(ask, started_ns), ended_ns=clock(), status=status, error=error)


def stage_tokenizer(device: Device, files: ModelFiles, spec: JobSpec, to: str | None = None) -> str:
    return device.stage(files.tokenizer_file, spec.model.tokenizer_sha256 or "", to)


def is_check(workload: WorkloadSpec) -> bool:
    """Say whether a workload is a check. It tests the engine itself, which must then get no help from the harness."""
    return any(bucket.kind == "check" for bucket in workload.buckets)
