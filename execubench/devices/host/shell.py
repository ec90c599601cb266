"""This machine's shell."""

import os
import select
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from execubench.common.child import signal_group, signalled_if_orphaned
from execubench.devices.shell import SIGNALLED, Stream

# Any other variable could change a runner's speed or memory, and is not in a job's key. A plan's `runner_env` is.
PASSED_ON = ("PATH", "HOME", "TMPDIR")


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
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    with subprocess.Popen(
        ["/bin/sh", "-c", command],
        env=variables,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        bufsize=0,
        start_new_session=True,
    ) as process:
        try:
            with signalled_if_orphaned(process.pid, "KILL"):
                yield HostStream(process)
        finally:
            if process.returncode is None:
                signal_group(process, signal.SIGKILL)
