"""One connection to a runner."""

import json
import select
import socket
import time
from contextlib import suppress
from typing import Any, NamedTuple

from execubench.common.files import MIB
from execubench.engines.wire.frames import REPLY_HEADER, Field, encode_request
from execubench.errors import ExecubenchError
from execubench.pte.codes import describe_code
from execubench.schemas.request import Status

CONTROL_TIMEOUT_S = 60
LOAD_TIMEOUT_S = 600
MAX_JSON_BYTES = 64 * MIB
MAX_PAYLOAD_BYTES = 4096 * MIB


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

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.lost: RunnerLostError | None = None

    def call(self, command: str, timeout_s: float = CONTROL_TIMEOUT_S, **fields: Field) -> Reply:
        """Send a request, and return its one reply."""
        self.send(command, **fields)
        return self.receive(timeout_s)

    def send(self, command: str, **fields: Field) -> None:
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
            code = reply.values["code"]
            cause = f" {describe_code(code)}" if code else ""
            raise RunnerError(f"{reply.values['error']}.{cause}", code)
        return reply

    def give_up(self) -> RunnerLostError:
        """End a runner that takes too long, and return the error to raise."""
        return self._lose(RunnerTimeoutError("The runner ran out of time and was stopped."))

    def hang_up(self) -> None:
        """End the connection, and so the runner. This wakes a thread that is waiting for a reply."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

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
