"""A test host made of this machine: it unpacks the uploaded package, and runs the uploaded spec."""

import json
import logging
import os
import platform
import socket
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

import yaml
from uv import find_uv_bin

from execubench.common.child import child, log_tail
from execubench.common.locations import cache_dir, packaged
from execubench.devicefarm.package.libraries import PYTHON
from execubench.devices.adb.link import choose, server_address
from execubench.devices.base import unit_salt
from execubench.devices.registry import open_device, using

log = logging.getLogger(__name__)

# The way to the internet. Nothing else of this environment is passed on.
PASSED_ON = "REQUESTS_CA_BUNDLE SSL_CERT_FILE http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY"
PHASES = ("install", "pre_test", "test", "post_test")
PRELUDE = f"""trap 'exit 130' INT TERM
devicefarm-cli() {{ [ "$*" = "use python {PYTHON}" ] && export PATH="$HOME/python:$PATH" || echo "No such version"; }}
"""

LENGTH_DIGITS = 4
BLOCK_BYTES = 2**16
CONNECT_TIMEOUT_S = 30
# After these, a connection takes one more request, for the phone.
CHOOSING_A_PHONE = (b"host:tport", b"host:transport")


@dataclass(frozen=True)
class HostJob:
    package: Path
    spec: str
    folder: Path
    timeout_s: float
    stop: threading.Event

    @property
    def log_dir(self) -> Path:
        return self.folder / "logs"


Executor = Callable[[HostJob], str]
"""Gives the job's result."""


def find_python() -> Path | None:
    """Find a Python that can load the wheels of the real test host."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return None
    found = sorted(Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob(f"versions/{PYTHON}.*/bin/python"))
    with suppress(OSError, subprocess.SubprocessError):
        command = [find_uv_bin(), "python", "find", "--no-project", "--system", "--offline", PYTHON]
        found.append(
            Path(subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.strip())
        )
    return found[0].resolve() if found else None


class LocalHost:
    def __init__(self, device: str, python: Path | None, hidden: Sequence[Path]) -> None:
        opened = open_device(device)
        self._device = opened
        self._python = python or Path(sys.executable).resolve()
        self._serial = "this-machine" if opened.name == "host" else choose(opened.name, unit_salt()).serial
        # The Python worker's environment lies in the cache, so a rehearsal without a phone can't be kept from that.
        ours = [packaged("cli").parents[1], *hidden, *([] if opened.name == "host" else [cache_dir()])]
        self._hidden = [each.resolve() for each in ours if each.is_dir()]

    def __call__(self, task: HostJob) -> str:
        with using(self._device), adb_relay(server_address()) as adb_port:
            started = time.monotonic()
            with zipfile.ZipFile(task.package) as archive:
                archive.extractall(task.folder / "package")
            log.debug("Unpacked the test package in %.1f s", time.monotonic() - started)
            result = self._run(task, adb_port)
        if result == "FAILED":
            said = log_tail(task.folder / "output.log").replace(self._serial, "<serial>")
            log.warning("The test spec failed. Its output ends:\n%s", said)
        return result

    def _run(self, task: HostJob, adb_port: int) -> str:
        (script := task.folder / "spec.sh").write_text(_script(task.spec))
        (task.folder / "python").mkdir()
        (task.folder / "python/python3").symlink_to(self._python)
        arguments = [str(script), str(task.folder / "package"), self._variables(task, adb_port), self._hide(task)]
        confine = str(Path(__file__).with_name("confine.py"))
        deadline = time.monotonic() + task.timeout_s
        with (
            (task.folder / "output.log").open("wb") as output,
            child(Path(sys.executable), confine, [json.dumps(arguments)], stdout=output) as process,
        ):
            while process.poll() is None:
                if task.stop.wait(0.05) or time.monotonic() > deadline:
                    return "STOPPED"
        return "FAILED" if process.returncode else "PASSED"

    def _hide(self, task: HostJob) -> list[str]:
        needed = (task.folder.resolve(), self._python)
        folders = [each for each in self._hidden if not any(path.is_relative_to(each) for path in needed)]
        return [str(each) for each in folders if not any(other in each.parents for other in folders)]

    def _variables(self, task: HostJob, adb_port: int) -> dict[str, str]:
        return {
            **{name: os.environ[name] for name in PASSED_ON.split() if name in os.environ},
            "PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "ANDROID_ADB_SERVER_PORT": str(adb_port),
            "HOME": str(task.folder),
            "TMPDIR": str(task.folder),
            "DEVICEFARM_DEVICE_UDID": self._serial,
            "DEVICEFARM_DEVICE_NAME": self._serial,
            "DEVICEFARM_LOG_DIR": str(task.log_dir),
            "DEVICEFARM_TEST_PACKAGE_PATH": str(task.folder / "package"),
        }


def _script(spec: str) -> str:
    """Turn a test spec into a shell script.

    Only a command of the `test` phase can fail the job, and the first that does ends the phase.
    """
    phases = yaml.safe_load(spec).get("phases", {})
    lines = [PRELUDE, "code=0"]
    for name in PHASES:
        if commands := phases.get(name, {}).get("commands"):
            body = "".join(f"{command}\n" + ('[ "$?" = 0 ] || return 1\n' * (name == "test")) for command in commands)
            lines += [f"phase() {{\n{body}}}", "phase || code=1" if name == "test" else "phase"]
    return "\n".join([*lines, 'exit "$code"\n'])


class _Relay(ThreadingTCPServer):
    """An adb server as Device Farm's is reported to be: it drops all that a client sends to a shell."""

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
