"""Reads the tool calls that are neither JSON nor Python: those of Qwen3.5, Gemma 4 and Llama's `<function=...>`."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from execubench.workloads.tools.literals import JSON_WORDS, MAX_CHARACTERS, UnreadableError, plain, read_literal

FUNCTION_TAG = "<function="
FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>(.*?)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
GEMMA_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
# Gemma 4's, and FunctionGemma's.
GEMMA_QUOTE = re.compile(r'<\|"\|>|<escape>')
BARE_KEY = re.compile(r"""("(?:[^"\\]|\\.)*+")|(?<=[{,])\s*+([^][{},:"\s][^][{},:"]*+):""", re.DOTALL)


class MarkupCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    written: dict[str, str]
    """The text of each argument whose syntax does not say whether it is a string."""


def markup_calls(text: str) -> list[MarkupCall] | None:
    """Read a block of calls. None if it is in another syntax."""
    is_function = text.lstrip().startswith(FUNCTION_TAG)
    if not (is_function or text.lstrip().startswith("call:")):
        return None
    if len(text) > MAX_CHARACTERS:
        raise UnreadableError(f"it has over {MAX_CHARACTERS:,} characters")
    return [_function_call(*each) for each in _all_of(FUNCTION, text)] if is_function else [_gemma_call(text)]


def _all_of(pattern: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    """Match a pattern again and again, up to the end of the text."""
    found = []
    at = 0
    while at < len(text):
        match = pattern.match(text, at)
        if not match:
            raise UnreadableError("a tag is not closed, or other text lies between the tags")
        found.append((match[1], match[2]))
        at = match.end()
    return found


def _function_call(name: str, body: str) -> MarkupCall:
    if body.lstrip().startswith("{"):
        return MarkupCall(plain(name), _object(body.strip()), {})
    pairs = _all_of(PARAMETER, body.strip())
    written = plain(dict(pairs))
    if len(written) < len(pairs):
        raise UnreadableError("it gives an argument twice")
    return MarkupCall(plain(name), {key: _value(text) for key, text in written.items()}, written)


def _value(text: str) -> Any:
    """Read an argument as a literal if it is one. Qwen's template writes booleans as Python does."""
    if text.strip().lower() in JSON_WORDS:
        return JSON_WORDS[text.strip().lower()]
    with suppress(UnreadableError):
        values = read_literal(f"[{text}]")
        if len(values) == 1:
            return values[0]
    return text


def _gemma_call(text: str) -> MarkupCall:
    match = GEMMA_CALL.fullmatch(text)
    parts = GEMMA_QUOTE.split(match[2]) if match else []
    if not match or len(parts) % 2 == 0:
        raise UnreadableError("it lacks a name, or its quotes don't pair up")
    quoted = "".join(json.dumps(part) if index % 2 else part for index, part in enumerate(parts))
    as_json = BARE_KEY.sub(lambda found: found[1] or f"{json.dumps(found[2].strip())}:", quoted)
    return MarkupCall(plain(match[1]), _object(as_json.strip()), {})


def _object(text: str) -> dict[str, Any]:
    value = read_literal(text)
    if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        raise UnreadableError("its arguments are no object")
    return value
