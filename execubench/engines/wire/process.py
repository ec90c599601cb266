"""Starts a runner on a device, connects to it, keeps its log, and says why it ended."""

import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from execubench.common.privacy import without_local_names
from execubench.devices.base import Device
from execubench.devices.shell import DeviceError, Stream
from execubench.engines.base import Death
from execubench.engines.runners.binary import runtime_log
from execubench.engines.wire.diagnosis import (
    StartError,
    describe_death,
    describe_failed_start,
    describe_lost_device,
    error_lines,
)
from execubench.engines.wire.frames import ADDRESS
from execubench.engines.wire.runner import CONTROL_TIMEOUT_S, Runner, RunnerError, RunnerTimeoutError
from execubench.errors import ExecubenchError

# The Python worker imports torch before it announces itself.
START_TIMEOUT_S = 300
# A process closes its sockets a moment before its exit code arrives. A large one takes seconds to unmap.
END_TIMEOUT_S = 10
WAKE_S = 5
KEPT_LOG_CHARACTERS = 2**16


class RunnerProcess:
    """A started runner, whose stderr a thread copies into the log."""

    def __init__(self, device: Device, stream: Stream, runner: Runner, log: Path) -> None:
        self.runner = runner
        self.pid = stream.pid
        self._device = device
        self._stream = stream
        self._log = log
        self._log_end = ""
        self._log_lock = threading.Lock()
        self._stopped = False
        self._device_error: DeviceError | None = None
        self._watcher = threading.Thread(target=self._copy_log, daemon=True)
        self._watcher.start()

    def write_log(self, text: str) -> None:
        """Append to the log, unless the runner was stopped: by then the log's folder may be sealed."""
        with self._log_lock:
            if not self._stopped:
                with self._log.open("a", encoding="utf-8") as file:
                    file.write(without_local_names(self._device.scrubbed(text)))

    def wait(self, timeout_s: float | None) -> None:
        """Wait until the runner has ended, or the device is lost."""
        self._watcher.join(timeout_s)

    def death(self) -> Death | None:
        """Return how the runner ended, if it has."""
        if isinstance(self.runner.lost, RunnerTimeoutError):
            return Death(
                "The runner ran out of time and was stopped", "Raise protocol.request_timeout_s if it is slow."
            )
        if self.runner.lost:
            self.wait(END_TIMEOUT_S)
        if self._device_error:
            return describe_lost_device(self._device_error)
        if self._stream.code is not None:
            return describe_death(self._stream.code, self._whole_log())
        return Death("The connection to the runner broke", str(self.runner.lost)) if self.runner.lost else None

    def stop(self) -> None:
        self.runner.hang_up()
        self.wait(END_TIMEOUT_S)
        with self._log_lock:
            self._stopped = True

    def explained(self, error: RunnerError, activity: str, cause: str | None = None) -> ExecubenchError:
        """Stop the runner, and return the error with its cause, if that is known, and what the runtime logged.

        ``activity`` reads as "loading model.pte".
        """
        if death := self.death():
            return ExecubenchError(f"{death.what} while {activity}. {death.advice}")
        self.stop()
        lines = error_lines(self._whole_log())
        logged = f" The runtime logged: {lines}" if lines else ""
        return RunnerError(f"The runner failed while {activity}. {cause or error}{logged}", error.code)

    def _whole_log(self) -> str:
        """Return all that the runner has logged. A runner that was built with the NDK logs to logcat."""
        return self._device.scrubbed(self._log_end) or runtime_log(self._device, self.pid)

    def _copy_log(self) -> None:
        """Copy the runner's stderr to the log. Unread, the runner's stderr would fill its pipe and stall it."""
        try:
            while self._stream.code is None:
                text = self._stream.read_stderr(WAKE_S)
                if text:
                    self._log_end = (self._log_end + text)[-KEPT_LOG_CHARACTERS:]
                    self.write_log(text)
        except DeviceError as error:
            self._device_error = error
        except (OSError, ValueError):  # The stream was closed around a runner that would not end.
            return


@contextmanager
def launch_runner(device: Device, command: str, log: Path) -> Iterator[RunnerProcess]:
    """Run a shell command that becomes a runner, and connect to it. Nothing is sent to its stdin."""
    with ExitStack() as stack:
        stream = stack.enter_context(device.stream(f"{command} </dev/null"))
        port, key = _read_address(device, stream, log)
        local_port = stack.enter_context(device.forward(port))
        try:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", local_port), CONTROL_TIMEOUT_S))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(key.encode())
        except OSError as error:
            raise StartError(
                f"The runner started, and its port can't be reached ({error.strerror}). "
                "If the adb server runs on another machine, run execubench there."
            ) from None
        process = RunnerProcess(device, stream, Runner(connection), log)
        stack.callback(process.stop)
        yield process


def _read_address(device: Device, stream: Stream, log: Path) -> tuple[int, str]:
    """Return the port and the key that the runner prints. Its libraries may print other lines first."""
    while (line := stream.read_until(b"\n", START_TIMEOUT_S)) is not None:
        if address := ADDRESS.search(line):
            return int(address[1]), address[2]
    ended = stream.finish(END_TIMEOUT_S)
    said = device.scrubbed(ended.stderr)
    with log.open("a", encoding="utf-8") as file:
        file.write(said)
    raise describe_failed_start(device, ended.code, said)
