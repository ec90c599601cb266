"""ExecuTorch's `llama_main` as an engine: a process for each request."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from execubench.devices.base import Device, DeviceError, DeviceLostError, DeviceTimeoutError, Finished, command
from execubench.engines.base import (
    PHONE_LOST,
    Clock,
    Engine,
    Generate,
    RunningEngine,
    failed,
    is_check,
    opening,
    stage_tokenizer,
)
from execubench.engines.prompts import Prompts, before_end_mark, text_runner_refusal
from execubench.engines.runners.binary import LLAMA_MAIN, ForeignRunner, Launches, describe_crash
from execubench.engines.runners.executor_runner import ExecutorRunner
from execubench.engines.timing import Timing, runner_stages
from execubench.engines.wire.runner import runtime_log
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.schemas.job import JobSpec, Load
from execubench.schemas.request import Exchange
from execubench.schemas.workload import WorkloadSpec

STATISTICS = "\nPyTorchObserver "
WALL_CLOCK = Timing(
    "runner_wall_clock",
    runner_stages,
    {"prefill": "(prompt_eval_end_ms - inference_start_ms)", "decode": "(inference_end_ms - prompt_eval_end_ms)"},
)
FIRST_LAUNCH = Generate("Light", max_tokens=2)
CAVEATS = (
    "llama_main starts anew for each request: later turns of a conversation prefill all of it again, client times "
    "include loading, and memory is seen only at the samples that fall inside a launch.",
    "llama_main does not print a token that is a lone byte, so emoji and rare scripts can be missing from replies. "
    "It can't vouch for the scores of tasks that need them.",
)


class LlamaMain(ForeignRunner):
    name = LLAMA_MAIN
    timings = (WALL_CLOCK,)

    @classmethod
    def request_seconds(cls, workload: WorkloadSpec, compute_s: float, load_s: float) -> float:
        """Add a load of the model to each request, and count a timed one twice."""
        return load_s + compute_s * (2 if workload.name == "speed" else 1)

    def serving(self, workload: WorkloadSpec) -> Engine:
        return ExecutorRunner(self.beside, self.executorch) if workload.is_tensor and self.beside else self

    def refusal(self, workload: WorkloadSpec) -> str | None:
        if workload.is_tensor:
            return "llama_main runs only LLM workloads. Put an executor_runner beside it."
        return "llama_main is no server, so the server contract does not apply to it." if is_check(workload) else None

    def model_refusal(self, files: ModelFiles) -> str | None:
        return text_runner_refusal("llama_main", files)

    @contextmanager
    def start(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> Iterator[RunningEngine]:
        flags = [
            f"--model_path={device.stage(files.pte, spec.model.sha256)}",
            f"--tokenizer_path={stage_tokenizer(device, files, spec)}",
            *([f"--data_paths={device.stage(files.data, spec.model.data_sha256 or '')}"] if files.data else []),
            "--temperature=0",
            *([f"--cpu_threads={spec.runtime.threads}"] if spec.runtime.threads else []),
        ]
        with device.scratch() as folder:
            prompt_file = f"{folder}/prompt.txt"
            program = f"{self.binary.install(device)} {command(*flags, f'--prompt_file={prompt_file}')}"
            prompts = Prompts(files, spec.model.window)
            endpoint = _TextLaunches(device, log, program, prompt_file, prompts, spec.protocol.warmups > 0)
            load = endpoint.load(spec.protocol.request_timeout_s)
            yield endpoint.running(endpoint, spec, log.read_text(encoding="utf-8"), load, CAVEATS)


@dataclass
class _TextLaunches(Launches):
    launch: str
    prompt_file: str
    prompts: Prompts
    warm_up: bool

    def load(self, timeout_s: float) -> Load:
        first = self.generate(FIRST_LAUNCH, timeout_s, time.monotonic_ns)
        if first.status != "ok":
            raise ExecubenchError(first.error)
        stats: Any = first.engine_stats["runner_stats"]
        return Load(load_ms=stats["model_load_end_ms"] - stats["model_load_start_ms"], baseline_rss_kib=None)

    def generate(self, ask: Generate, timeout_s: float, clock: Clock) -> Exchange:
        prompt = self.prompts.text(ask)
        tokens = self.prompts.count(prompt)
        started_ns = clock()
        if overflow := self.prompts.overflow(tokens, ask):
            return failed(ask, started_ns, clock, "overflow", overflow)
        try:
            ended, log, times = self._run(ask, prompt, timeout_s, clock)
        except DeviceTimeoutError:
            return failed(ask, started_ns, clock, "timeout", f"llama_main did not finish within {timeout_s:g} s.")
        except DeviceError as error:
            self.lost = PHONE_LOST if isinstance(error, DeviceLostError) else None
            return failed(ask, started_ns, clock, "error", str(error))
        if ended.code == 1 and tokens >= self.prompts.chunk:
            why = f"The runner fails on a prompt as long as this export's prefill chunk ({self.prompts.chunk} tokens). "
            return failed(ask, started_ns, clock, "overflow", why + describe_crash("llama_main", ended, log))
        if ended.code:
            return failed(ask, started_ns, clock, "error", describe_crash("llama_main", ended, log))
        try:
            answer = read_output(ended.stdout, prompt, () if ask.ignore_eos else self.prompts.end_marks, ask.max_tokens)
            return Exchange.model_validate({**opening(ask, started_ns), **times, **answer})
        except (ValueError, KeyError, TypeError):
            why = "The runner did not print the prompt, a reply and a PyTorchObserver line. Is it llama_main?"
            return failed(ask, started_ns, clock, "error", why)

    def _run(self, ask: Generate, prompt: str, timeout_s: float, clock: Clock) -> tuple[Finished, str, dict[str, Any]]:
        # A process's first request pays for page faults, so one that is timed for its own sake runs twice.
        flags = ["--ignore_eos", *(["--warmup"] if self.warm_up else [])] if ask.ignore_eos else []
        deadline = time.monotonic() + timeout_s
        launch = f"{self.launch} --max_new_tokens={ask.max_tokens} {' '.join(flags)} </dev/null"
        with tempfile.TemporaryDirectory() as here:
            file = Path(here, "prompt.txt")
            file.write_bytes(prompt.encode())
            self.device.push(file, self.prompt_file)
        try:
            with self.device.stream(launch) as stream:
                self.pid = stream.pid
                first_text_ns = clock() if stream.await_output(len(prompt.encode()) + 1, timeout_s) else None
                ended = stream.finish(deadline - time.monotonic())
        finally:
            self.pid = None
        times = {"first_text_ns": first_text_ns, "ended_ns": clock()}
        log = ""
        if ended.code or ask is FIRST_LAUNCH:
            log = self.device.scrubbed(ended.stderr) + runtime_log(self.device, stream.pid)
            self.keep_log(log)
        return ended, log, times


def read_output(stdout: str, prompt: str, end_marks: Sequence[str], max_tokens: int) -> dict[str, Any]:
    """Read the fields of an exchange.

    The runner prints the prompt, each token's text, a line end and its statistics.
    """
    text, _, last = stdout.rpartition(STATISTICS)
    stats = json.loads(last.partition("\n")[0])
    printed = text[text.index(prompt) + len(prompt) :]
    reply = before_end_mark(printed, end_marks)
    sampled = stats["generated_tokens"] + 1
    return {
        "status": "ok",
        "prompt": prompt,
        "reply": reply,
        "finish_reason": "stop" if reply != printed or sampled < max_tokens else "length",
        "prompt_tokens": stats["prompt_tokens"],
        "cached_tokens": 0,
        "sampled_tokens": sampled,
        "engine_stats": {"runner_stats": stats},
    }
