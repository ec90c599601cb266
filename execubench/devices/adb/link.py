"""The connection to one phone through the adb server, which adbutils starts if need be. No message names a serial.

adbutils only opens the connections. The two protocols that run over them are implemented here:

- The shell protocol, version 2, keeps stdout, stderr and the exit code apart and can close stdin. adbutils' own shell
  calls time out only between reads, never close stdin, and can pass off a lost phone's output as complete.
- The sync protocol copies a file under one deadline. adbutils' own push can cut a block short on a socket that has a
  timeout, and drops the phone's reason for a refusal. Its pull makes a folder of a missing file.
"""

import os
import re
import select
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from adbutils import AdbClient, AdbConnection, AdbError, AdbTimeout

from execubench.common.files import MIB, replacing
from execubench.devices.base import DeviceError, DeviceLostError, DeviceTimeoutError, Stream, unit_hash
from execubench.options import Option

SOCKET_TIMEOUT_S = 30
READY = "device"
ADVICE = {
    "unauthorized": "The phone has not allowed this computer. Unlock it and accept the prompt for USB debugging.",
    "authorizing": "The phone is still being authorized. Accept its prompt for USB debugging, and try again.",
    "offline": "The phone is offline. Plug it in again, or run `adb reconnect offline`.",
    "no": "This user may not open the phone's USB device. Install Android's udev rules, and plug it in again.",
}
LOST = "The phone was disconnected. Check its cable, and run again: finished jobs are not repeated."

UNIT_PREFIX = "unit-"

STDIN, STDOUT, STDERR, EXIT, CLOSE_STDIN = range(5)
SHELL_HEADER = struct.Struct("<BI")
# The oldest adbd's largest packet.
MAX_PAYLOAD = 4096 - SHELL_HEADER.size
KILL_TIMEOUT_S = 10

SYNC_HEADER = struct.Struct("<4sI")
BLOCK_BYTES = 64 * 1024
REGULAR_FILE = 0o100644
# A tenth of the slowest push seen on a phone.
SLOWEST_BYTES_PER_S = MIB
SLACK_S = 60


@dataclass(frozen=True)
class Attached:
    serial: str = field(repr=False)
    name: str
    """As a plan can spell it, with a hash in place of the serial."""
    model: str | None
    state: str

    @property
    def problem(self) -> str | None:
        other = f"The phone is in the state {self.state!r}. Start Android on it."
        return None if self.state == READY else ADVICE.get(self.state, other)


def server_address() -> tuple[str, int]:
    client = _client()
    return client.host, client.port


def server_is_running() -> bool:
    with suppress(OSError), socket.create_connection(server_address(), SOCKET_TIMEOUT_S):
        return True
    return False


def attached(salt: str) -> list[Attached]:
    """List the phones. A wireless serial can hold spaces, so it is taken from the listing that has tabs."""
    try:
        states = [line.split("\t", 1) for line in _listing("host:devices").splitlines() if "\t" in line]
        details = _listing("host:devices-l")
    except (AdbError, OSError, ValueError, subprocess.SubprocessError) as error:
        raise DeviceError(
            f"The adb server does not answer and could not be started ({type(error).__name__}). "
            "Install Android's platform tools, and check that `adb devices` works."
        ) from None
    phones = []
    for serial, state in states:
        model = re.search(rf"^{re.escape(serial)} .* model:(\S+)", details, re.MULTILINE)
        name = f"adb:{UNIT_PREFIX}{unit_hash(salt, serial)}"
        phones.append(Attached(serial, name, model[1] if model else None, state.split()[0]))
    return phones


def _listing(request: str) -> str:
    with _client().make_connection() as connection:
        connection.send_command(request)
        connection.check_okay()
        return str(connection.read_string_block())


def choose(name: str, salt: str) -> Attached:
    """Find an attached phone.

    ``name`` is `adb` or `adb:unit-HASH`. With the first, ``ANDROID_SERIAL`` counts as it does for adb.
    """
    phones = attached(salt)
    serial = os.environ.get("ANDROID_SERIAL")
    if not phones:
        raise DeviceError("No phone is attached. Plug one in with USB debugging on; `execubench doctor` checks it.")
    if name == "adb":
        matches = [each for each in phones if not serial or each.serial == serial]
    else:
        matches = [each for each in phones if each.name == name]
    if len(matches) != 1:
        problem = "Several phones are attached" if matches else "The phone that you named is not attached"
        choices = ", ".join(f"{each.name} ({each.model or each.state})" for each in phones)
        raise DeviceError(f"{problem}. Choose with {Option.DEVICE.set_to('adb:SERIAL')}, or with one of: {choices}.")
    if matches[0].problem:
        raise DeviceError(matches[0].problem)
    return matches[0]


@dataclass(frozen=True)
class Link:
    serial: str = field(repr=False)

    @contextmanager
    def service(self, request: str) -> Iterator[AdbConnection]:
        """Open a connection to a service of the phone's adbd."""
        with self.translated_errors():
            connection = _client().device(self.serial).open_transport(timeout=SOCKET_TIMEOUT_S)
        with connection:
            with self.translated_errors():
                connection.send_command(request)
                connection.check_okay()
            yield connection

    def ask_server(self, request: str, has_answer: bool = False) -> str:
        """Send a request about this phone to the adb server itself."""
        with self.translated_errors(), _client().device(self.serial).open_transport(request, SOCKET_TIMEOUT_S) as said:
            return str(said.read_string_block()) if has_answer else ""

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (AdbTimeout, TimeoutError):
            raise DeviceTimeoutError(f"The phone did not answer for {SOCKET_TIMEOUT_S} s. Plug it in again.") from None
        except (EOFError, ConnectionError, subprocess.SubprocessError):
            raise DeviceLostError(LOST) from None
        except AdbError as error:
            if re.search("not found|offline|closed|unauthorized|authorizing|connect|Unknown data", str(error)):
                raise DeviceLostError(LOST) from None
            raise DeviceError(f"adb said: {str(error).replace(self.serial, 'the phone')}") from None


def _client() -> AdbClient:
    return AdbClient(socket_timeout=SOCKET_TIMEOUT_S)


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
        with self._link.translated_errors(), suppress(ConnectionError):
            self._wire.sendall(SHELL_HEADER.pack(kind, len(data)) + data)

    def _receive(self, timeout_s: float) -> None:
        if not select.select([self._wire], [], [], timeout_s)[0]:
            return
        with self._link.translated_errors():
            data = self._wire.recv(2**18)
        if not data:
            raise DeviceLostError(LOST)
        self._pending += data
        while len(self._pending) >= SHELL_HEADER.size:
            kind, length = SHELL_HEADER.unpack_from(self._pending)
            if len(self._pending) < (end := SHELL_HEADER.size + length):
                return
            payload = self._pending[SHELL_HEADER.size : end]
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


def send_file(link: Link, file: Path, to: str) -> None:
    started = time.monotonic()
    with file.open("rb") as source, link.service("sync:") as connection, link.translated_errors():
        with suppress(ConnectionError):  # A phone that refuses hangs up, and its reason is still there to be read.
            _send(connection, b"SEND", f"{to},{REGULAR_FILE}".encode())
            while block := source.read(BLOCK_BYTES):
                _send(connection, b"DATA", block)
                _require_progress(started, source.tell(), file.name)
            connection.conn.sendall(SYNC_HEADER.pack(b"DONE", int(time.time())))
        kind, reason = _receive(connection)
    if kind != b"OKAY":
        raise DeviceError(f"The phone refused {file.name}: {reason.decode(errors='replace')}")


def receive_file(link: Link, path: str, to: Path) -> None:
    started = time.monotonic()
    with (
        replacing(to) as draft,
        draft.open("wb") as target,
        link.service("sync:") as connection,
        link.translated_errors(),
    ):
        _send(connection, b"RECV", path.encode())
        while (packet := _receive(connection))[0] == b"DATA":
            target.write(packet[1])
            _require_progress(started, target.tell(), path)
        if packet[0] != b"DONE":
            raise DeviceError(f"Can't read {path} on the device: {packet[1].decode(errors='replace')}")


def _send(connection: AdbConnection, kind: bytes, payload: bytes) -> None:
    connection.conn.sendall(SYNC_HEADER.pack(kind, len(payload)) + payload)


def _receive(connection: AdbConnection) -> tuple[bytes, bytes]:
    kind, length = SYNC_HEADER.unpack(connection.read_exact(SYNC_HEADER.size))
    return kind, connection.read_exact(min(length, BLOCK_BYTES)) if kind in (b"DATA", b"FAIL") else b""


def _require_progress(started: float, done_bytes: int, name: str) -> None:
    if time.monotonic() - started > SLACK_S + done_bytes / SLOWEST_BYTES_PER_S:
        raise DeviceTimeoutError(f"Copying {name} runs at under 1 MiB/s, and was stopped. Try another cable or port.")
