"""A runner on a device: starting it, the connection to it, and its log."""

import json
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from execubench.common.files import MIB
from execubench.common.text import without_local_names
from execubench.devices.base import Device, DeviceError, DeviceLostError, Stream
from execubench.engines.requests import PHONE_LOST, Death
from execubench.engines.wire.diagnosis import (
    MISSING_SHADER,
    StartError,
    describe_death,
    describe_failed_start,
    error_lines,
    runtime_log,
)
from execubench.engines.wire.frames import ADDRESS, REPLY_HEADER, Field, encode_request
from execubench.errors import ExecubenchError
from execubench.pte.codes import describe_code
from execubench.schemas.request import Status

CONTROL_TIMEOUT_S = 60
LOAD_TIMEOUT_S = 600
MAX_JSON_BYTES = 64 * MIB
MAX_PAYLOAD_BYTES = 4096 * MIB

# The Python worker imports torch before it announces itself.
START_TIMEOUT_S = 300
# A process closes its sockets a moment before its exit code arrives. A large one takes seconds to unmap.
END_TIMEOUT_S = 10
WAKE_S = 5
KEPT_LOG_CHARACTERS = 2**16
SET_UP = ("configure", "load")


class RunnerError(ExecubenchError):
    """The runner could not do what it was asked."""

    status: Status = "error"
    """Of the request that met it."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code
        """ExecuTorch's error code, or 0."""


class RunnerLostError(RunnerError):
    """The connection has ended, and so has the runner."""


class RunnerTimeoutError(RunnerLostError):
    """The runner did not answer in time, so the connection was closed."""

    status = "timeout"


class Reply(NamedTuple):
    values: dict[str, Any]
    payload: bytearray


class Runner:
    """A runner takes one request at a time, so only one thread may use this."""

    def __init__(self, connection: socket.socket, relaunch: Callable[[], socket.socket] | None = None) -> None:
        self._connection = connection
        self._relaunch = relaunch
        self._set_up: dict[str, dict[str, Field]] = {}
        self._is_setting_up = False
        self.lost: RunnerLostError | None = None
        self.is_restarting = False
        self.has_quit = False
        """It has reported a failure, and ended."""

    def call(self, command: str, timeout_s: float = CONTROL_TIMEOUT_S, **fields: Field) -> Reply:
        """Send a request, and return its one reply."""
        self.send(command, **fields)
        return self.receive(timeout_s)

    def send(self, command: str, **fields: Field) -> None:
        self._is_setting_up = command in SET_UP
        if self._is_setting_up:
            self._set_up[command] = fields
        try:
            self._connection.settimeout(CONTROL_TIMEOUT_S)
            self._connection.sendall(encode_request(command, fields))
        except OSError:
            raise self._lose(RunnerLostError("The connection to the runner broke.")) from None

    def has_reply(self, timeout_s: float) -> bool:
        """Wait until ``receive`` has something to read, and return whether it has."""
        return bool(select.select([self._connection], [], [], timeout_s)[0])

    def receive(self, timeout_s: float) -> Reply:
        """Return the next reply. One that reports a failure is raised."""
        deadline = time.monotonic() + timeout_s
        try:
            json_bytes, payload_bytes = REPLY_HEADER.unpack(self._read(REPLY_HEADER.size, deadline))
            if json_bytes > MAX_JSON_BYTES or payload_bytes > MAX_PAYLOAD_BYTES:
                raise self._lose(RunnerLostError(f"The runner's reply is over {MAX_PAYLOAD_BYTES // MIB:,} MiB."))
            reply = Reply(dict(json.loads(self._read(json_bytes, deadline))), self._read(payload_bytes, deadline))
        except TimeoutError:
            raise self.give_up() from None
        except OSError:
            raise self._lose(RunnerLostError("The connection to the runner broke.")) from None
        except (ValueError, TypeError):
            raise self._lose(RunnerLostError("The runner's reply is not in the protocol's form.")) from None
        if "error" in reply.values:
            if reply.values.get("quits"):
                self._start_again()
            code = reply.values["code"]
            cause = f" {describe_code(code)}" if code else ""
            raise RunnerError(f"{reply.values['error']}.{cause}", code)
        return reply

    def rest(self) -> None:
        with suppress(RunnerLostError):  # The next request reports that, with its cause.
            self.call("rest")

    def give_up(self) -> RunnerLostError:
        """End a runner that takes too long, and return the error to raise."""
        return self._lose(RunnerTimeoutError("The runner ran out of time and was stopped."))

    def hang_up(self) -> None:
        """End the connection, and so the runner. This wakes a thread that is waiting for a reply."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _start_again(self) -> None:
        """Give the model a new runner, unless loading it is what failed."""
        if self._is_setting_up or not self._relaunch:
            self.has_quit = True
            return
        self.is_restarting = True
        self.hang_up()
        try:
            self._connection = self._relaunch()
            for command, fields in list(self._set_up.items()):
                self.call(command, LOAD_TIMEOUT_S, **fields)
        except ExecubenchError as error:
            raise self._lose(RunnerLostError(f"The runner could not be started again. {error}")) from None
        finally:
            self.is_restarting = False

    def _lose(self, error: RunnerLostError) -> RunnerLostError:
        self.lost = self.lost or error
        self.hang_up()
        return self.lost

    def _read(self, size: int, deadline: float) -> bytearray:
        data = bytearray(size)
        unread = memoryview(data)
        while unread:
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise TimeoutError
            self._connection.settimeout(left_s)
            count = self._connection.recv_into(unread)
            if not count:
                raise ConnectionResetError
            unread = unread[count:]
        return data


class RunnerProcess:
    """A started runner, whose stderr a thread copies into the log."""

    def __init__(self, device: Device, command: str, log: Path, launch: ExitStack) -> None:
        self._device = device
        self._command = command
        self._log = log
        self._launch = launch
        self._log_lock = threading.Lock()
        self._stopped = False
        self._device_error: DeviceError | None = None
        self.runner = Runner(self._start(), self._relaunch)

    def _start(self) -> socket.socket:
        self._stream = self._launch.enter_context(self._device.stream(f"{self._command} </dev/null"))
        port, key = _read_address(self._device, self._stream, self._log)
        address = ("127.0.0.1", self._launch.enter_context(self._device.forward(port)))
        try:
            connection = self._launch.enter_context(socket.create_connection(address, CONTROL_TIMEOUT_S))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(key.encode())
        except OSError as error:
            raise StartError(
                f"The runner started, and its port can't be reached ({error.strerror}). "
                "If the adb server runs on another machine, run execubench there."
            ) from None
        self.pid = self._stream.pid
        self._log_end = ""
        self._watcher = threading.Thread(target=self._copy_log, args=[self._stream], daemon=True)
        self._watcher.start()
        return connection

    def _relaunch(self) -> socket.socket:
        self._watcher.join(END_TIMEOUT_S)
        self._launch.close()
        self.write_log("The runner quit after a failure, and is started again.\n")
        return self._start()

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
        if self.runner.is_restarting:
            return None
        if isinstance(self.runner.lost, RunnerTimeoutError):
            return Death(
                "The runner ran out of time and was stopped", "Raise protocol.request_timeout_s if it is slow."
            )
        if self.runner.lost:
            self.wait(END_TIMEOUT_S)
        if self._device_error:
            is_lost = isinstance(self._device_error, DeviceLostError)
            return PHONE_LOST if is_lost else Death("The device stopped answering", str(self._device_error))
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
        if not self.runner.has_quit and (death := self.death()):
            return ExecubenchError(f"{death.what} while {activity}. {death.advice}")
        self.stop()
        lines = error_lines(self._whole_log())
        logged = f" The runtime logged: {lines}" if lines else ""
        return RunnerError(f"The runner failed while {activity}. {cause or error}{logged}", error.code)

    @property
    def lacks_a_shader(self) -> bool:
        return bool(MISSING_SHADER.search(self._whole_log()))

    def _whole_log(self) -> str:
        """Return all that the runner has logged. A runner that was built with the NDK logs to logcat."""
        return self._device.scrubbed(self._log_end) or runtime_log(self._device, self.pid)

    def _copy_log(self, stream: Stream) -> None:
        """Copy the runner's stderr to the log. Unread, the runner's stderr would fill its pipe and stall it."""
        try:
            while stream.code is None:
                text = stream.read_stderr(WAKE_S)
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
    with ExitStack() as launch:
        process = RunnerProcess(device, command, log, launch)
        try:
            yield process
        finally:
            process.stop()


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
