"""This machine's shell."""

import os
import select
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from execubench.devices.shell import SIGNALLED, Stream


class HostStream(Stream):
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        super().__init__()
        assert process.stdin and process.stdout and process.stderr
        self.pid = process.pid
        self._process = process
        self._input = process.stdin
        self._open = {process.stdout.fileno(): self._stdout, process.stderr.fileno(): self._stderr}

    def write(self, data: bytes) -> None:
        with suppress(BrokenPipeError):
            self._input.write(data)

    def close_input(self) -> None:
        self._input.close()

    def _receive(self, timeout_s: float) -> None:
        if not self._open:
            with suppress(subprocess.TimeoutExpired):
                code = self._process.wait(timeout_s)
                self.code = SIGNALLED - code if code < 0 else code
            return
        for descriptor in select.select(list(self._open), [], [], timeout_s)[0]:
            if data := os.read(descriptor, 2**16):
                self._open[descriptor] += data
            else:
                del self._open[descriptor]


@contextmanager
def host_stream(command: str) -> Iterator[Stream]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["/bin/sh", "-c", command], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
    ) as process:
        try:
            yield HostStream(process)
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
