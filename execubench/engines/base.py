"""The engine seam."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from execubench.devices.base import Device, Watched
from execubench.errors import ExecubenchError
from execubench.models.chat_template import ChatTemplate
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity
from execubench.schemas.protocol import Protocol as MeasurementProtocol
from execubench.schemas.request import Exchange, Message, Status
from execubench.schemas.workload import WorkloadSpec

Clock = Callable[[], int]


@dataclass(frozen=True)
class Ask:
    """One greedy generation, with thinking off."""

    prompt: str | Sequence[Message]
    """Raw text to continue, or messages for the chat template."""
    max_tokens: int
    tools: Sequence[Mapping[str, Any]] | None = None
    reuse_cache: bool = False
    ignore_eos: bool = False
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Kept in the request's record, for grading."""
    executions: int = 0
    """For a tensor engine, which runs its method this often in place of generating."""


@dataclass(frozen=True)
class ModelFiles:
    """Paths belong to one machine, so they travel beside a job's spec and never in it."""

    name: str
    pte: Path
    tokenizer: Path | None
    chat_template: ChatTemplate | None
    inputs: Sequence[Path] = ()
    """Raw, for the tensor workload."""
    data: Path | None = None

    @property
    def tokenizer_file(self) -> Path:
        if self.tokenizer is None:
            raise ExecubenchError(f"{self.name} is no LLM export, so only the tensor workload can run it.")
        return self.tokenizer


class Endpoint(Protocol):
    """Something that answers requests."""

    def generate(self, ask: Ask, timeout_s: float, clock: Clock) -> Exchange:
        """A request that fails is an exchange too."""

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt that these messages would become."""

    def status(self) -> dict[str, Any]: ...

    def window(self) -> int: ...


@dataclass(frozen=True)
class RunningEngine:
    endpoint: Endpoint
    process: Watched
    runtime: RuntimeIdentity
    load: Load
    death: Callable[[], str | None]
    """Asked after a failed request: how the engine ended, if it has."""
    caveats: Sequence[str] = ()
    """What it can't vouch for."""


class Engine(Protocol):
    @property
    def backends(self) -> Collection[str] | None:
        """Those that it can run. None if only a run can tell."""

    def identity(self, threads: int | None, protocol: MeasurementProtocol) -> RuntimeIdentity: ...

    def serving(self, workload: WorkloadSpec) -> "Engine":
        """Itself, or the engine of the same build that runs this kind of work."""

    def refusal(self, workload: WorkloadSpec) -> str | None:
        """Why it can't run this workload, if it can't."""

    def start(
        self, device: Device, files: ModelFiles, spec: JobSpec, log: Path
    ) -> AbstractContextManager[RunningEngine]:
        """Stage the model and load it. Leaving the block stops the engine."""


def opening(ask: Ask, started_ns: int) -> dict[str, Any]:
    """The fields of an exchange that are known before it is answered."""
    asked = {name: getattr(ask, name) for name in ("max_tokens", "reuse_cache", "ignore_eos", "notes")}
    return {**asked, "prompt" if isinstance(ask.prompt, str) else "messages": ask.prompt, "started_ns": started_ns}


def failed(ask: Ask, started_ns: int, clock: Clock, status: Status, error: str) -> Exchange:
    return Exchange(**opening(ask, started_ns), ended_ns=clock(), status=status, error=error)


def stage_tokenizer(device: Device, files: ModelFiles, spec: JobSpec, to: str | None = None) -> str:
    return device.stage(files.tokenizer_file, spec.model.tokenizer_sha256 or "", to)


def is_check(workload: WorkloadSpec) -> bool:
    """It tests the engine itself, which must then get no help from the harness."""
    return any(bucket.kind == "check" for bucket in workload.buckets)
