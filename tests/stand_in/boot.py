"""The phone's first process. It mounts what the phone sees, confines adbd, and reaps orphans."""

import ctypes
import errno
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SHELL = 2000
PR_SET_NO_NEW_PRIVS = 38
PR_SET_SECCOMP = 22
FILTER_MODE = 2
LOAD = 0x20
JUMP_IF_EQUAL = 0x15
RETURN = 0x06
ALLOW = 0x7FFF0000
FAIL = 0x00050000
SOCKET_CALL = 41


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True, timeout=30)


def refuse_vsock():
    """adbd also listens on vsock, which a network namespace may not confine."""
    rules = [
        (LOAD, 0, 0, 0),  # The call's number.
        (JUMP_IF_EQUAL, 0, 3, SOCKET_CALL),
        (LOAD, 0, 0, 16),  # Its first argument.
        (JUMP_IF_EQUAL, 0, 1, socket.AF_VSOCK),
        (RETURN, 0, 0, FAIL | errno.EACCES),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == prctl(PR_SET_SECCOMP, FILTER_MODE, program, 0, 0) == 0
    try:
        socket.socket(socket.AF_VSOCK)
    except PermissionError:
        return
    sys.exit("The filter lets vsock through.")


def main():
    settings = json.loads(sys.argv[1])
    root = Path(settings["root"])
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], "not in the lab"
    for inside, outside in settings["shared"].items():
        (root / inside).mkdir(parents=True, exist_ok=True)
        mount("--bind", "-o", "ro", outside, root / inside)
    for name in ("null", "zero", "urandom"):
        (root / "dev" / name).touch()
        mount("--bind", f"/dev/{name}", root / "dev" / name)
    mount("-t", "devpts", "-o", "newinstance,ptmxmode=666", "devpts", root / "dev/pts")
    mount("-t", "proc", "proc", root / "proc")
    for name in ("meminfo", "cpuinfo"):
        mount("--bind", root / "data/stand-in" / name, root / "proc" / name)
    for folder in ("data/local/tmp", "sdcard") if settings["storage_mib"] else ():
        mount("-t", "tmpfs", "-o", f"size={settings['storage_mib']}m,uid={SHELL}", "tmpfs", root / folder)
    if settings["noexec"]:
        mount("-t", "tmpfs", "-o", f"noexec,uid={SHELL}", "tmpfs", root / "data/local/tmp")
    refuse_vsock()
    if (adbd := os.fork()) == 0:
        os.chroot(root)
        os.chdir("/")
        os.setgroups([])
        os.setgid(SHELL)
        os.setuid(SHELL)
        os.execve(settings["adbd"], ["adbd"], settings["environment"])
    while os.wait()[0] != adbd:
        pass


if __name__ == "__main__":
    main()
