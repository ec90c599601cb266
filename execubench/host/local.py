"""A model on this machine, outside any job: for `host serve` and `host run`."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from execubench.devices.host import default_threads
from execubench.engines.base import Ask
from execubench.engines.client import ServerClient
from execubench.engines.host_server import HostServer
from execubench.engines.timing import derive
from execubench.environments.child import describe_exit, log_tail
from execubench.errors import ExecubenchError
from execubench.host.runtime import ensure_runtime
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.schemas.job import RuntimeIdentity
from execubench.schemas.plan import ModelEntry
from execubench.schemas.protocol import Protocol
from execubench.workloads.base import user


@dataclass(frozen=True)
class LocalModel:
    model: ResolvedModel
    runtime: RuntimeIdentity
    client: ServerClient
    process: subprocess.Popen[bytes]
    log: Path

    def generate(self, prompt: str, max_tokens: int | None, raw: bool, ignore_eos: bool) -> dict[str, Any]:
        """One request with all that is known of it. It has had no warm-up, so its speed is no benchmark."""
        chat = self.model.files.chat_template is not None and not raw
        cap, protocol, origin = max_tokens or min(128, self.model.identity.window // 4), Protocol(), time.monotonic_ns()
        ask = Ask([user(prompt)] if chat else prompt, cap, ignore_eos=ignore_eos)
        exchange = self.client.generate(ask, protocol.request_timeout_s, lambda: time.monotonic_ns() - origin)
        if exchange.status != "ok":
            raise self._ended() if self.process.poll() is not None else ExecubenchError(exchange.error)
        status = self.client.status()
        return {
            "model": self.model.identity.model_dump(),
            "runtime": self.runtime.model_dump(),
            **exchange.model_dump(exclude={"notes", "error"}),
            **derive(exchange, self.runtime.timing_source, protocol).model_dump(),
            "load_ms": status["load_ms"],
            "peak_rss_mib": status["VmHWM"] / 1024 if "VmHWM" in status else None,
        }

    def serve_until_stopped(self) -> None:
        self.process.wait()
        raise self._ended()

    def _ended(self) -> ExecubenchError:
        how = describe_exit(self.process.returncode)
        return ExecubenchError(f"The host server {how}. Start it again. Its log ends:\n{log_tail(self.log)}")


@contextmanager
def local_model(
    entry: ModelEntry,
    version: str | None,
    threads: int | None,
    *,
    port: int = 0,
    key: str | None = None,
    store: Path | None = None,
) -> Iterator[LocalModel]:
    engine, threads = HostServer(ensure_runtime(version)), threads or default_threads()
    model = resolve_model(entry, engine.backends, store)
    with (
        tempfile.NamedTemporaryFile(prefix="execubench-server-", suffix=".log") as log,
        engine.serve(model.files, threads, Path(log.name), port=port, key=key) as (client, process),
    ):
        yield LocalModel(model, engine.identity(threads, Protocol()), client, process, Path(log.name))
