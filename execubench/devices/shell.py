"""A command running in a device's shell. Every wait for it has a deadline for the whole, not for each read."""

import shlex
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from execubench.common.files import MIB
from execubench.errors import ExecubenchError

MAX_OUTPUT_BYTES = 64 * MIB
SIGNALLED = 128


class DeviceError(ExecubenchError):
    """A device did not do what it was asked."""


class DeviceLostError(DeviceError):
    """The device can't be reached any more."""


class DeviceTimeoutError(DeviceError):
    pass


@dataclass(frozen=True)
class Finished:
    code: int
    """As a shell gives it: 128 plus the number of the signal, where one ended the command."""
    stdout: str
    stderr: str

    @property
    def said(self) -> str:
        """Its last words, for a message."""
        return " ".join(f"{self.stdout} {self.stderr}".split())[-400:] or f"nothing (exit code {self.code})"


def command(*words: object) -> str:
    """Quote words into a shell command. Each word reaches the program as it is, whatever it holds."""
    return shlex.join(map(str, words))


class Stream(ABC):
    pid: int
    """Of the shell, and so of a program that it runs with `exec`."""

    def __init__(self) -> None:
        self.code: int | None = None
        self._stdout = bytearray()
        self._stderr = bytearray()

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def close_input(self) -> None: ...

    @abstractmethod
    def _receive(self, timeout_s: float) -> None:
        """Wait up to the timeout for more output or for the exit code, and keep what came."""

    def read_until(self, marker: bytes, timeout_s: float) -> str | None:
        """Return the output before the next marker. None if the command ends without one."""
        deadline = time.monotonic() + timeout_s
        while (at := self._stdout.find(marker)) < 0:
            if self.code is not None:
                return None
            self._wait(deadline, timeout_s)
        found = self._stdout[:at]
        del self._stdout[: at + len(marker)]
        return found.decode(errors="replace")

    def await_output(self, size: int, timeout_s: float) -> bool:
        """Wait, and say whether the command printed this many bytes before it ended."""
        deadline = time.monotonic() + timeout_s
        while len(self._stdout) < size and self.code is None:
            self._wait(deadline, timeout_s)
        return len(self._stdout) >= size

    def read_stderr(self, timeout_s: float) -> str:
        """Wait up to the timeout for any output or the exit code, and return the new part of stderr."""
        if not self._stderr and self.code is None:
            self._receive(timeout_s)
        text = self._stderr.decode(errors="replace")
        self._stderr.clear()
        self._stdout.clear()
        return text

    def finish(self, timeout_s: float) -> Finished:
        deadline = time.monotonic() + timeout_s
        self.close_input()
        while self.code is None:
            self._wait(deadline, timeout_s)
        return Finished(self.code, self._stdout.decode(errors="replace"), self._stderr.decode(errors="replace"))

    def _wait(self, deadline: float, timeout_s: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise DeviceTimeoutError(f"A command on the device did not end within {timeout_s:g} s.")
        self._receive(left)
        if len(self._stdout) + len(self._stderr) > MAX_OUTPUT_BYTES:
            raise DeviceError(f"A command on the device printed over {MAX_OUTPUT_BYTES // MIB} MiB, and was stopped.")
