"""The app as an engine: install, stage, start, forward, load, stop."""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from execubench.devices.base import Device, Watched
from execubench.devices.shell import DeviceError, DeviceLostError
from execubench.engines.base import Engine, ModelFiles, RunningEngine, is_check, stage_tokenizer
from execubench.engines.binary import runtime_log
from execubench.engines.client import ServerClient, ServerError
from execubench.engines.contract import lacking_of_contract
from execubench.engines.execuserve.app import PORT, App, models_folder, wait_until
from execubench.engines.execuserve.build import Build
from execubench.engines.execuserve.endpoint import AppEndpoint
from execubench.engines.prompts import Prompts
from execubench.errors import ExecubenchError
from execubench.pte.codes import describe_failure
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity, TimingSource
from execubench.schemas.protocol import Protocol
from execubench.schemas.workload import WorkloadSpec
from execubench.text import slug

START_TIMEOUT_S = 60
LOAD_TIMEOUT_S = 300
DEATH_TIMEOUT_S = 2
# Marks the files that execubench put among the app's models.
STAGED = "execubench"
NO_CONTRACT = "does not speak the benchmark contract"
RELEASED_CAVEATS = (
    f"This ExecuServe {NO_CONTRACT}: times are whole milliseconds of the phone's wall clock, and there are no token "
    "times. It feeds a prompt of over 1,600 characters in pieces, which can change its tokens where they join.",
    "This ExecuServe can't ignore the end token, so speed requests that stop early are left out. It cuts a reply that "
    "repeats one piece 33 times, and can drop a leading <think> block, so it can't vouch for scores of such replies.",
)


@dataclass(frozen=True)
class ExecuServe:
    build: Build
    executorch: str
    require_contract: bool = False
    reinstall: bool = False
    kind: Literal["execuserve"] = "execuserve"
    # NPU exports can't be pushed: the app has to download those itself.
    backends = ("XnnpackBackend", "VulkanBackend")

    @classmethod
    def of(cls, build: Build, runtimes: list[str], require_contract: bool, reinstall: bool = False) -> "ExecuServe":
        """``runtimes`` are those that the plan names."""
        name, release = f"ExecuServe {build.version}", build.release
        if release and set(runtimes) - {release.executorch}:
            raise ExecubenchError(
                f"{name} runs ExecuTorch {release.executorch}, and the plan names {', '.join(runtimes)}. "
                "Leave out --runtime, or pass the APK of a release that has that version."
            )
        if not release and len(runtimes) != 1:
            raise ExecubenchError(
                f"execubench does not know which ExecuTorch {name} was built with, and the app does not say. "
                "Name that one version with --runtime."
            )
        if require_contract and release and not release.contract:
            raise ExecubenchError(f"{name} {NO_CONTRACT}, which the plan requires. Take require_contract out.")
        return cls(build, release.executorch if release else runtimes[0], require_contract, reinstall)

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        release = self.build.release
        return RuntimeIdentity(
            executorch=self.executorch,
            executorch_declared=release is None,
            engine="execuserve",
            engine_version=self.build.version,
            engine_sha256=self.build.sha256,
            threads=threads,
            timing_source=_timing_source(bool(release and release.contract)),
            cache_mode=protocol.cache_mode,
        )

    def serving(self, workload: WorkloadSpec) -> Engine:
        return self

    def refusal(self, workload: WorkloadSpec) -> str | None:
        if workload.is_tensor:
            return "ExecuServe runs only LLM workloads. Pass ExecuTorch's executor_runner with --runner."
        if is_check(workload) and (release := self.build.release) and not release.contract:
            return f"ExecuServe {self.build.version} {NO_CONTRACT}, so there is nothing to check."
        return None

    @contextmanager
    def start(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> Iterator[RunningEngine]:
        app, model_id, key = App(device, self.build), _model_id(spec), f"es-adb-{secrets.token_hex(20)}"
        app.install(self.reinstall)
        with app.awake():
            place = f"{models_folder(self.build.package)}/{model_id}"
            stage_tokenizer(device, files, spec, f"{place}.tokenizer.json")
            device.stage(files.pte, spec.model.sha256, f"{place}.pte")
            app.start(model_id, key, spec.runtime.threads)
            with device.forward(PORT) as port:
                client = ServerClient(f"http://127.0.0.1:{port}", key, model_id)
                _await_server(app, client)
                pid = app.pid()
                try:
                    yield self._loaded(app, pid, self._endpoint(client, files, spec), spec)
                finally:
                    with suppress(DeviceError):
                        log.write_text(runtime_log(device, pid) if pid else "", encoding="utf-8")

    def _endpoint(self, client: ServerClient, files: ModelFiles, spec: JobSpec) -> AppEndpoint:
        lacking, unaided = lacking_of_contract(client), any(map(is_check, spec.workloads))
        if lacking and (self.require_contract or unaided):
            raise ExecubenchError(f"ExecuServe {self.build.version} {NO_CONTRACT}, which the plan requires: {lacking}.")
        prompts = Prompts(files, spec.model.window)
        return AppEndpoint(client, prompts, not lacking, unaided, spec.protocol.cooldown_limit_s)

    def _loaded(self, app: App, pid: int | None, endpoint: AppEndpoint, spec: JobSpec) -> RunningEngine:
        death = partial(_death, app, pid, endpoint)
        try:
            load, status = _load(app, pid, endpoint.client)
        except ServerError as error:
            why = f"{ended} while loading." if (ended := death()) else describe_failure(str(error))
            raise ExecubenchError(f"ExecuServe did not load the model. {why}") from None
        if status.get("executorch", self.executorch) != self.executorch:
            raise ExecubenchError(
                f"The app says that it runs ExecuTorch {status['executorch']}. Pass that as --runtime."
            )
        threads = status.get("threads")
        reported = {
            "timing_source": _timing_source(endpoint.has_contract),
            "threads": threads if isinstance(threads, int) and threads > 0 else spec.runtime.threads,
        }
        process = Watched(lambda: pid, endpoint.status if "VmRSS" in status else None)
        caveats = () if endpoint.has_contract else RELEASED_CAVEATS
        return RunningEngine(endpoint, process, spec.runtime.model_copy(update=reported), load, death, caveats)


def _timing_source(has_contract: bool) -> TimingSource:
    return "native_monotonic" if has_contract else "execuserve_wall_clock"


def _model_id(spec: JobSpec) -> str:
    """The app finds a model's family, and whether it is for Vulkan, in its name."""
    name = re.sub("-?vulkan", "", slug(spec.model.name)) + ("-vulkan" if "VulkanBackend" in spec.model.backends else "")
    return f"{name.strip('-.')}-{STAGED}-{spec.model.sha256[:8]}"


def _await_server(app: App, client: ServerClient) -> None:
    """A forward connects even to a closed port, and /health also answers for a server that has another key."""

    def answers() -> bool:
        try:
            return client.call("/health", timeout_s=5).get("status") == "ok" and bool(client.status())
        except ServerError:
            app.device.run("true")  # Raises if the phone has gone.
            return False

    if not wait_until(answers, START_TIMEOUT_S):
        raise DeviceError(
            f"ExecuServe's server did not come up within {START_TIMEOUT_S} s. "
            f"Open the app on the phone to see why, and check that nothing else there uses port {PORT}."
        )


def _load(app: App, pid: int | None, client: ServerClient) -> tuple[Load, dict[str, Any]]:
    route, before = f"/v1/execuserve/models/{client.model}", client.status()
    baseline = app.rss_kib(pid) or before.get("VmRSS")
    if before.get("resident") or before.get("lane") == "loading":
        # The app has loaded a model by itself. What it keeps of that would pass for its own size.
        client.call(f"{route}/unload", {}, LOAD_TIMEOUT_S)
        baseline = None
    started = time.monotonic()
    status = client.call(f"{route}/load", {}, LOAD_TIMEOUT_S)
    return Load(load_ms=1000 * (time.monotonic() - started), baseline_rss_kib=baseline), status


def _death(app: App, pid: int | None, endpoint: AppEndpoint) -> str | None:
    try:
        if why := endpoint.paused():
            return f"ExecuServe refused to go on because {why}, and had not resumed in time,"
        # A dying process closes its sockets a moment before it is gone.
        if wait_until(lambda: app.pid() != pid, DEATH_TIMEOUT_S):
            return "ExecuServe was killed (by a crash, by someone, or by the system for lack of memory)"
    except DeviceLostError:
        return "The phone was disconnected"
    except DeviceError:
        return "The phone stopped answering"
    return None
