"""Loads one method and times it. Runs in an ExecuTorch environment, and imports torch only where that is needed."""

import os
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from execubench.devices.procfs import parse_kib
from execubench.graders.serve import serve
from execubench.host.server.native import bindings

Json = dict[str, Any]


class Worker:
    def start(self, without_torch: bool, threads: int) -> Json:
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        if without_torch:
            os.environ["EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"] = "executorch"
        self.native = import_module("executorch.extension.pybindings._C") if without_torch else bindings()
        self.arrays = import_module("numpy" if without_torch else "torch")
        self.native._unsafe_reset_threadpool(threads)
        status = Path("/proc/self/status")
        rss_kib = parse_kib(status.read_text(), ["VmRSS"]).get("VmRSS") if status.exists() else None
        return {"threads": self.native._threadpool_get_thread_count(), "baseline_rss_kib": rss_kib}

    def load(self, pte: str, data: str | None, method: str, inputs: list[Json], profile: bool) -> float:
        options = {"data_path": data} if data else {}
        tracing = {"enable_etdump": True} if profile else {}
        started = time.perf_counter_ns()
        self.program = self.native._load_program(pte, **options, **tracing)
        self.method = self.program.load_method(method)
        load_ms = (time.perf_counter_ns() - started) / 1e6
        self.inputs = [self._tensor(**each) for each in inputs]
        return load_ms

    def run(self, times: int, folder: str) -> list[float]:
        latencies = []
        for _ in range(times):
            # A method may write over its inputs, and reads them from where they lie.
            fresh = [each.clone() if hasattr(each, "clone") else each.copy() for each in self.inputs]
            self.method.set_inputs(fresh)
            started = time.perf_counter_ns()
            self.method.execute()
            latencies.append((time.perf_counter_ns() - started) / 1e6)
        for index, output in enumerate(self.method.get_outputs()):
            if hasattr(output, "dtype"):
                Path(folder, f"output-{index}.bin").write_bytes(self._bytes(output))
        return latencies

    def dump(self, path: str) -> None:
        self.program.write_etdump_result_to_file(path, os.devnull)

    def _tensor(self, path: str, dtype: str, shape: list[int]) -> Any:
        data, kind = bytearray(Path(path).read_bytes()), getattr(self.arrays, dtype)
        return self.arrays.frombuffer(data, dtype=kind).reshape(shape) if data else self.arrays.zeros(shape, dtype=kind)

    def _bytes(self, output: Any) -> bytes:
        if self.arrays.__name__ == "torch":
            output = output.contiguous().reshape(-1).view(self.arrays.uint8).numpy()
        return bytes(import_module("numpy").asarray(output).tobytes())


if __name__ == "__main__":
    worker = Worker()
    serve(lambda request: getattr(worker, request.pop("operation"))(**request))
