"""Runs the server in threads of this process. The clock is in the runner, so they can't disturb a measured time."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from execubench.engines.server.handler import Handler, Server
from execubench.engines.server.service import Service
from execubench.errors import ExecubenchError

STOP_TIMEOUT_S = 10


@contextmanager
def listening(service: Service, port: int, write_log: Callable[[str], None]) -> Iterator[str]:
    """Serve on loopback for the length of the block, and yield the server's URL. Port 0 takes a free one."""
    try:
        server = Server(("127.0.0.1", port), Handler)
    except OSError as error:
        raise ExecubenchError(f"Can't listen on port {port}: {error.strerror}. Pass another --port.") from error
    server.service = service
    server.write_log = write_log
    port = server.socket.getsockname()[1]
    stopping = threading.Event()

    def accept() -> None:
        # serve_forever would wake twice a second, and take as long to stop.
        while not stopping.is_set():
            server.handle_request()

    with server:
        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            stopping.set()
            socket.create_connection(("127.0.0.1", port), STOP_TIMEOUT_S).close()
            thread.join(STOP_TIMEOUT_S)
