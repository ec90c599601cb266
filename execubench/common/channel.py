"""Calls a function in a child process, one JSON line each way, under a deadline. ``serve`` is the child's side."""

import json
import os
import selectors
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from execubench.common.child import child, describe_exit, log_tail
from execubench.errors import ExecubenchError

MAX_ANSWER_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Channel:
    process: subprocess.Popen[bytes]
    log: Path
    name: str = "The child process"
    timed_out: threading.Event = field(default_factory=threading.Event)
    """Set when a call passes its deadline. The child is then killed, and takes no further calls."""

    def call(self, request: Any, timeout_s: float) -> Any:
        answer = json.loads(self._exchange(json.dumps(request).encode() + b"\n", timeout_s))
        if "error" in answer:
            raise ExecubenchError(f"{self.name} failed: {answer['error']}")
        return answer["result"]

    def _exchange(self, unsent: bytes, timeout_s: float) -> bytearray:
        assert self.process.stdin and self.process.stdout
        deadline = time.monotonic() + timeout_s
        received = bytearray()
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
def open_channel(python: Path, module: str, name: str, env: Mapping[str, str]) -> Iterator[Channel]:
    """Start a module that calls ``serve``. ``name`` is the child's in messages."""
    pipe = subprocess.PIPE
    with (
        tempfile.NamedTemporaryFile(prefix="execubench-child-") as log,
        child(python, module, env=env, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):
        yield Channel(process, Path(log.name), name)


def serve(handle: Callable[[Any], Any]) -> None:
    """Answer each line of input with what ``handle`` returns for it, or with the error that it raises."""
    # Grading code prints, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            answer = json.dumps({"result": handle(json.loads(line))})
        except Exception as error:  # noqa: BLE001
            answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
        print(answer, file=answers, flush=True)
