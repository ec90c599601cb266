"""What the engines that speak the runner protocol share: one launch for each job, with the server in front."""

import json
import logging
import secrets
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from execubench.devices.base import Device, Watched, command, require_unchanged
from execubench.engines.base import Engine, Platform
from execubench.engines.client import ServerClient
from execubench.engines.qnn import SIMULATED, is_simulated
from execubench.engines.requests import (
    Endpoint,
    RunningEngine,
    Scorer,
    TensorEndpoint,
    TurnTaker,
)
from execubench.engines.server.handler import listening
from execubench.engines.server.messages import MediaShelf
from execubench.engines.server.service import Service
from execubench.engines.tensors import (
    OutputFolder,
    RunnerExecutions,
    keep_profile,
    profile_llm,
    profile_method,
    stage_inputs,
)
from execubench.engines.timing import MONOTONIC, NS_PER_MS
from execubench.engines.wire.frames import Field
from execubench.engines.wire.gpu import SOFTWARE_GPU, GpuWatch
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, Runner, RunnerError, RunnerProcess, launch_runner
from execubench.engines.wire.tokens import Turns, score_on
from execubench.errors import NotApplicableError
from execubench.models.files import ModelFiles
from execubench.models.tokenizer import Tokenizer
from execubench.options import Option
from execubench.pte.codes import INTERNAL, INVALID_PROGRAM, NOT_FOUND, OLD_LAYOUT, require_backends
from execubench.pte.delegates import XNNPACK
from execubench.pte.llm import is_llm
from execubench.pte.memory import BACKEND_NAMES
from execubench.pte.program import Program, read_program
from execubench.schemas.job import BackendOption, JobSpec, Load, ModelIdentity, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol

log = logging.getLogger(__name__)

# How long the runner holds sampled tokens back, once the first text is out. Nobody watches a job's reply arrive.
JOB_BATCH_MS = 1000
INTERACTIVE_BATCH_MS = 50
# Of a file's pages, the share that may stay cached for a load that counts as cold.
MAX_CACHED = 0.02


@dataclass(frozen=True)
class Loaded:
    """A runner with a model loaded."""

    process: RunnerProcess
    runtime: RuntimeIdentity
    """With the threads that it really uses."""
    load: Load
    gpu: GpuWatch | None
    scorer: Scorer | None = None
    turn_taker: TurnTaker | None = None
    clear: Callable[[], None] | None = None


@dataclass(frozen=True, kw_only=True)
class RunnerEngine(Engine):
    timings = (MONOTONIC,)
    holds_tokenizer = False
    scores_tokens = True
    chains_methods = True
    profiles_llms = True
    takes_turns = True
    knows_app_threads = True

    environment: Mapping[str, str] = field(default_factory=dict)
    """All the variables that the runner gets."""
    backend_options: Mapping[str, BackendOption] = field(default_factory=dict)
    """By BACKEND.OPTION."""
    default_threads: int | None = None
    """None on a phone in Device Farm, where they are counted at the launch."""
    threads_as_in_app: bool = False

    @property
    def runner_sha256(self) -> str | None:
        """That of its program, if it is a compiled one."""
        return None

    @classmethod
    def configured(cls, plan: Plan, platform: Platform, **build: Any) -> Self:
        """Make the engine of a build, with the plan's settings."""
        settings: dict[str, Any] = {"environment": plan.runner_env, "backend_options": plan.backend_options}
        return cls(
            default_threads=platform.default_threads, threads_as_in_app=plan.threads == "app", **settings, **build
        )

    def identity_of(self, threads: int | None, protocol: Protocol, **build: Any) -> RuntimeIdentity:
        """Complete the fields of its identity that tell which build it is."""
        return RuntimeIdentity(
            **build,
            engine=self.name,
            threads=None if self.threads_as_in_app else threads or self.default_threads,
            threads_as_in_app=self.threads_as_in_app or None,
            timing_source=MONOTONIC.source,
            cache_mode=protocol.cache_mode,
            environment=dict(self.environment) or None,
            backend_options=dict(self.backend_options) or None,
        )

    @abstractmethod
    def launch_command(self, device: Device) -> str:
        """Put the runner on the device, and return the shell command that becomes it."""

    def prepare_backends(self, device: Device, log: Path, backends: Collection[str]) -> None:
        """Fail now if one of a model's backends can't work on the device."""

    def opens_gpu(self, backends: Collection[str]) -> bool:
        """Say whether its runner watches a GPU for a model with these backends."""
        return False

    def load_fields(self, program: Program, methods: Sequence[str]) -> dict[str, Field]:
        """Return what its runner can't read from the file itself."""
        return {}

    def clean_start(self, *words: str | Path, **needed: str) -> str:
        """Return the command that starts a program with no variables but the plan's and those that it needs."""
        variables = [f"{name}={value}" for name, value in {**needed, **self.environment}.items()]
        return command("exec", "env", "-i", *variables, *words)

    @contextmanager
    def start(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> Iterator[RunningEngine]:
        work = spec.workloads[0]
        if spec.is_tensor:
            with self.load(device, files, spec.model, spec.runtime, log, work.methods) as loaded:
                staged = stage_inputs(device, files, spec)
                tokenizer = None
                if work.chains_methods:
                    require_unchanged(files.tokenizer_file, spec.model.tokenizer_sha256 or "")
                    tokenizer = Tokenizer(files.tokenizer_file)
                outputs = OutputFolder(log.parent, work)
                endpoint = RunnerExecutions(
                    loaded.process.runner,
                    work.methods,
                    staged,
                    outputs,
                    tokenizer,
                    spec.protocol.warmups > 0,
                    spec.model.is_off_cpu,
                )
                running = self._running(replace(loaded, clear=endpoint.clear), endpoint)
                yield replace(running, encoder_decoder=endpoint.encode_decode)
        else:
            with self.serve(device, files, spec.model, spec.runtime, log, JOB_BATCH_MS) as (loaded, client):
                yield self._running(loaded, client)
        if work.profiled_row:
            self._profile(device, files, spec, log)

    def cold_load_ms(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> float:
        methods = spec.workloads[0].methods or files.llm.convention.methods
        with self.load(device, files, spec.model, spec.runtime, log, methods, is_cold=True) as loaded:
            return loaded.load.load_ms or 0

    @contextmanager
    def serve(
        self,
        device: Device,
        files: ModelFiles,
        model: ModelIdentity,
        runtime: RuntimeIdentity,
        log: Path,
        batch_ms: int = INTERACTIVE_BATCH_MS,
        port: int = 0,
        key: str | None = None,
    ) -> Iterator[tuple[Loaded, ServerClient]]:
        """Load an LLM on the device, and serve it on this machine's loopback."""
        require_unchanged(files.tokenizer_file, model.tokenizer_sha256 or "")
        key = key or secrets.token_urlsafe(24)
        convention = files.llm.convention
        with (
            self.load(device, files, model, runtime, log, convention.methods) as loaded,
            tempfile.TemporaryDirectory(prefix="execubench-media-") as folder,
        ):
            shelf = MediaShelf(files, device.stage, Path(folder))
            try:
                service = Service(files, loaded.runtime, loaded.load, loaded.process.runner, key, batch_ms, shelf)
            except RunnerError as error:
                raise loaded.process.explained(error, f"trying {files.pte.name}") from None
            loaded.process.write_log(f"The model has {convention}. Its load check gave {service.load_check}.\n")
            with listening(service, port, loaded.process.write_log) as url:
                scorer = partial(score_on, service)
                turns = Turns(service.decoder, service.tokenizer)
                serving = replace(loaded, scorer=scorer, turn_taker=turns.take, clear=service.decoder.reload_if_needed)
                yield serving, ServerClient(url, key, files.name)

    @contextmanager
    def load(
        self,
        device: Device,
        files: ModelFiles,
        model: ModelIdentity,
        runtime: RuntimeIdentity,
        log: Path,
        methods: Sequence[str],
        profile: bool = False,
        is_cold: bool = False,
    ) -> Iterator[Loaded]:
        """Stage the model, launch a runner, and load methods in it. A cold load takes the files as they are staged."""
        program = read_program(files.pte)
        backends = {backend for name in methods for backend in program.methods[name].delegates}
        self.prepare(device, log)
        self.prepare_backends(device, log, backends)
        launch = self.launch_command(device)
        staged = {each.sha256: each.path for each in device.staged} if is_cold else {}
        wanted = {"program": (files.pte, model.sha256), "data": (files.data, model.data_sha256 or "")}
        paths = {
            name: staged.get(sha256) or device.stage(file, sha256) for name, (file, sha256) in wanted.items() if file
        }
        fields = self.load_fields(program, methods) | paths
        app_threads = device.app_threads(is_llm(program))
        with launch_runner(device, launch, log) as process:
            try:
                threads = app_threads if runtime.threads_as_in_app else runtime.threads
                status = self._configure(process, device, threads, backends)
                require_backends(backends, status["backends"], files.pte.name)
                if is_cold:
                    _evict(process.runner, list(paths.values()))
                footprint_kib = device.footprint_kib(process.pid)
                reply = process.runner.call("load", LOAD_TIMEOUT_S, **fields, method=methods, profile=int(profile))
                gpu = GpuWatch(process.runner) if self.opens_gpu(backends) else None
            except RunnerError as error:
                cause = describe_failed_load(program, backends, error.code)
                raise process.explained(error, f"loading {files.pte.name}", cause) from None
            load = Load(
                load_ms=reply.values["load_ns"] / NS_PER_MS,
                baseline_rss_kib=status.get("VmRSS"),
                baseline_footprint_kib=footprint_kib,
                gpu=gpu.gpu if gpu else None,
                is_simulated=is_simulated(backends, device.architecture) or None,
                app_threads=app_threads if device.record.is_phone else None,
            )
            used = runtime.model_copy(update={"threads": status["threads"], "threads_as_in_app": None})
            yield Loaded(process, used, load, gpu)

    def _running(self, loaded: Loaded, endpoint: Endpoint | TensorEndpoint) -> RunningEngine:
        process, gpu = loaded.process, loaded.gpu
        caveats = [SOFTWARE_GPU.format(gpu.gpu.name)] if gpu and gpu.gpu.is_software else []
        return RunningEngine(
            endpoint,
            Watched(lambda: process.pid),
            loaded.runtime,
            loaded.load,
            process.death,
            caveats=[*caveats, *([SIMULATED] if loaded.load.is_simulated else [])],
            scorer=loaded.scorer,
            turn_taker=loaded.turn_taker,
            rest=process.runner.rest,
            clear=loaded.clear and partial(_quietly, loaded.clear),
            runner_sha256=self.runner_sha256,
            gpu_use=gpu.use_in if gpu else None,
            first_run_ms=partial(_first_run_ms, process.runner),
        )

    def _configure(
        self, process: RunnerProcess, device: Device, threads: int | None, backends: Collection[str]
    ) -> dict[str, Any]:
        """Set the threads and the backend options, and return the runner's status."""
        if threads is None:
            threads = device.default_threads(process.runner.call("status").values["allowed_cpus"])
        options = []
        for name, value in self.backend_options.items():
            backend, _, option = name.partition(".")
            text = int(value) if isinstance(value, bool) else value
            options.append(f"{backend}:{option}:{type(value).__name__}:{text}")
        vulkan: Field = 1 if self.opens_gpu(backends) else []
        status = process.runner.call("configure", threads=threads, option=options, vulkan=vulkan).values
        process.write_log(f"The runner's status: {json.dumps(status)}\n")
        return status

    def _profile(self, device: Device, files: ModelFiles, spec: JobSpec, log_file: Path) -> None:
        """Keep a profile. It comes from a launch of its own, since tracing costs time and memory."""
        metadata = None if spec.is_tensor else files.llm
        methods = metadata.convention.methods if metadata else spec.workloads[0].methods
        try:
            with self.load(device, files, spec.model, spec.runtime, log_file, methods, profile=True) as loaded:
                runner = loaded.process.runner
                if metadata:
                    dumps = profile_llm(runner, metadata, spec)
                else:
                    dumps = profile_method(runner, stage_inputs(device, files, spec), spec)
            keep_profile(dumps, files.pte, log_file.parent)
        except RunnerError as error:
            log.warning("The job has no profile. %s", error)


def _evict(runner: Runner, paths: Sequence[str]) -> None:
    counts = runner.call("evict", LOAD_TIMEOUT_S, file=paths).values
    if (share := counts["cached_pages"] / counts["pages"]) > MAX_CACHED:
        raise NotApplicableError(
            f"{share:.0%} of the file stayed in the page cache, or can't be shown to have left it. It may be in use, "
            "in memory only, or another user's"
        )


def _quietly(action: Callable[[], None]) -> None:
    with suppress(RunnerError):  # The next request reports that, with its cause.
        action()


def _first_run_ms(runner: Runner) -> float | None:
    with suppress(RunnerError):  # The next request reports that, with its cause.
        if time_ns := runner.call("status").values.get("first_run_ns"):
            return float(time_ns / NS_PER_MS)
    return None


def describe_failed_load(program: Program, backends: Collection[str], code: int) -> str | None:
    """Say why a method with these backends did not load, where the file shows more than ExecuTorch's code."""
    if code == INVALID_PROGRAM and program.has_old_layout:
        return OLD_LAYOUT
    vendors = " and ".join(BACKEND_NAMES.get(each, each) for each in sorted(backends) if each != XNNPACK)
    if vendors and code in (INTERNAL, NOT_FOUND):
        return (
            f"Its backend, {vendors}, did not start (0x{code:02x}). It needs its maker's libraries, and the hardware "
            f"that it was exported for. Use a build that has them ({Option.RUNNER}), or an XNNPACK export."
        )
    return None
