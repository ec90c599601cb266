"""Keeps text from models, devices and users as text wherever it is shown."""

import re
from collections.abc import Sequence

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MARKDOWN = re.compile(r"[\\`*_\[\]<>|&!#~$]")


def printable(text: str) -> str:
    """Spell out control characters, for a terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_csv(text: str) -> str:
    """Escape text for a spreadsheet, which would run text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_markdown(text: str) -> str:
    """Escape text for one line or table cell of Markdown."""
    return MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def slug(text: str) -> str:
    """Shorten text for a file name or an id."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())[:60].strip("-.") or "unnamed"


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Return how many characters, pieces or tokens two texts share before their first difference."""
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
