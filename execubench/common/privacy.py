"""Keeps this machine's paths, its name and its user's name out of records and logs."""

import getpass
import os
import platform
import re
from contextlib import suppress
from functools import cache

# The system's own folders, a phone's, and a server's routes. They are the same everywhere.
PUBLIC_ROOTS = ("proc", "sys", "dev", "data/local", "data/app", "sdcard", "system", "vendor", "apex", "v1")
PATH_START = re.compile(rf"(?<![\w/.>)\]*-])(?<!:(?=//))(?:~|(?!/(?:{'|'.join(PUBLIC_ROOTS)})\b)/[\w.@+-]+)/")
FOLDER = re.compile(r"""[^\s/'"`:;,()<>]+/""")
FOLDER_WITH_ANY_NAME = re.compile(r"[^/\n\0]{1,255}/")
# These name nobody, and are ordinary words of the messages.
COMMON_NAMES = frozenset({
    "admin", "android", "debian", "device", "host", "local", "localhost", "model",
    "phone", "root", "runner", "server", "shell", "test", "ubuntu", "user", "worker",
})  # fmt: skip
MIN_NAME_LENGTH = 3


def without_local_names(text: str) -> str:
    """Cut each absolute path down to `.../NAME`, and put `<user>` and `<host>` for the names of those."""
    kept = []
    position = 0
    while start := PATH_START.search(text, position):
        kept += [text[position : start.start()], ".../"]
        position = _end_of_folders(text, start)
    text = "".join(kept) + text[position:]
    for pattern, mark in _names():
        text = pattern.sub(mark, text)
    return text


def _end_of_folders(text: str, start: re.Match[str]) -> int:
    """Return where a path's last name begins. A name with a space counts as a folder only if there is such a one."""
    end = start.end()
    while True:
        any_name = FOLDER_WITH_ANY_NAME.match(text, end)
        if any_name and os.path.isdir(os.path.expanduser(text[start.start() : any_name.end()])):  # noqa: PTH111, PTH112
            end = any_name.end()
        elif plain := FOLDER.match(text, end):
            end = plain.end()
        else:
            return end


@cache
def _names() -> list[tuple[re.Pattern[str], str]]:
    host = platform.node()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(OSError, KeyError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    return [
        # Beside a slash, it is the owner of a repository on the Hub.
        (re.compile(rf"(?<![\w/<-]){re.escape(name)}(?![\w/>-])"), mark)
        for name, mark in names.items()
        if len(name) >= MIN_NAME_LENGTH and name.lower() not in COMMON_NAMES
    ]
