"""Tensor work on a runner."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from execubench.engines.base import Clock, Execute, failed, opening
from execubench.engines.tensors import keep_output
from execubench.engines.timing import NS_PER_MS
from execubench.engines.wire.frames import joined
from execubench.engines.wire.runner import Reply, Runner, RunnerError
from execubench.models.tensor_task import Signature
from execubench.schemas.request import Exchange, Execution


def tensor_input(shape: Sequence[int], path: str) -> str:
    """Return the field for a tensor whose bytes are in a file on the device."""
    return f"tensor:{joined(shape)}:{path}"


def execute(
    runner: Runner, inputs: Sequence[str], executions: int, timeout_s: float, method: int = 0
) -> tuple[list[int], list[Reply]]:
    """Run a loaded method, and return the time of each execution in nanoseconds and the outputs of the last."""
    deadline = time.monotonic() + timeout_s
    runner.send("execute", input=inputs, executions=executions, method=method)
    outputs = []
    while "output" in (reply := runner.receive(deadline - time.monotonic())).values:
        outputs.append(reply)
    return reply.values["times_ns"], outputs


@dataclass(frozen=True)
class RunnerExecutions:
    runner: Runner
    methods: Sequence[str]
    """Those that are loaded."""
    staged: Mapping[str, str]
    """The inputs' paths on the device, by sha256."""
    raw_folder: Path

    def execute(self, request: Execute, timeout_s: float, clock: Clock) -> Exchange:
        started_ns = clock()
        try:
            times_ns, replies = run_request(self.runner, self.methods, request, self.staged, timeout_s)
        except RunnerError as error:
            return failed(request, started_ns, clock, error.status, str(error))
        ended_ns = clock()
        outputs = [
            keep_output(replace(signature, shape=reply.values["shape"]), reply.payload, self.raw_folder)
            for signature, reply in zip(request.outputs, replies, strict=True)
            if signature
        ]
        latencies = [each / NS_PER_MS for each in times_ns]
        run = Execution(
            warmups=request.warmups,
            executions=request.executions,
            latencies_ms=latencies,
            total_ms=sum(latencies),
            outputs=outputs,
        )
        return Exchange(**opening(request, started_ns), ended_ns=ended_ns, status="ok", execution=run)


def run_request(
    runner: Runner, methods: Sequence[str], request: Execute, staged: Mapping[str, str], timeout_s: float
) -> tuple[list[int], list[Reply]]:
    inputs = [input_field(each, staged) for each in request.inputs]
    return execute(runner, inputs, request.warmups + request.executions, timeout_s, methods.index(request.method))


def input_field(signature: Signature, staged: Mapping[str, str]) -> str:
    if signature.sha256:
        return tensor_input(signature.shape, staged[signature.sha256])
    return f"{signature.dtype}:{signature.scalar}"
