"""ExecuTorch's own `llama_main` and `executor_runner` as engines. Each takes a process for each request."""

import json
import logging
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from execubench.devices.base import (
    COMMAND_TIMEOUT_S,
    Device,
    DeviceError,
    DeviceLostError,
    DeviceTimeoutError,
    Finished,
    command,
)
from execubench.engines.base import Engine, stage_tokenizer
from execubench.engines.prompts import Prompts, before_end_mark, text_runner_refusal
from execubench.engines.requests import PHONE_LOST, Clock, Execute, Generate, RunningEngine, failed, opening
from execubench.engines.runners.binary import (
    EXECUTOR_RUNNER,
    LLAMA_MAIN,
    UNSUPPORTED,
    ForeignRunner,
    Launches,
    describe_crash,
)
from execubench.engines.tensors import OutputFolder, keep_profile, profiled_request, request_of, stage_inputs, stage_of
from execubench.engines.timing import Timing, runner_stages
from execubench.engines.wire.diagnosis import LOG_LINES, runtime_log
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.pte.program import read_program
from execubench.schemas.job import JobSpec, Load
from execubench.schemas.request import Exchange, Execution, Output
from execubench.schemas.workload import WorkloadSpec
from execubench.store.raw import ETDUMP

log = logging.getLogger(__name__)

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

# A launch can be over between two samples. These report its peak when it has ended.
PEAK_REPORTERS = ("toybox time -v", "/usr/bin/time -v")
PEAK = re.compile(r"(?:Max RSS \(KiB\)|Maximum resident set size \(kbytes\)):\s*([1-9][0-9]*)")
QUALCOMM_TIMES = re.compile(r"[0-9]+ inferences? took ")
LOGGED_TIMES = Timing("runner_log", runner_stages, {})
NO_TIMES = "executor_runner logged no times. Build it with EXECUTORCH_ENABLE_LOGGING=ON and a log level of Info."
ONLY_TOTAL = "This executor_runner logs only its total time, so its latency is a mean that takes in the warm-ups."
ALWAYS_TRACES = (
    "This executor_runner was built with the event tracer, and traces every launch, so its times include tracing. "
    "Time with a build that has none."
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
        return "llama_main is no server, so the server contract does not apply to it." if workload.is_check else None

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


class ExecutorRunner(ForeignRunner):
    """Its times are lines of its log."""

    name = EXECUTOR_RUNNER
    timings = (LOGGED_TIMES,)

    @classmethod
    def request_seconds(cls, workload: WorkloadSpec, compute_s: float, load_s: float) -> float:
        """Add a load of the model to each request."""
        return load_s + compute_s

    def refusal(self, workload: WorkloadSpec) -> str | None:
        if not workload.is_tensor:
            return "executor_runner runs only tensor workloads. Put a llama_main beside it."
        if len(workload.methods) > 1:
            return "executor_runner loads one method at a time. Use the built-in engine to load several together."
        inputs = [each for row in workload.rows for each in row.data["inputs"]]
        if any("scalar" in each or "bound" in each for each in inputs):
            return "executor_runner takes only tensors of their full size. Use the built-in engine."
        return None

    @contextmanager
    def start(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> Iterator[RunningEngine]:
        flags = _flags(device, files, spec)
        reporter = next((each for each in PEAK_REPORTERS if PEAK.search(device.run(f"{each} true").stderr)), "")
        with device.scratch() as folder:
            program = f"cd {command(folder)} && {self.binary.install(device)} {command(*flags)}"
            outputs = OutputFolder(log.parent, spec.workloads[0])
            endpoint = _TensorLaunches(
                device, log, program, reporter, folder, stage_inputs(device, files, spec), outputs
            )
            timeout_s = spec.protocol.request_timeout_s
            first = endpoint.launch(request_of(spec.workloads[0].rows[0], warmups=0), 1, timeout_s, keep_log=True)
            load_ms = _numbers(r"Model loaded in (\S+) ms", first)
            load = Load(load_ms=load_ms[-1] if load_ms else None, baseline_rss_kib=None)
            caveats = [] if read_times(first, 0, 1)["latencies_ms"] else [ONLY_TOTAL]
            if "ETDump written to file" in first:
                caveats.append(ALWAYS_TRACES)
            yield endpoint.running(endpoint, spec, first, load, caveats)
            if request := profiled_request(spec):
                endpoint.profile(request, files.pte, timeout_s, self.binary.has_flag("etdump_path"))


def _flags(device: Device, files: ModelFiles, spec: JobSpec) -> list[str]:
    """Return the runner's flags.

    A flag is left out where its default will do, since an older build refuses those that it lacks.
    """
    program = read_program(files.pte)
    values = {
        "model_path": device.stage(files.pte, spec.model.sha256),
        "data_path": files.data and device.stage(files.data, spec.model.data_sha256 or ""),
        "method_name": spec.workloads[0].methods[0] if len(program.methods) + len(program.metadata) > 1 else None,
        "cpu_threads": spec.runtime.threads,
        "output_file": "output",
    }
    return [f"--{name}={value}" for name, value in values.items() if value]


@dataclass
class _TensorLaunches(Launches):
    program: str
    reporter: str
    folder: str
    staged: Mapping[str, str]
    """The inputs' paths on the device, by sha256."""
    outputs: OutputFolder

    def execute(self, request: Execute, timeout_s: float, clock: Clock) -> Exchange:
        started_ns = clock()
        try:
            said = self.launch(request, request.warmups + request.executions, timeout_s)
            ended_ns = clock()
            peak = PEAK.search(said)
            times = read_times(said, request.warmups, request.executions)
            run = Execution(**times, outputs=self._outputs(request), peak_kib=int(peak[1]) if peak else None)
        except ExecubenchError as error:
            self.lost = PHONE_LOST if isinstance(error, DeviceLostError) else None
            return failed(
                request, started_ns, clock, "timeout" if isinstance(error, DeviceTimeoutError) else "error", str(error)
            )
        return Exchange(**opening(request, started_ns), ended_ns=ended_ns, status="ok", execution=run)

    def launch(self, request: Execute, times: int, timeout_s: float, flags: str = "", keep_log: bool = False) -> str:
        """Run the runner once, and return its log."""
        inputs = ",".join(self.staged[str(each.sha256)] for each in request.inputs)
        if inputs:
            flags += f" {command(f'--inputs={inputs}')}"
        # Its log takes the place of its stdout, which leaves stderr to the reporter.
        inner = f"echo $$; rm -f {command(self.folder)}/output-*; "
        inner += f"{self.program} --num_executions={times} {flags} 2>&1 >/dev/null"
        # toybox's `time` gives a signal's bare number as its exit code. A shell in between gives 128 more.
        outer = f"{command('sh', '-c', inner)}; exit $?"
        deadline = time.monotonic() + timeout_s
        try:
            with self.device.stream(f"{self.reporter} {command('sh', '-c', outer)} </dev/null") as stream:
                if not (first := stream.read_until(b"\n", COMMAND_TIMEOUT_S)) or not first.isdecimal():
                    raise DeviceError(f"The device's shell did not start: {stream.finish(COMMAND_TIMEOUT_S).said}")
                self.pid = pid = int(first)
                ended = stream.finish(deadline - time.monotonic())
        finally:
            self.pid = None
        said = self.device.scrubbed(ended.stdout) + runtime_log(self.device, pid, LOG_LINES + times)
        if ended.code or keep_log:
            self.keep_log(said)
        if ended.code:
            raise ExecubenchError(describe_crash("executor_runner", Finished(ended.code, "", said), said))
        return said + ended.stderr

    def profile(self, request: Execute, pte: Path, timeout_s: float, has_tracer: bool) -> None:
        try:
            if not has_tracer:
                raise DeviceError("It has no --etdump_path.")
            self.launch(request, request.executions, timeout_s, f"--etdump_path={ETDUMP}")
            dump = self.log.with_name(ETDUMP)
            self.device.pull(f"{self.folder}/{ETDUMP}", dump)
            keep_profile([(stage_of(request), dump.read_bytes())], pte, self.log.parent)
        except ExecubenchError as error:
            log.warning("executor_runner gave no profile. %s Build it with EXECUTORCH_ENABLE_EVENT_TRACER=ON.", error)

    def _outputs(self, request: Execute) -> list[Output]:
        outputs = []
        with tempfile.TemporaryDirectory() as here:
            pulled = Path(here, "output")
            for index, signature in enumerate(request.outputs):
                if signature:
                    self.device.pull(f"{self.folder}/output-{index}.bin", pulled)
                    outputs.append(self.outputs.keep(signature, pulled.read_bytes()))
        return outputs


def read_times(said: str, warmups: int, executions: int) -> dict[str, Any]:
    """Read the fields of an execution.

    A log can hold the lines of an earlier process of the same id, so the last count.
    """
    count = warmups + executions
    totals = _numbers(rf"Model executed successfully {count} time\(s\) in (\S+) ms", said)
    each = _numbers(rf"Iteration [0-9]+ of {count}: (\S+) ms", said)[-count:]
    if not totals and QUALCOMM_TIMES.search(said):
        raise ExecubenchError(f"The log is that of Qualcomm's qnn_executor_runner. {UNSUPPORTED}")
    if not totals:
        raise ExecubenchError(NO_TIMES)
    if 0 < len(each) < count:
        raise ExecubenchError(
            "Some of executor_runner's log was lost. Use fewer executions, or a larger logcat buffer."
        )
    return {"warmups": warmups, "executions": executions, "latencies_ms": each, "total_ms": totals[-1]}


def _numbers(pattern: str, said: str) -> list[float]:
    return [float(each) for each in re.findall(pattern, said) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", each)]
