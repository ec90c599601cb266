"""The ExecuTorch runtime of the stand-in's app and executor_runner: the x86-64 runner, as a child process."""

import socket
import subprocess
from pathlib import Path

from execubench.engines.wire.frames import ADDRESS
from execubench.engines.wire.runner import Runner

FOLDER = Path("/opt/runner")


def start_runtime():
    """The child ends with its connection, and so with this process."""
    plugins = [each.name for name in ("*_backend_*", "*_kernels_*", "libcustom_ops*") for each in FOLDER.glob(name)]
    command = [FOLDER / "ld-linux-x86-64.so.2", "--library-path", FOLDER, FOLDER / "runner", *plugins]
    child = subprocess.Popen(command, env={}, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    port, key = ADDRESS.search(child.stdout.readline()).groups()
    connection = socket.create_connection(("127.0.0.1", int(port)))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(key.encode())
    return Runner(connection)
