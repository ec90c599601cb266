"""What the parsers of dumps share: splitting text, and giving a value its provenance, or a reason for its absence."""

import re

from execubench.schemas.device import Fact

MAX_LINE = 2_000
UNREADABLE = "<unreadable>"

Value = bool | int | float | str | None


def lines(text: str) -> list[str]:
    """Split text into stripped lines, without empty ones.

    adb's old shell ends a line in CR LF, or on Windows in CR CR LF.
    """
    return [line for raw in re.split(r"[\r\n]+", text.lstrip("\ufeff")) if (line := raw.strip())]


def short_lines(text: str) -> list[str]:
    """Split text into lines, and drop the long ones.

    No line that a parser wants is long, so its patterns need never see one that is.
    """
    return [line for line in lines(text) if len(line) <= MAX_LINE]


def keep_lines(text: str, pattern: re.Pattern[str]) -> str:
    return "".join(f"{line}\n" for line in short_lines(text) if pattern.search(line))


def integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?[0-9]{1,15}", text) else None


def positive(text: str | None) -> int | None:
    number = integer(text)
    return number if number and number > 0 else None


def sections(text: str) -> dict[str, list[str]]:
    """Return the lines under each ``== heading``."""
    found: dict[str, list[str]] = {}
    current: list[str] = []
    for line in short_lines(text):
        if line.startswith("== "):
            current = found.setdefault(line[3:].strip(), [])
        else:
            current.append(line)
    return found


def pairs(found: list[str], separator: str) -> dict[str, str]:
    """Return whole keys with their first value. An empty or unreadable value is left out."""
    values: dict[str, str] = {}
    for line in found:
        key, _, value = (part.strip() for part in line.partition(separator))
        if value and value != UNREADABLE:
            values.setdefault(key, value)
    return values


def unknown(reason: str) -> Fact:
    return Fact(value=None, provenance="unknown", source=reason)


def reported(value: Value, source: str) -> Fact:
    """Make a fact that the device reported. ``source`` starts with the name of the dump."""
    if value is None:
        return unknown(f"the dumps don't give it ({source})")
    return Fact(value=value, provenance="reported", source=source)


def derived(value: Value, formula: str, reason: str) -> Fact:
    return unknown(reason) if value is None else Fact(value=value, provenance="derived", source=formula)


def published(value: Value, url: str | None) -> Fact:
    if value is None or url is None:
        return unknown("execubench has no page on which the maker gives it")
    return Fact(value=value, provenance="published", source=url)


def first_known(*facts: Fact) -> Fact:
    """Return the first fact that is known. Where none is known, the first one's reason stands."""
    return next((fact for fact in facts if fact.value is not None), facts[0])
