"""A second look for what must never be stored. The probe and the engines already keep these out."""

import re
from collections.abc import Iterator
from pathlib import Path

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


def identifier_problems(folder: Path) -> list[str]:
    """List what a folder must not hold, by file and kind. What was found is not repeated."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return [f"{file.relative_to(folder)} holds {what}" for file in files for what in _found_in(file)]


def _found_in(file: Path) -> list[str]:
    from_device = file.parent.name == "probe" or file.suffix == ".log"
    patterns = {what: re.compile(each) for what, each in (SECRETS | (IDENTIFIERS if from_device else {})).items()}
    return sorted({what for block in _blocks(file) for what, pattern in patterns.items() if pattern.search(block)})


def _blocks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as source:
        tail = b""
        while block := source.read(BLOCK_BYTES):
            yield tail + block
            tail = block[-OVERLAP_BYTES:]
