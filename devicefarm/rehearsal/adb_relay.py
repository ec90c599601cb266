"""An adb server as Device Farm's is reported to be: it does not pass a shell's input on.

It relays to the real server, and drops all that a client sends once it has asked for a shell.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

LENGTH_DIGITS = 4
BLOCK_BYTES = 2**16
CONNECT_TIMEOUT_S = 30
# After these, a connection takes one more request, for the phone.
CHOOSING_A_PHONE = (b"host:tport", b"host:transport")


class _Relay(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64
    upstream: tuple[str, int]


class _Connection(StreamRequestHandler):
    server: _Relay
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection(self.server.upstream, CONNECT_TIMEOUT_S) as upstream:
            upstream.settimeout(None)  # It lasts as long as the client's, whose waits have deadlines.
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_answers, args=[upstream], daemon=True).start()
            try:
                self._pass_requests(upstream)
            finally:
                upstream.shutdown(socket.SHUT_RDWR)

    def _pass_requests(self, upstream: socket.socket) -> None:
        request = CHOOSING_A_PHONE[0]
        while request.startswith(CHOOSING_A_PHONE):
            length = self.rfile.read(LENGTH_DIGITS)
            request = self.rfile.read(int(length or b"0", 16))
            upstream.sendall(length + request)
        while data := self.rfile.read1(BLOCK_BYTES):
            if not request.startswith(b"shell"):
                upstream.sendall(data)

    def _pass_answers(self, upstream: socket.socket) -> None:
        with suppress(OSError):
            while data := upstream.recv(BLOCK_BYTES):
                self.connection.sendall(data)
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def adb_relay(upstream: tuple[str, int]) -> Iterator[int]:
    """Serve on loopback, and yield the port."""
    with _Relay(("127.0.0.1", 0), _Connection) as relay:
        relay.upstream = upstream
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield relay.server_address[1]
        finally:
            relay.shutdown()
