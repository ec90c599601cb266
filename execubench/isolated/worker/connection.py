"""The worker's one connection, and its requests, whose fields are checked as the built-in runner checks them."""

import hmac
import os
import queue
import secrets
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from execubench.engines.wire.frames import ANNOUNCEMENT, MAX_REQUEST_BYTES, REQUEST_HEADER, decode_request, encode_reply

MAX_INTEGER = 2**63 - 1

Number = TypeVar("Number", int, float)

CLIENT_WAIT_S = 60
KEY_WAIT_S = 5
BAD_CLIENT = 3


class RequestError(Exception):
    """A request can't be answered. The worker reports it and takes the next."""


@dataclass(frozen=True)
class Request:
    command: str
    fields: Mapping[str, Sequence[str]]

    def values(self, name: str) -> Sequence[str]:
        return self.fields.get(name, [])

    def text(self, name: str) -> str:
        if not self.values(name):
            raise RequestError(f"The request's `{name}` is missing")
        return self.values(name)[0]

    def integer(self, name: str, least: int, most: int) -> int:
        return parse_number(int, name, self.text(name), least, most)

    def real(self, name: str, least: float, most: float) -> float:
        return parse_number(float, name, self.text(name), least, most)

    def integers(self, name: str, least: int, most: int, optional: bool = False) -> list[int]:
        return [] if optional and not self.values(name) else parse_integers(name, self.text(name), least, most)


def parse_integers(name: str, text: str, least: int, most: int) -> list[int]:
    return [parse_number(int, name, each, least, most) for each in text.split(",")] if text else []


def parse_number(kind: type[Number], name: str, text: str, least: Number, most: Number) -> Number:
    try:
        value = kind(text)
    except ValueError:
        raise RequestError(f"The request's `{name}` is no {'integer' if kind is int else 'number'}") from None
    if not least <= value <= most:
        raise RequestError(f"The request's `{name}` is out of bounds")
    return value


def accept_client() -> socket.socket:
    """Listen on loopback, print the port and a new key, and return the first client that sends that key."""
    key = secrets.token_hex(16)
    deadline = time.monotonic() + CLIENT_WAIT_S
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"{ANNOUNCEMENT} port={listener.getsockname()[1]} key={key}", flush=True)
        while (left_s := deadline - time.monotonic()) > 0:
            listener.settimeout(left_s)
            with suppress(OSError), listener.accept()[0] as client:
                client.settimeout(KEY_WAIT_S)
                if hmac.compare_digest(_read_exactly(client, len(key)), key.encode()):
                    client.settimeout(None)
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return socket.socket(fileno=client.detach())
    sys.exit("E No client sent the key in time")


class Connection:
    """A thread of its own sleeps on the socket, so the process ends with the connection."""

    def __init__(self, client: socket.socket) -> None:
        self.cancelled = False
        self.batching = False
        self._client = client
        self._requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        threading.Thread(target=self._read_requests, daemon=True).start()

    def receive(self) -> Request:
        return self._requests.get()

    def send(self, values: Mapping[str, Any], payload: bytes = b"") -> None:
        try:
            self._client.sendall(encode_reply(values, payload))
        except OSError:
            _end(0)

    def _read_requests(self) -> None:
        with suppress(OSError):
            while True:
                (size,) = REQUEST_HEADER.unpack(_read_exactly(self._client, REQUEST_HEADER.size))
                if size > MAX_REQUEST_BYTES:
                    _end(BAD_CLIENT, "A request is over 16 MiB")
                self._take(Request(*decode_request(_read_exactly(self._client, size))))
        _end(0)

    def _take(self, request: Request) -> None:
        if request.command == "cancel":
            self.cancelled = True
        elif request.command == "batch":
            self.batching = True
        else:
            self.cancelled = self.batching = False
            self._requests.put(request)


def _read_exactly(client: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        block = client.recv(size - len(data))
        if not block:
            raise ConnectionResetError
        data += block
    return data


def _end(code: int, reason: str | None = None) -> NoReturn:
    if reason:
        print(f"E {reason}", file=sys.stderr, flush=True)
    os._exit(code)
