"""Keeps text from models, devices and users as text wherever it is shown."""

import re

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MARKDOWN = re.compile(r"[\\`*_\[\]<>|&!#~$]")


def printable(text: str) -> str:
    """For a terminal: control characters are spelled out."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_csv(text: str) -> str:
    """For a spreadsheet, which would run text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_markdown(text: str) -> str:
    """For one line or table cell of Markdown."""
    return MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def slug(text: str) -> str:
    """For a file name or an id."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())[:60].strip("-.") or "unnamed"
