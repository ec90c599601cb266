"""The app as an engine: install, stage, start, forward, load, ask, stop."""

import logging
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from execubench.devices.base import Device, DeviceError, DeviceLostError, Watched
from execubench.engines.base import LACKS_CONTRACT, Engine, Platform
from execubench.engines.client import ServerClient, ServerError, lacking_of_contract
from execubench.engines.execuserve.app import PORT, App, Build, find_installed, read_apk, releases, wait_until
from execubench.engines.prompts import Prompts, before_end_mark, text_runner_refusal
from execubench.engines.requests import PHONE_LOST, Clock, Death, Generate, RunningEngine, failed
from execubench.engines.timing import MONOTONIC, Stages, Timing
from execubench.engines.wire.diagnosis import runtime_log
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.models.vocabularies import tokenizer_kind
from execubench.options import Option
from execubench.pte.codes import describe_failure
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, Message
from execubench.schemas.workload import WorkloadSpec

log = logging.getLogger(__name__)

RUN_TIMEOUT_S = 5
PAUSED = {"paused_thermal": "the phone is too hot", "paused_battery": "the phone's battery is low"}
EVIDENCE = ("prompt", "finish_reason", "prompt_tokens", "cached_tokens", "sampled_tokens")

START_TIMEOUT_S = 60
LOAD_TIMEOUT_S = 300
DEATH_TIMEOUT_S = 2
NO_CONTRACT = "does not speak the benchmark contract"
# The app feeds a longer prompt in pieces, and so one that has as many characters as the prefill chunk has tokens.
WHOLE_PROMPT_CHARACTERS = 1600


@dataclass(frozen=True)
class AppEndpoint:
    """Asks the app in a way that gives the model's own prompt, its untouched reply and true counts."""

    client: ServerClient
    prompts: Prompts
    has_contract: bool
    unaided: bool
    """For the contract's checks, which must see the app as it is."""
    pause_limit_s: float

    def generate(self, ask: Generate, timeout_s: float, clock: Clock) -> Exchange:
        if self.unaided:
            return _vouched(self.client.generate(ask, timeout_s, clock))
        prompt = self.prompts.text(ask)
        tokens = self.prompts.count(prompt)
        if overflow := self.prompts.overflow(tokens, ask):
            return failed(ask, clock(), clock, "overflow", overflow)
        sent = ask if self._can_chat(ask, prompt) else replace(ask, prompt=prompt, tools=None)
        exchange = self.client.generate(sent, timeout_s, clock)
        if exchange.status == "error" and (why := self.paused()):
            log.warning("ExecuServe has paused because %s. Waiting up to %.0f s.", why, self.pause_limit_s)
            if wait_until(lambda: not self.paused(), self.pause_limit_s):
                exchange = self.client.generate(sent, timeout_s, clock)
        asked = {"prompt": exchange.prompt or prompt, "messages": None if isinstance(ask.prompt, str) else ask.prompt}
        exchange = exchange.model_copy(update=asked)
        if exchange.status == "ok" and not self.has_contract:
            exchange = self._without_end_mark(self._counted(exchange, tokens))
        return _vouched(exchange)

    def render(self, messages: Sequence[Message]) -> str:
        return self.client.render(messages)

    def status(self) -> dict[str, Any]:
        return self.client.status()

    def window(self) -> int:
        return self.prompts.window

    def paused(self) -> str | None:
        """Return why the app takes no requests for now."""
        with suppress(ServerError):
            return PAUSED.get(str(self.client.status().get("admission")))
        return None

    def _can_chat(self, ask: Generate, prompt: str) -> bool:
        """Say whether a request can go through the chat route.

        Only the chat route reuses the cache. But it has templates of its own, and rewrites tool calls.
        """
        if isinstance(ask.prompt, str) or ask.tools:
            return False
        if not (self.has_contract or ask.reuse_cache) and any(each.get("role") == "assistant" for each in ask.prompt):
            return False  # It could not be told to start cold.
        try:
            return self.client.render(ask.prompt) == prompt
        except ServerError:
            return False

    def _without_end_mark(self, exchange: Exchange) -> Exchange:
        """Cut the end token's text off. The app does that only if it knows the model's family by the file's name."""
        reply = before_end_mark(exchange.reply, self.prompts.end_marks)
        if reply == exchange.reply:
            return exchange
        return exchange.model_copy(update={"reply": reply, "finish_reason": "stop"})

    def _counted(self, exchange: Exchange, prompt_tokens: int) -> Exchange:
        """Complete an exchange from the app's history.

        A streamed completion has no timings, and only the app's history says which counts it estimated.
        """
        run_id = str(exchange.engine_stats.get("id")).partition("-")[2]
        run = wait_until(partial(self._listed_run, run_id), RUN_TIMEOUT_S)
        try:
            exact = not (run["estimated_prompt_tokens"] or run["cached_tokens"])
            # The cache's size inherits every earlier estimate.
            cache_sure = not run["cached_tokens"] or (
                run["prompt_tokens"] == prompt_tokens and not run["estimated_prompt_tokens"]
            )
            # The app counts pieces of text, and one piece holds all the tokens of a character.
            doubts = {
                "cached_tokens": not cache_sure,
                # Its cache holds earlier replies as they were generated, which a template may render otherwise.
                "prompt": not cache_sure,
                "sampled_tokens": self.prompts.splits_a_character(exchange.reply),
            }
            counts = {
                "prompt_tokens": run["prompt_tokens"] if exact else prompt_tokens,
                "cached_tokens": min(run["cached_tokens"], prompt_tokens),
                "sampled_tokens": run["completion_tokens"],
                "uncertain": [name for name, doubted in doubts.items() if doubted] or None,
            }
            return Exchange.model_validate(
                {**dict(exchange), **counts, "engine_stats": exchange.engine_stats | {"run": run}}
            )
        except (KeyError, TypeError, ValidationError):
            return _spoilt(exchange, "ExecuServe's history has no usable record of the request.")

    def _listed_run(self, run_id: str) -> dict[str, Any]:
        with suppress(ServerError, AttributeError, TypeError):
            runs = self.client.call("/v1/execuserve/runs?limit=8").get("data", [])
            return next((each for each in runs if each.get("id") == run_id), {})
        return {}


def _vouched(exchange: Exchange) -> Exchange:
    if exchange.status == "ok" and (lacking := [name for name in EVIDENCE if getattr(exchange, name) is None]):
        return _spoilt(exchange, f"ExecuServe's answer lacks {', '.join(lacking)}.")
    return exchange


def _spoilt(exchange: Exchange, why: str) -> Exchange:
    return exchange.model_copy(update={"status": "error", "error": why})


def app_stages(exchange: Exchange) -> Stages | None:
    """Return a released app's times. Its first_token_ms also counts the queue, the load and emptying the cache."""
    run = exchange.engine_stats.get("run")
    prefill, decode = (run.get("prefill_ms"), run.get("decode_ms")) if isinstance(run, dict) else (None, None)
    return Stages(prefill, decode) if isinstance(prefill, int | float) and isinstance(decode, int | float) else None


APP_CLOCK = Timing("execuserve_wall_clock", app_stages, {"prefill": "run.prefill_ms", "decode": "run.decode_ms"})


@dataclass(frozen=True)
class ExecuServe(Engine):
    name = "execuserve"
    timings = (MONOTONIC, APP_CLOCK)
    # NPU exports can't be pushed: the app has to download those itself.
    known_backends = ("XnnpackBackend", "VulkanBackend")
    plan_keys = frozenset({"apk", "apk_sha256", "reinstall"})

    build: Build
    executorch: str
    require_contract: bool = False
    reinstall: bool = False

    @classmethod
    def is_named_by(cls, plan: Plan) -> bool:
        return bool(plan.apk or plan.apk_sha256 or plan.reinstall)

    @classmethod
    def obstacle(cls, plan: Plan, platform: Platform, version: str | None) -> str | None:
        if not platform.is_phone:
            return "it runs only on a phone"
        if plan.reinstall and not plan.apk:
            return f"{Option.REINSTALL} needs the APK to install, which {Option.APK} names"
        return (
            None if plan.apk or platform.device else f"a phone in Device Farm needs its APK, which {Option.APK} names"
        )

    @classmethod
    def open(cls, plan: Plan, platform: Platform, version: str | None) -> "ExecuServe":
        build = read_apk(Path(plan.apk)) if plan.apk else platform.device and find_installed(platform.device)
        if not build:
            raise ExecubenchError(
                f"ExecuServe is not installed on the phone. Install it, or pass its APK with {Option.APK}."
            )
        if plan.apk_sha256 not in (None, build.sha256):
            raise ExecubenchError(
                f"This build of ExecuServe has the sha256 {build.sha256}, and the plan pins {plan.apk_sha256}. "
                "Pass the pinned APK, or change apk_sha256."
            )
        name = f"ExecuServe {build.version}"
        release = build.release
        if release and set(plan.runtimes) - {release.executorch}:
            raise ExecubenchError(
                f"{name} runs ExecuTorch {release.executorch}, and the plan names {', '.join(plan.runtimes)}. "
                f"Leave out {Option.RUNTIME}, or pass the APK of a release that has that version."
            )
        if not release and len(plan.runtimes) != 1:
            newest = max(releases(), key=lambda each: each.version_code)
            raise ExecubenchError(
                f"execubench does not know which ExecuTorch {name} was built with, and the app does not say. "
                f"Name that one version with {Option.RUNTIME}. The newest known build, {newest.version_name} "
                f"({newest.version_code}), would take {Option.RUNTIME.set_to(newest.executorch)}."
            )
        if plan.require_contract and release and not release.contract:
            raise ExecubenchError(f"{name} {NO_CONTRACT}, which the plan requires. Take require_contract out.")
        return cls(build, release.executorch if release else plan.runtimes[0], plan.require_contract, plan.reinstall)

    @classmethod
    def restated_counts(cls, exchange: Exchange) -> Mapping[str, Any]:
        run = exchange.engine_stats.get("run")
        return {"sampled_tokens": run.get("completion_tokens")} if isinstance(run, dict) else {}

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        release = self.build.release
        return RuntimeIdentity(
            executorch=self.executorch,
            executorch_declared=release is None,
            engine=self.name,
            engine_version=self.build.version,
            engine_sha256=self.build.sha256,
            threads=threads,
            timing_source=_timing_source(bool(release and release.contract)),
            cache_mode=protocol.cache_mode,
        )

    def blockers(self, plan: Plan, checks_contract: bool) -> list[str]:
        found = [] if plan.apk_sha256 else [f"The APK is not pinned. Set apk_sha256: {self.build.sha256}"]
        if checks_contract and self.build.release and not self.build.release.contract:
            found.append(LACKS_CONTRACT)
        return found

    def refusal(self, workload: WorkloadSpec) -> str | None:
        if workload.is_tensor:
            return "ExecuServe runs only LLM workloads. Use the built-in engine, or executor_runner."
        if workload.is_check and (release := self.build.release) and not release.contract:
            return f"ExecuServe {self.build.version} {NO_CONTRACT}, so there is nothing to check."
        return None

    def model_refusal(self, files: ModelFiles) -> str | None:
        if files.data:
            return "ExecuServe loads no .ptd file. Use the built-in engine."
        if tokenizer_kind(files.tokenizer_file) != "tokenizer.json":
            return "ExecuServe takes only a tokenizer.json. Pass the source model's, or use the built-in engine."
        return text_runner_refusal("ExecuServe", files)

    @contextmanager
    def start(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> Iterator[RunningEngine]:
        app = App(device, self.build)
        key = f"es-adb-{secrets.token_hex(20)}"
        app.install(self.reinstall)
        with app.awake(), device.forward(PORT) as port:
            model_id = app.stage_model(files, spec)
            client = ServerClient(f"http://127.0.0.1:{port}", key, model_id)
            # Left to itself, the app takes one thread fewer than there are performance cores, and does not say so.
            threads = spec.runtime.threads or device.default_threads(
                device.conditions(app.pid()).allowed_cpus or [core.cpu for core in device.record.cores]
            )
            _start_server(app, client, threads)
            barred = client.status().get("broken") or ()
            if model_id in barred:
                # The app refuses a model for good once its process has died in a call of it.
                app.kill()
                app.rename_model(spec.model, model_id, barred)
                client = ServerClient(client.url, key, app.stage_model(files, spec))
                _start_server(app, client, threads)
            pid = app.pid()
            try:
                yield self._loaded(app, pid, self._endpoint(client, files, spec), spec, threads)
            finally:
                with suppress(DeviceError):
                    log.write_text(runtime_log(device, pid) if pid else "", encoding="utf-8")

    def _endpoint(self, client: ServerClient, files: ModelFiles, spec: JobSpec) -> AppEndpoint:
        lacking = lacking_of_contract(client)
        unaided = any(each.is_check for each in spec.workloads)
        if lacking and (self.require_contract or unaided):
            raise ExecubenchError(f"ExecuServe {self.build.version} {NO_CONTRACT}, which the plan requires: {lacking}.")
        prompts = Prompts(files, spec.model.window)
        return AppEndpoint(client, prompts, not lacking, unaided, spec.protocol.cooldown_limit_s)

    def _loaded(self, app: App, pid: int | None, endpoint: AppEndpoint, spec: JobSpec, threads: int) -> RunningEngine:
        death = partial(_death, app, pid, endpoint)
        try:
            load, status = _load(app, pid, endpoint.client)
        except ServerError as error:
            why = f"{ended.what} while loading." if (ended := death()) else describe_failure(str(error))
            raise ExecubenchError(f"ExecuServe did not load the model. {why}") from None
        if status.get("executorch", self.executorch) != self.executorch:
            raise ExecubenchError(
                f"The app says that it runs ExecuTorch {status['executorch']}. Pass that as {Option.RUNTIME}."
            )
        stated = status.get("threads")
        reported = {
            "timing_source": _timing_source(endpoint.has_contract),
            "threads": stated if isinstance(stated, int) and stated > 0 else threads,
        }
        process = Watched(lambda: pid, endpoint.status if "VmRSS" in status else None)
        caveats = () if endpoint.has_contract else _released_caveats(endpoint.prompts.chunk)
        return RunningEngine(endpoint, process, spec.runtime.model_copy(update=reported), load, death, caveats)


def _timing_source(has_contract: bool) -> str:
    return MONOTONIC.source if has_contract else APP_CLOCK.source


def _released_caveats(chunk: int) -> tuple[str, ...]:
    whole = min(WHOLE_PROMPT_CHARACTERS, chunk - 1)
    return (
        f"This ExecuServe {NO_CONTRACT}: times are whole milliseconds of the phone's wall clock, and there are no "
        f"token times. It feeds a prompt of over {whole:,} characters in pieces, which can change its tokens where "
        "they join, and gives a prefill rate that can't be compared with another engine's.",
        "This ExecuServe can't ignore the end token, so speed requests that stop early are left out. It cuts a reply "
        "that repeats one piece 33 times, and can drop a leading <think> block, so it can't vouch for scores of such "
        "replies.",
    )


def _start_server(app: App, client: ServerClient, threads: int) -> None:
    """Start the server, and wait until it takes our key.

    A forward connects even to a closed port, and /health also answers for a server that has another key.
    """

    def answers() -> bool:
        try:
            return client.call("/health", timeout_s=5).get("status") == "ok" and bool(client.status())
        except ServerError:
            app.device.run("true")  # Raises if the phone has gone.
            return False

    app.start(client.key, threads)
    if not wait_until(answers, START_TIMEOUT_S):
        raise DeviceError(
            f"ExecuServe's server did not come up within {START_TIMEOUT_S} s. "
            f"Open the app on the phone to see why, and check that nothing else there uses port {PORT}."
        )


def _load(app: App, pid: int | None, client: ServerClient) -> tuple[Load, dict[str, Any]]:
    route = f"/v1/execuserve/models/{client.model}"
    before = client.status()
    baseline = app.rss_kib(pid) or before.get("VmRSS")
    if before.get("resident") or before.get("lane") == "loading":
        # The app has loaded a model by itself. What it keeps of that would pass for its own size.
        client.call(f"{route}/unload", {}, LOAD_TIMEOUT_S)
        baseline = None
    started = time.monotonic()
    status = client.call(f"{route}/load", {}, LOAD_TIMEOUT_S)
    return Load(load_ms=1000 * (time.monotonic() - started), baseline_rss_kib=baseline), status


def _death(app: App, pid: int | None, endpoint: AppEndpoint) -> Death | None:
    try:
        if why := endpoint.paused():
            return Death(f"ExecuServe refused to go on because {why}, and had not resumed in time,")
        # A dying process closes its sockets a moment before it is gone.
        if wait_until(lambda: app.pid() != pid, DEATH_TIMEOUT_S):
            return Death("ExecuServe was killed (by a crash, by someone, or by the system for lack of memory)")
    except DeviceLostError:
        return PHONE_LOST
    except DeviceError:
        return Death("The phone stopped answering")
    return None
