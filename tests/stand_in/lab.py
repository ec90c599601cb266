"""A network namespace with only loopback in it, and a real adb server. Nothing in it can be reached from outside."""

import ctypes
import itertools
import os
import platform
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from tests.support import wait_for

TOOLS = Path(__file__).parents[2] / "build/adb"
QEMU = TOOLS / "usr/bin/qemu-aarch64-static"
PROGRAMS = "usr/lib/android-sdk/platform-tools"
LIBRARIES = ("usr/lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu/android")
CLONE_NEWNET = 0x40000000
ADB_PORT = 5037
LOOK_FOR_NO_PHONES = {
    "ADB_MDNS": "0",
    "ADB_MDNS_AUTO_CONNECT": "0",
    "ADB_EMU": "0",
    "ADB_USB": "0",
    "ADB_LOCAL_TRANSPORT_MAX_PORT": "0",
}


def why_not_here():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or os.geteuid():
        return "the stand-in phone needs root on x86-64 Linux"
    if not QEMU.exists():
        return "run `make stand-in` to unpack adb and qemu for the stand-in phone"
    if subprocess.run(["unshare", "-nmpf", "true"], capture_output=True, timeout=30, check=False).returncode:
        return "this system does not let the stand-in phone make its namespaces"
    return None


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@contextmanager
def running(command, log, env):
    """It dies with this process."""
    with (
        log.open("ab") as output,
        subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *map(str, command)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


class Lab:
    def __init__(self, folder, namespace):
        self.folder = folder
        self._namespace = namespace
        self.ports = itertools.count(6555)
        libraries = ":".join(str(TOOLS / each) for each in LIBRARIES)
        settings = " ".join(f"{name}={value}" for name, value in LOOK_FOR_NO_PHONES.items())
        self.program = folder / "bin/adb"
        self.program.parent.mkdir()
        self.program.write_text(
            f'#!/bin/sh\nHOME="{folder}" LD_LIBRARY_PATH="{libraries}" {settings} exec "{TOOLS / PROGRAMS}/adb" "$@"\n'
        )
        self.program.chmod(0o755)

    @contextmanager
    def entered(self):
        """For this thread, and for the threads and processes that it starts."""
        ours = {name: value for name, value in os.environ.items() if not name.startswith("ANDROID_")}
        with _back_afterwards(), mock.patch.dict(os.environ, ours, clear=True, ADBUTILS_ADB_PATH=str(self.program)):
            _call("setns", self._namespace, CLONE_NEWNET)
            yield self

    def adb(self, *arguments):
        assert Path("/proc/thread-self/ns/net").stat().st_ino == os.fstat(self._namespace).st_ino, "enter the lab first"
        command = [self.program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False).stdout


@contextmanager
def open_lab(folder):
    with ExitStack() as stack:
        with _back_afterwards():
            _call("unshare", CLONE_NEWNET)
            namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            stack.callback(os.close, namespace)
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
            lab = Lab(folder, namespace)
            server = [lab.program, "nodaemon", "server"]
            stack.enter_context(running(server, folder / "adb.log", {"PATH": os.environ["PATH"]}))
            wait_for(lambda: is_listening(ADB_PORT), 30)
        yield lab


@contextmanager
def _back_afterwards():
    with Path("/proc/thread-self/ns/net").open() as before:
        try:
            yield
        finally:
            _call("setns", before.fileno(), CLONE_NEWNET)


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")
