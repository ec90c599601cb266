"""A served model outside any job: for `host serve` and `host run`."""

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from execubench.devices.lock import using
from execubench.devices.registry import open_device
from execubench.engines.base import Generate
from execubench.engines.client import ServerClient
from execubench.engines.timing import derive
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.process import RunnerProcess
from execubench.errors import ExecubenchError
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.plans.load import checked_plan
from execubench.plans.targets import engine_line, find_targets, possible_backends
from execubench.schemas.job import RuntimeIdentity
from execubench.schemas.plan import ModelEntry, Plan
from execubench.schemas.protocol import Protocol
from execubench.workloads.base import user

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalModel:
    model: ResolvedModel
    runtime: RuntimeIdentity
    client: ServerClient
    process: RunnerProcess
    log: Path

    def generate(self, prompt: str, max_tokens: int | None, raw: bool, ignore_eos: bool) -> dict[str, Any]:
        """Run one request, and return all that is known of it. It has had no warm-up, so its speed is no benchmark."""
        chat = self.model.files.chat_template is not None and not raw
        cap = max_tokens or min(128, self.model.identity.window // 4)
        protocol = Protocol()
        origin = time.monotonic_ns()
        ask = Generate([user(prompt)] if chat else prompt, cap, ignore_eos=ignore_eos)
        exchange = self.client.generate(ask, protocol.request_timeout_s, lambda: time.monotonic_ns() - origin)
        if exchange.status != "ok":
            self._require_runner()
            raise ExecubenchError(exchange.error)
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
        self.process.wait(None)
        self._require_runner()

    def _require_runner(self) -> None:
        if death := self.process.death():
            raise ExecubenchError(f"{death.what}. {death.advice}")


@contextmanager
def local_model(
    entry: ModelEntry,
    version: str | None,
    threads: int | None,
    *,
    device_name: str = "host",
    engine: str | None = None,
    port: int = 0,
    key: str | None = None,
    store: Path | None = None,
) -> Iterator[LocalModel]:
    """Load a model on this machine or a phone, and serve it on this machine's loopback."""
    settings = {"devices": device_name, "engine": engine, "runtimes": [version] if version else [], "threads": threads}
    plan = checked_plan(Plan.model_validate({"models": [entry], "workloads": ["speed"], **settings}))
    (target,) = find_targets(plan.devices[0], plan)
    model = resolve_model(entry, possible_backends([target]), store)
    model.require_llm()
    if model.template_error:
        log.warning("%s", model.template_error)
    if target.choice:
        target = target.using(target.choice.for_model(model.identity.backends, model.kernels), plan)
    if not isinstance(target.engine, RunnerEngine):
        raise ExecubenchError(f"Only builtin and python serve a model from here, and not {target.engine.name}.")
    log.info("%s", engine_line(target))
    device = open_device(target.name)
    with ExitStack() as stack:
        if target.device.kind != "host":  # Whoever serves on this machine knows what else runs on it.
            stack.enter_context(using(device))
        log_file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="execubench-")), "server.log")
        serving = target.engine.serve(device, model.files, model.identity, target.runtime, log_file, port=port, key=key)
        loaded, client = stack.enter_context(serving)
        yield LocalModel(model, loaded.runtime, client, loaded.process, log_file)
