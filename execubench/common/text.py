"""Makes text safe to show and to keep.

Text from models, devices and users stays text wherever it is shown. This machine's paths, its name and its user's name
are kept out of records and logs, which are also searched for secrets.
"""

import getpass
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MARKDOWN = re.compile(r"[\\`*_\[\]<>|&!#~$]")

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
# A second look for what must never be stored. The probe and the engines already keep these out.
SECRETS = {
    "a presigned address": rb"X-Amz-(?:Signature|Credential|Security-Token)=",
    "an ARN with an account's number": rb"arn:aws:devicefarm:[\w-]*:[0-9]{12}",
    "a Hugging Face token": rb"hf_[A-Za-z0-9]{34}\b",
    "ExecuServe's key": rb"es-adb-[0-9a-f]{40}",
}
# Prompts and replies may hold text of these shapes, so only what a device printed is searched for them.
IDENTIFIERS = {
    "a MAC address": rb"(?i)(?<![0-9a-f:])(?:[0-9a-f]{2}:){5}[0-9a-f]{2}(?![0-9a-f:])",
    "a serial number or an IMEI": rb"(?im)^[\[ \t]*[\w.]{0,100}(?:serial(?:no|_?number)?|imei\d?|meid|iccid|udid)"
    rb"[\] \t]*[:=][\[ \t]*\w{4}",
}
BLOCK_BYTES = 2**24
OVERLAP_BYTES = 256


def printable(text: str) -> str:
    """Spell out control characters, for a terminal, or a file that may be printed on one."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_csv(text: str) -> str:
    """Escape text for a spreadsheet, which would run text that starts like a formula."""
    return printable(f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text)


def for_markdown(text: str) -> str:
    """Escape text for one line or table cell of Markdown."""
    return MARKDOWN.sub(r"\\\g<0>", printable(" ".join(text.split())))


def slug(text: str) -> str:
    """Shorten text for a file name or an id."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())[:60].strip("-.") or "unnamed"


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Return how many characters, pieces or tokens two texts share before their first difference."""
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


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


def identifier_problems(folder: Path) -> list[str]:
    """List what a folder must not hold, by file and kind. What was found is not repeated."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return [f"{file.relative_to(folder)} holds {what}" for file in files for what in _found_in(file)]


def _found_in(file: Path) -> list[str]:
    from_device = file.parent.name == "probe" or file.suffix == ".log"
    patterns = {what: re.compile(each) for what, each in (SECRETS | (IDENTIFIERS if from_device else {})).items()}
    found = set()
    with file.open("rb") as source:
        text = b""
        while block := source.read(BLOCK_BYTES):
            text = text[-OVERLAP_BYTES:] + block
            found |= {what for what, pattern in patterns.items() if pattern.search(text)}
    return sorted(found)
