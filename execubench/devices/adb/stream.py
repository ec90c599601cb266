"""adb's shell protocol, version 2, which keeps stdout, stderr and the exit code apart and can close stdin.

adbutils' own shell calls time out only between reads, never close stdin, and can pass off the output of a phone that
went away as complete.
"""

import select
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from execubench.devices.adb.link import LOST, SOCKET_TIMEOUT_S, Link
from execubench.devices.shell import DeviceError, DeviceLostError, Stream

STDIN, STDOUT, STDERR, EXIT, CLOSE_STDIN = range(5)
HEADER = struct.Struct("<BI")
# The oldest adbd's largest packet.
MAX_PAYLOAD = 4096 - HEADER.size
KILL_TIMEOUT_S = 10


class AdbStream(Stream):
    def __init__(self, link: Link, wire: socket.socket) -> None:
        super().__init__()
        self._link = link
        self._wire = wire
        self._pending = bytearray()
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_PAYLOAD):
            self._send(STDIN, data[start : start + MAX_PAYLOAD])

    def close_input(self) -> None:
        self._send(CLOSE_STDIN, b"")

    def _send(self, kind: int, data: bytes) -> None:
        # A command that has ended takes no input. If the phone has gone, the next read says so.
        with self._link.errors_in_words(), suppress(ConnectionError):
            self._wire.sendall(HEADER.pack(kind, len(data)) + data)

    def _receive(self, timeout_s: float) -> None:
        if not select.select([self._wire], [], [], timeout_s)[0]:
            return
        with self._link.errors_in_words():
            data = self._wire.recv(2**18)
        if not data:
            raise DeviceLostError(LOST)
        self._pending += data
        while len(self._pending) >= HEADER.size:
            kind, length = HEADER.unpack_from(self._pending)
            if len(self._pending) < (end := HEADER.size + length):
                return
            payload = self._pending[HEADER.size : end]
            del self._pending[:end]
            if kind == EXIT:
                self.code = payload[0]
            elif kind in (STDOUT, STDERR):
                (self._stdout if kind == STDOUT else self._stderr).extend(payload)


@contextmanager
def adb_stream(link: Link, command: str) -> Iterator[Stream]:
    with link.service(f"shell,v2,raw:echo $$; {command}") as connection:
        stream = AdbStream(link, connection.conn)
        pid = stream.read_until(b"\n", SOCKET_TIMEOUT_S)
        if not pid or not pid.isdecimal():
            raise DeviceError(f"The phone's shell did not start. It said: {stream.finish(SOCKET_TIMEOUT_S).said}")
        stream.pid = int(pid)
        try:
            yield stream
        finally:
            if stream.code is None:
                _kill(link, stream.pid)


def _kill(link: Link, pid: int) -> None:
    """Kill a command's process group.

    A command outlives its closed connection for seconds, or for good. adbd gives each a process group.
    """
    with suppress(DeviceError), link.service(f"shell,v2,raw:kill -s KILL -- -{pid} {pid}") as connection:
        AdbStream(link, connection.conn).finish(KILL_TIMEOUT_S)
