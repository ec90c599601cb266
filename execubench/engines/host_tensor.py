"""The tensor workload on this machine, through ExecuTorch's Python bindings."""

import logging
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from execubench.devices.base import Device, Watched
from execubench.devices.host import default_threads
from execubench.engines.base import Ask, Clock, Engine, ModelFiles, RunningEngine, failed, opening
from execubench.engines.tensors import TensorEndpoint, take_outputs, task_of
from execubench.environments.build import lock_file
from execubench.environments.child import child, describe_exit
from execubench.errors import ExecubenchError
from execubench.graders.process import GraderProcess
from execubench.hashing import sha256_files
from execubench.host.runtime import HostRuntime
from execubench.pte.codes import describe_failure
from execubench.pte.program import read_program
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, Execution
from execubench.schemas.workload import WorkloadSpec
from execubench.store.raw import ETDUMP

log = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 600
SOURCES = [Path(__file__).parents[1] / "host" / name for name in ("tensor_worker.py", "server/native.py")]
WITHOUT_TORCH_FROM = (1, 6)
# Other kernels come in libraries that link to torch.
BUILT_IN = ("aten::", "dim_order_ops::", "executorch_prim::")


@dataclass(frozen=True)
class HostTensor:
    runtime: HostRuntime
    with_torch: bool = False
    """Import it even where it could be spared. It adds a few MiB to a model's memory, so two arms must be alike."""
    kind: Literal["host-tensor"] = "host-tensor"

    @property
    def backends(self) -> list[str]:
        return self.runtime.backends

    @property
    def can_spare_torch(self) -> bool:
        return not self.with_torch and tuple(map(int, self.runtime.executorch.split(".")[:2])) >= WITHOUT_TORCH_FROM

    def serving(self, workload: WorkloadSpec) -> Engine:
        return self

    def refusal(self, workload: WorkloadSpec) -> None:
        return None

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        return RuntimeIdentity(
            executorch=self.runtime.executorch,
            torch=self.runtime.torch,
            engine=self.kind,
            engine_version="torch only if needed" if self.can_spare_torch else None,
            engine_sha256=sha256_files([*SOURCES, lock_file(f"executorch-{self.runtime.executorch}")]),
            threads=threads or default_threads(),
            timing_source="native_monotonic",
            cache_mode="off",
        )

    @contextmanager
    def start(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> Iterator[RunningEngine]:
        device.stage(files.pte, spec.model.sha256)
        if files.data:
            device.stage(files.data, spec.model.data_sha256 or "")
        for file, each in zip(files.inputs, task_of(spec)["inputs"], strict=True):
            device.stage(file, each["sha256"])
        with self._launch(files, spec, log, profile=False) as (worker, threads, load):
            runtime = spec.runtime.model_copy(update={"threads": threads})
            process = Watched(lambda: worker.process.pid)
            yield RunningEngine(_Endpoint(worker, spec, log.parent), process, runtime, load, lambda: _death(worker))
        if task_of(spec)["profile"]:
            self._profile(files, spec, log)

    @contextmanager
    def _launch(
        self, files: ModelFiles, spec: JobSpec, log: Path, profile: bool
    ) -> Iterator[tuple[GraderProcess, int, Load]]:
        task, pipe = task_of(spec), subprocess.PIPE
        inputs = [
            {"path": str(f), "dtype": i["dtype"], "shape": i["shape"]}
            for f, i in zip(files.inputs, task["inputs"], strict=True)
        ]
        model = {"pte": str(files.pte), "data": files.data and str(files.data), "method": task["method"]}
        with (
            log.open("ab") as output,
            child(
                self.runtime.python, "execubench.host.tensor_worker", stdin=pipe, stdout=pipe, stderr=output
            ) as process,
        ):
            worker = GraderProcess(process, log, "The runtime")
            started = _call(
                worker,
                "start",
                LOAD_TIMEOUT_S,
                without_torch=self._spares_torch(files, spec),
                threads=spec.runtime.threads,
            )
            load_ms = _call(worker, "load", LOAD_TIMEOUT_S, **model, inputs=inputs, profile=profile)
            yield worker, started["threads"], Load(load_ms=load_ms, baseline_rss_kib=started["baseline_rss_kib"])

    def _spares_torch(self, files: ModelFiles, spec: JobSpec) -> bool:
        """Importing it takes seconds of every launch."""
        task = task_of(spec)
        plain = all(each["dtype"] != "bfloat16" for each in (*task["inputs"], *task["outputs"]) if each)
        operators = read_program(files.pte).methods[task["method"]].operators
        return self.can_spare_torch and plain and all(name.startswith(BUILT_IN) for name in operators)

    def _profile(self, files: ModelFiles, spec: JobSpec, log_file: Path) -> None:
        """In a launch of its own, since tracing costs time and memory."""
        with (
            self._launch(files, spec, log_file, profile=True) as (worker, _, _),
            tempfile.TemporaryDirectory() as folder,
        ):
            _call(worker, "run", spec.protocol.request_timeout_s, times=task_of(spec)["executions"], folder=folder)
            _call(worker, "dump", LOAD_TIMEOUT_S, path=str(log_file.with_name(ETDUMP).absolute()))
        if not log_file.with_name(ETDUMP).exists():
            log.warning("ExecuTorch %s writes no ETDump. Profile with 1.5.1 or later.", self.runtime.executorch)


@dataclass(frozen=True)
class _Endpoint(TensorEndpoint):
    worker: GraderProcess
    spec: JobSpec
    raw_folder: Path

    def generate(self, ask: Ask, timeout_s: float, clock: Clock) -> Exchange:
        started_ns, warmups = clock(), self.spec.protocol.warmups
        with tempfile.TemporaryDirectory() as folder:
            try:
                times = _call(self.worker, "run", timeout_s, times=warmups + ask.executions, folder=folder)
            except ExecubenchError as error:
                return failed(
                    ask, started_ns, clock, "timeout" if self.worker.timed_out.is_set() else "error", str(error)
                )
            ended_ns, outputs = clock(), take_outputs(self.spec, Path(folder), self.raw_folder)
        run = Execution(
            warmups=warmups, executions=ask.executions, latencies_ms=times, total_ms=sum(times), outputs=outputs
        )
        return Exchange(**opening(ask, started_ns), ended_ns=ended_ns, status="ok", execution=run)


def _call(worker: GraderProcess, operation: str, timeout_s: float, **arguments: Any) -> Any:
    try:
        return worker.call({"operation": operation, **arguments}, timeout_s)
    except ExecubenchError as error:
        raise ExecubenchError(describe_failure(str(error))) from None


def _death(worker: GraderProcess) -> str | None:
    if worker.timed_out.is_set():
        return "The runtime ran out of time and was stopped"
    code = worker.process.poll()
    return None if code is None else f"The runtime {describe_exit(code)}"
