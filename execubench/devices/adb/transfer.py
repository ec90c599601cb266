"""adb's sync protocol, under one deadline for the whole file.

adbutils' own push can cut a block short on a socket that has a timeout, and drops the phone's reason for a refusal.
Its pull makes a folder of a missing file.
"""

import struct
import time
from contextlib import suppress
from pathlib import Path

from adbutils import AdbConnection

from execubench.common.files import MIB, replacing
from execubench.devices.adb.link import Link
from execubench.devices.shell import DeviceError, DeviceTimeoutError

HEADER = struct.Struct("<4sI")
BLOCK_BYTES = 64 * 1024
REGULAR_FILE = 0o100644
# A tenth of the slowest push seen on a phone.
SLOWEST_BYTES_PER_S = MIB
SLACK_S = 60


def send_file(link: Link, file: Path, to: str) -> None:
    started = time.monotonic()
    with file.open("rb") as source, link.service("sync:") as connection, link.errors_in_words():
        with suppress(ConnectionError):  # A phone that refuses hangs up, and its reason is still there to be read.
            _send(connection, b"SEND", f"{to},{REGULAR_FILE}".encode())
            while block := source.read(BLOCK_BYTES):
                _send(connection, b"DATA", block)
                _require_progress(started, source.tell(), file.name)
            connection.conn.sendall(HEADER.pack(b"DONE", int(time.time())))
        kind, reason = _receive(connection)
    if kind != b"OKAY":
        raise DeviceError(f"The phone refused {file.name}: {reason.decode(errors='replace')}")


def receive_file(link: Link, path: str, to: Path) -> None:
    started = time.monotonic()
    with (
        replacing(to) as draft,
        draft.open("wb") as target,
        link.service("sync:") as connection,
        link.errors_in_words(),
    ):
        _send(connection, b"RECV", path.encode())
        while (packet := _receive(connection))[0] == b"DATA":
            target.write(packet[1])
            _require_progress(started, target.tell(), path)
        if packet[0] != b"DONE":
            raise DeviceError(f"Can't read {path} on the device: {packet[1].decode(errors='replace')}")


def _send(connection: AdbConnection, kind: bytes, payload: bytes) -> None:
    connection.conn.sendall(HEADER.pack(kind, len(payload)) + payload)


def _receive(connection: AdbConnection) -> tuple[bytes, bytes]:
    kind, length = HEADER.unpack(connection.read_exact(HEADER.size))
    return kind, connection.read_exact(min(length, BLOCK_BYTES)) if kind in (b"DATA", b"FAIL") else b""


def _require_progress(started: float, done_bytes: int, name: str) -> None:
    if time.monotonic() - started > SLACK_S + done_bytes / SLOWEST_BYTES_PER_S:
        raise DeviceTimeoutError(f"Copying {name} runs at under 1 MiB/s, and was stopped. Try another cable or port.")
