"""The engine seam."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from execubench.devices.base import Device
from execubench.engines.requests import RunningEngine
from execubench.engines.timing import Timing
from execubench.errors import NotApplicableError
from execubench.models.files import ModelFiles
from execubench.pte.delegates import QnnTarget
from execubench.schemas.job import JobSpec, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol as MeasurementProtocol
from execubench.schemas.request import Exchange
from execubench.schemas.workload import WorkloadSpec

LACKS_CONTRACT = "The plan checks the benchmark contract, which this engine lacks. Use a build that has it."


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
    """None for a phone in Device Farm."""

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
    known_backends: ClassVar[Collection[str] | None] = None
    """Those that it has on every platform, where that is known before it is opened."""
    holds_tokenizer: ClassVar[bool] = True
    """Whether the tokenizer is in the process whose memory is measured."""
    scores_tokens: ClassVar[bool] = False
    """Whether it takes ``Score`` requests."""
    chains_methods: ClassVar[bool] = False
    """Whether it takes ``EncodeDecode`` requests."""
    profiles_llms: ClassVar[bool] = False
    takes_turns: ClassVar[bool] = False
    """Whether two launches can stay loaded on one device, and each can rest while the other runs."""

    knows_app_threads: ClassVar[bool] = False
    """Whether it takes `threads: app`."""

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
        return cls.known_backends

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
        return self.known_backends

    def optional_backends(self, platform: Platform) -> Collection[str]:
        """Return the backends whose libraries it fetches only for a model that needs them."""
        return ()

    def with_backends(
        self, backends: Collection[str], npu: QnnTarget | None, plan: Plan, platform: Platform
    ) -> "Engine":
        """Return it with the libraries of some of those. ``npu`` is what the model was compiled for."""
        return self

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

    def program_refusal(self, files: ModelFiles, workload: WorkloadSpec) -> str | None:
        """Return why it can't call the methods that this work needs, if their file shows that. It has no advice."""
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

    def cold_load_ms(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> float:
        """Time a load of the files that the job has staged, with none of them in the page cache."""
        raise NotApplicableError(f"{self.name} can't drop a file from the page cache")


def stage_tokenizer(device: Device, files: ModelFiles, spec: JobSpec, to: str | None = None) -> str:
    return device.stage(files.tokenizer_file, spec.model.tokenizer_sha256 or "", to)
