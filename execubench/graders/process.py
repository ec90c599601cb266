"""Calls a function in the graders' environment, one JSON line each way, under a deadline."""

import json
import os
import selectors
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from execubench.environments.build import Environment, ensure_environment
from execubench.environments.child import child, describe_exit, log_tail
from execubench.errors import ExecubenchError

# On a test host, the folder that holds BFCL's simulators in place of an environment.
PACKAGED = "EXECUBENCH_PACKAGED_GRADERS"
MAX_ANSWER_BYTES = 256 * 2**20


def graders_environment() -> Environment:
    return ensure_environment("graders")


@dataclass(frozen=True)
class GraderProcess:
    process: subprocess.Popen[bytes]
    log: Path
    name: str = "The grader"
    timed_out: threading.Event = field(default_factory=threading.Event)
    """It is then killed, and takes no further calls."""

    def call(self, request: Any, timeout_s: float) -> Any:
        answer = json.loads(self._exchange(json.dumps(request).encode() + b"\n", timeout_s))
        if "error" in answer:
            raise ExecubenchError(f"{self.name} failed: {answer['error']}")
        return answer["result"]

    def _exchange(self, unsent: bytes, timeout_s: float) -> bytearray:
        assert self.process.stdin and self.process.stdout
        deadline, received = time.monotonic() + timeout_s, bytearray()
        os.set_blocking(self.process.stdin.fileno(), False)
        with selectors.DefaultSelector() as ready:
            ready.register(self.process.stdin, selectors.EVENT_WRITE)
            ready.register(self.process.stdout, selectors.EVENT_READ)
            while not received.endswith(b"\n"):
                if time.monotonic() > deadline or len(received) > MAX_ANSWER_BYTES:
                    self.timed_out.set()
                    self.process.kill()
                    raise ExecubenchError(f"{self.name} gave no answer within {timeout_s:g} s and was stopped.")
                for key, event in ready.select(deadline - time.monotonic()):
                    if event == selectors.EVENT_READ:
                        received += os.read(key.fd, 2**20) or self._died()
                        continue
                    with suppress(BrokenPipeError):
                        unsent = unsent[os.write(key.fd, unsent[: 2**16]) :]
                    if not unsent:
                        ready.unregister(key.fd)
        return received

    def _died(self) -> bytes:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        raise ExecubenchError(f"{self.name} {describe_exit(self.process.returncode or 0)}:\n{log_tail(self.log)}")


@contextmanager
def grader_process(module: str, env: Mapping[str, str] | None = None) -> Iterator[GraderProcess]:
    """Start ``module``, which must call ``execubench.graders.serve.serve``."""
    pipe, packaged = subprocess.PIPE, os.environ.get(PACKAGED)
    python = Path(sys.executable) if packaged else graders_environment().python
    env = {**(env or {}), "EXECUBENCH_CHILD_PACKAGES": packaged or ""}
    with (
        tempfile.NamedTemporaryFile(prefix="execubench-grader-") as log,
        child(python, module, env=env, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):
        yield GraderProcess(process, Path(log.name))
