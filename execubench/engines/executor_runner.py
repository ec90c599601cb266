"""ExecuTorch's `executor_runner` as an engine: a process for each request, whose times are lines of its log."""

import logging
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from execubench.devices.base import COMMAND_TIMEOUT_S, Device, Watched
from execubench.devices.shell import DeviceError, DeviceLostError, DeviceTimeoutError, Finished, command
from execubench.engines.base import Ask, Clock, Engine, ModelFiles, RunningEngine, failed, opening
from execubench.engines.binary import LOG_LINES, Binary, describe_crash, runtime_log
from execubench.engines.tensors import LLM_REFUSAL, TensorEndpoint, output_name, take_outputs, task_of
from execubench.errors import ExecubenchError
from execubench.pte.program import read_program
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, Execution, Output
from execubench.schemas.workload import WorkloadSpec
from execubench.store.raw import ETDUMP

log = logging.getLogger(__name__)

# A launch can be over between two samples. These report its peak when it has ended.
PEAK_REPORTERS = ("toybox time -v", "/usr/bin/time -v")
PEAK = re.compile(r"(?:Max RSS \(KiB\)|Maximum resident set size \(kbytes\)):\s*([1-9][0-9]*)")
NO_TIMES = "executor_runner logged no times. Build it with EXECUTORCH_ENABLE_LOGGING=ON and a log level of Info."
ONLY_TOTAL = "This executor_runner logs only its total time, so its latency is a mean that takes in the warm-ups."


@dataclass(frozen=True)
class ExecutorRunner:
    binary: Binary
    executorch: str | None
    kind: Literal["executor_runner"] = "executor_runner"
    backends = None

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        return self.binary.identity(self.kind, self.executorch, threads, "runner_log")

    def serving(self, workload: WorkloadSpec) -> Engine:
        return self

    def refusal(self, workload: WorkloadSpec) -> str | None:
        return None if workload.is_tensor else LLM_REFUSAL

    @contextmanager
    def start(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> Iterator[RunningEngine]:
        flags = _flags(device, files, spec)
        reporter = next((each for each in PEAK_REPORTERS if PEAK.search(device.run(f"{each} true").stderr)), "")
        with device.scratch() as folder:
            program = f"cd {command(folder)} && {self.binary.install(device, folder)} {command(*flags)}"
            endpoint = _Launches(device, program, reporter, folder, spec, log)
            first = endpoint.launch(1, spec.protocol.request_timeout_s, keep_log=True)
            load_ms = _numbers(r"Model loaded in (\S+) ms", first)
            load = Load(load_ms=load_ms[-1] if load_ms else None, baseline_rss_kib=None)
            caveats = [] if read_times(first, 0, 1)["latencies_ms"] else [ONLY_TOTAL]
            yield RunningEngine(
                endpoint, Watched(lambda: endpoint.pid), spec.runtime, load, lambda: endpoint.lost, caveats
            )
            if task_of(spec)["profile"]:
                endpoint.profile(self.binary.has_flag("etdump_path"))


def _flags(device: Device, files: ModelFiles, spec: JobSpec) -> list[str]:
    """A flag is left out where its default will do, since an older build refuses those that it lacks."""
    task = task_of(spec)
    inputs = [device.stage(file, each["sha256"]) for file, each in zip(files.inputs, task["inputs"], strict=True)]
    program = read_program(files.pte)
    values = {
        "model_path": device.stage(files.pte, spec.model.sha256),
        "data_path": files.data and device.stage(files.data, spec.model.data_sha256 or ""),
        "inputs": ",".join(inputs),
        "method_name": task["method"] if len(program.methods) + len(program.metadata) > 1 else None,
        "cpu_threads": spec.runtime.threads,
        "output_file": "output",
    }
    return [f"--{name}={value}" for name, value in values.items() if value]


@dataclass
class _Launches(TensorEndpoint):
    device: Device
    program: str
    reporter: str
    folder: str
    spec: JobSpec
    log: Path
    pid: int | None = None
    lost: str | None = None

    def generate(self, ask: Ask, timeout_s: float, clock: Clock) -> Exchange:
        started_ns, warmups = clock(), self.spec.protocol.warmups
        try:
            said = self.launch(warmups + ask.executions, timeout_s)
            ended_ns, peak = clock(), PEAK.search(said)
            times = read_times(said, warmups, ask.executions)
            run = Execution(**times, outputs=self._outputs(), peak_kib=int(peak[1]) if peak else None)
        except ExecubenchError as error:
            self.lost = "The phone was disconnected" if isinstance(error, DeviceLostError) else None
            return failed(
                ask, started_ns, clock, "timeout" if isinstance(error, DeviceTimeoutError) else "error", str(error)
            )
        return Exchange(**opening(ask, started_ns), ended_ns=ended_ns, status="ok", execution=run)

    def launch(self, times: int, timeout_s: float, flags: str = "", keep_log: bool = False) -> str:
        """Gives its log."""
        # Its log takes the place of its stdout, which leaves stderr to the reporter.
        inner = f"echo $$; rm -f {command(self.folder)}/output-*; "
        inner += f"{self.program} --num_executions={times} {flags} 2>&1 >/dev/null"
        deadline = time.monotonic() + timeout_s
        try:
            with self.device.stream(f"{self.reporter} {command('sh', '-c', inner)}") as stream:
                if not (first := stream.read_until(b"\n", COMMAND_TIMEOUT_S)) or not first.isdecimal():
                    raise DeviceError(f"The device's shell did not start: {stream.finish(COMMAND_TIMEOUT_S).said}")
                self.pid = pid = int(first)
                ended = stream.finish(deadline - time.monotonic())
        finally:
            self.pid = None
        said = self.device.scrubbed(ended.stdout) + runtime_log(self.device, pid, LOG_LINES + times)
        if ended.code or keep_log:
            with self.log.open("a", encoding="utf-8") as kept:
                kept.write(said)
        if ended.code:
            raise ExecubenchError(describe_crash("executor_runner", Finished(ended.code, "", said), said))
        return said + ended.stderr

    def profile(self, has_tracer: bool) -> None:
        try:
            if not has_tracer:
                raise DeviceError("It has no --etdump_path.")
            self.launch(
                task_of(self.spec)["executions"], self.spec.protocol.request_timeout_s, f"--etdump_path={ETDUMP}"
            )
            self.device.pull(f"{self.folder}/{ETDUMP}", self.log.with_name(ETDUMP))
        except ExecubenchError as error:
            log.warning("executor_runner gave no profile. %s Build it with EXECUTORCH_ENABLE_EVENT_TRACER=ON.", error)

    def _outputs(self) -> list[Output]:
        with tempfile.TemporaryDirectory() as here:
            for index, signature in enumerate(task_of(self.spec)["outputs"]):
                if signature:
                    self.device.pull(f"{self.folder}/{output_name(index)}", Path(here, output_name(index)))
            return take_outputs(self.spec, Path(here), self.log.parent)


def read_times(said: str, warmups: int, executions: int) -> dict[str, Any]:
    """The fields of an execution. A log can hold the lines of an earlier process of the same id, so the last count."""
    count = warmups + executions
    totals = _numbers(rf"Model executed successfully {count} time\(s\) in (\S+) ms", said)
    each = _numbers(rf"Iteration [0-9]+ of {count}: (\S+) ms", said)[-count:]
    if not totals:
        raise ExecubenchError(NO_TIMES)
    if 0 < len(each) < count:
        raise ExecubenchError(
            "Some of executor_runner's log was lost. Use fewer executions, or a larger logcat buffer."
        )
    return {"warmups": warmups, "executions": executions, "latencies_ms": each, "total_ms": totals[-1]}


def _numbers(pattern: str, said: str) -> list[float]:
    return [float(each) for each in re.findall(pattern, said) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", each)]
