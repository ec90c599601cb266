"""The host server as an engine."""

import json
import secrets
import select
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from execubench.devices.base import Device, Watched
from execubench.devices.host import default_threads
from execubench.engines.base import Engine, ModelFiles, RunningEngine, stage_tokenizer
from execubench.engines.client import ServerClient
from execubench.engines.host_tensor import HostTensor
from execubench.environments.build import lock_file
from execubench.environments.child import child, describe_exit, log_tail
from execubench.errors import ExecubenchError
from execubench.hashing import sha256_files
from execubench.host.runtime import HostRuntime
from execubench.host.server.settings import ServerSettings
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity
from execubench.schemas.protocol import Protocol
from execubench.schemas.workload import WorkloadSpec

LOAD_TIMEOUT_S = 600
PACKAGE = Path(__file__).parents[1]
# The code that decides a reply's text or its times.
SERVER_SOURCES = (
    "host/server/*.py",
    "models/tokenizer.py",
    "models/chat_template.py",
    "pte/llm.py",
    "engines/client.py",
)


@dataclass(frozen=True)
class HostServer:
    runtime: HostRuntime
    kind: Literal["host-server"] = "host-server"

    @property
    def backends(self) -> list[str]:
        return self.runtime.backends

    def serving(self, workload: WorkloadSpec) -> Engine:
        return HostTensor(self.runtime) if workload.is_tensor else self

    def refusal(self, workload: WorkloadSpec) -> None:
        return None

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        sources = [path for pattern in SERVER_SOURCES for path in PACKAGE.glob(pattern)]
        return RuntimeIdentity(
            executorch=self.runtime.executorch,
            torch=self.runtime.torch,
            engine="host-server",
            engine_sha256=sha256_files([*sources, lock_file(f"executorch-{self.runtime.executorch}")]),
            threads=threads or default_threads(),
            timing_source="native_monotonic",
            cache_mode=protocol.cache_mode,
        )

    def start(
        self, device: Device, files: ModelFiles, spec: JobSpec, log: Path
    ) -> AbstractContextManager[RunningEngine]:
        device.stage(files.pte, spec.model.sha256)
        stage_tokenizer(device, files, spec)
        return self.launch(files, spec.runtime, log)

    @contextmanager
    def launch(self, files: ModelFiles, runtime: RuntimeIdentity, log: Path) -> Iterator[RunningEngine]:
        with self.serve(files, runtime.threads or 1, log) as (client, process):
            status = client.status()
            reported = {name: status[name] for name in ("executorch", "torch", "threads")}
            load = Load(load_ms=status["load_ms"], baseline_rss_kib=status["baseline_rss_kib"])
            yield RunningEngine(
                client,
                Watched(lambda: process.pid),
                runtime.model_copy(update=reported),
                load,
                partial(_death, process),
            )

    @contextmanager
    def serve(
        self, files: ModelFiles, threads: int, log: Path, *, port: int = 0, key: str | None = None
    ) -> Iterator[tuple[ServerClient, subprocess.Popen[bytes]]]:
        settings = ServerSettings(
            model_id=files.name,
            pte=files.pte,
            tokenizer=files.tokenizer_file,
            chat_template=files.chat_template,
            threads=threads,
            key=key or secrets.token_urlsafe(24),
            port=port,
        )
        pipe = subprocess.PIPE
        with (
            log.open("ab") as output,
            child(self.runtime.python, "execubench.host.server", stdin=pipe, stdout=pipe, stderr=output) as process,
        ):
            port = _await_port(process, settings, log)
            yield ServerClient(f"http://127.0.0.1:{port}", settings.key, files.name), process


def _await_port(process: subprocess.Popen[bytes], settings: ServerSettings, log: Path) -> int:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(settings.model_dump_json().encode() + b"\n")
    if not select.select([process.stdout], [], [], LOAD_TIMEOUT_S)[0]:
        raise ExecubenchError(f"The model did not load within {LOAD_TIMEOUT_S} s. Its log ends:\n{log_tail(log)}")
    announcement = json.loads(process.stdout.readline() or "{}")
    if "port" in announcement:
        return int(announcement["port"])
    raise ExecubenchError(
        announcement.get("error")
        or f"{_death(process) or 'The host server fell silent'} while loading. Its log ends:\n{log_tail(log)}"
    )


def _death(process: subprocess.Popen[bytes]) -> str | None:
    # A dying process closes its sockets a moment before it can be waited for.
    with suppress(subprocess.TimeoutExpired):
        return f"The host server {describe_exit(process.wait(2))}"
    return None
