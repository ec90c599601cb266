"""A served model outside any job: for `host serve`, `host run` and `host compare`."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from execubench.common.text import shared_length
from execubench.devices.registry import open_device, using
from execubench.engines.builtin.build import runner_pins
from execubench.engines.client import ServerClient
from execubench.engines.qnn import npu_of
from execubench.engines.requests import Generate
from execubench.engines.timing import derive
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.runner import RunnerProcess
from execubench.errors import ExecubenchError
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.models.tensor_task import input_file
from execubench.plans.load import checked_plan
from execubench.plans.rows import subject_of
from execubench.plans.targets import engine_line, find_targets, possible_backends
from execubench.pte.encoders import Modality
from execubench.schemas.job import RuntimeIdentity
from execubench.schemas.plan import ModelEntry, Plan
from execubench.schemas.protocol import Protocol
from execubench.workloads.base import user

log = logging.getLogger(__name__)

RESTART_S = 0.2
PROMPTS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "A baker sells 12 loaves at 3 coins each and buys flour for 9 coins. How many coins are left? Think step by step.",
    "Translate into French: The café opens at dawn.",
    "Write a Python function that reverses a list.",
)


@dataclass(frozen=True)
class LocalModel:
    model: ResolvedModel
    runtime: RuntimeIdentity
    client: ServerClient
    process: RunnerProcess
    log: Path
    media: Sequence[dict[str, Any]] = ()
    """What each prompt is about."""

    def generate(self, prompt: str, max_tokens: int | None, raw: bool, ignore_eos: bool) -> dict[str, Any]:
        """Run one request, and return all that is known of it. It has had no warm-up, so its speed is no benchmark."""
        chat = self.model.files.chat_template is not None and not raw
        cap = max_tokens or min(128, self.model.identity.window // 4)
        protocol = Protocol()
        origin = time.monotonic_ns()
        ask = Generate([user(prompt, self.media)] if chat else prompt, cap, ignore_eos=ignore_eos)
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
        while True:
            self.process.wait(None)
            time.sleep(RESTART_S)  # A runner that quits after a failed request is started again.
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
    aar: Path | None = None,
    port: int = 0,
    key: str | None = None,
    store: Path | None = None,
    media_files: Mapping[Modality, Sequence[Path]] | None = None,
) -> Iterator[LocalModel]:
    """Load a model on this machine or a phone, and serve it on this machine's loopback."""
    settings: dict[str, Any] = {
        "devices": device_name,
        "engine": engine,
        "runtimes": [version] if version else [],
        "threads": threads,
    }
    settings["aar"] = aar and str(aar)
    plan = checked_plan(Plan.model_validate({"models": [entry], "workloads": ["speed"], **settings}))
    (target,) = find_targets(plan.devices[0], plan)
    model = resolve_model(entry, possible_backends([target]), store)
    model.require_llm()
    if model.template_error:
        log.warning("%s", model.template_error)
    media = [
        part for modality, files in (media_files or {}).items() if files for part in _parts(model, modality, files)
    ]
    inputs = {part["tensor"]["sha256"]: input_file(part["tensor"]["sha256"]) for part in media}
    model = replace(model, files=replace(model.files, inputs=inputs))
    if target.choice:
        target = target.using(
            target.choice.for_model(model.identity.backends, model.kernels, npu_of(model.files)), plan
        )
    if not isinstance(target.engine, RunnerEngine):
        raise ExecubenchError(f"Only builtin, aar and python serve a model from here, and not {target.engine.name}.")
    log.info("%s", engine_line(target))
    device = open_device(target.name)
    with ExitStack() as stack:
        if target.device.kind != "host":  # Whoever serves on this machine knows what else runs on it.
            stack.enter_context(using(device))
        log_file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="execubench-")), "server.log")
        serving = target.engine.serve(device, model.files, model.identity, target.runtime, log_file, port=port, key=key)
        loaded, client = stack.enter_context(serving)
        yield LocalModel(model, loaded.runtime, client, loaded.process, log_file, media)


def _parts(model: ResolvedModel, modality: Modality, files: Sequence[Path]) -> list[dict[str, Any]]:
    subject = subject_of(model, 0, None)
    parts: list[dict[str, Any]] = subject.media(modality, files)["media"]
    subject.require_template()
    return parts


def common_engine(versions: Sequence[str]) -> str | None:
    """Return the engine to name so that all versions get the same one. None if the default will do."""
    return None if set(versions) <= runner_pins().wheels.keys() else "python"


def side_by_side(
    load: Callable[[str], AbstractContextManager[LocalModel]],
    versions: Sequence[str],
    prompts: Sequence[str],
    max_tokens: int,
) -> dict[str, Any]:
    """Return one model's text under two runtimes, piece by piece."""
    prompts = prompts or PROMPTS
    runtimes = []
    pieces = []
    for version in versions:
        with load(version) as local:
            asks = [Generate([user(each)] if local.model.files.chat_template else each, max_tokens) for each in prompts]
            pieces.append([local.client.pieces(ask, Protocol().request_timeout_s) for ask in asks])
            runtimes.append(local.runtime.model_dump(exclude_none=True))
    replies = [
        {"prompt": prompt, "first_difference": None if a == b else shared_length(a, b), "a": a, "b": b}
        for prompt, a, b in zip(prompts, *pieces, strict=True)
    ]
    model = local.model.identity.model_dump(exclude={"memory"}, exclude_none=True)
    identical = sum(each["first_difference"] is None for each in replies)
    return {"model": model, "a": runtimes[0], "b": runtimes[1], "identical": identical, "replies": replies}


def described(found: dict[str, Any]) -> str:
    lines = []
    for each in found["replies"]:
        at = each["first_difference"]
        lines.append(f"> {each['prompt']}")
        lines.append(f"  both, {len(each['a'][:at])} pieces: {''.join(each['a'][:at])!r}")
        for side in "ab" if at is not None else "":
            lines.append(f"  {found[side]['executorch']} goes on: {' '.join(map(repr, each[side][at:]))}")
    return "\n".join([*lines, f"{found['identical']} of {len(found['replies'])} replies are identical."])
