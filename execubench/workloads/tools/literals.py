"""Reads JSON and Python literals from a model's text. Nothing here evaluates it."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

MAX_CHARACTERS = 100_000
MAX_DEPTH = 20
MAX_INTEGER_BITS = 1000
JSON_WORDS = {"true": True, "false": False, "null": None}
SEPARATORS = ",; \t\r\n"
# A string, or else one bracket or one quote that is never closed.
TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][(){}"']""", re.DOTALL)
SURROGATE = re.compile("[\ud800-\udfff]")


class UnreadableError(ValueError):
    """The text is malformed, is more than a literal, or is past a limit."""


def split_items(text: str) -> Iterator[str]:
    """Cut after each outermost closing bracket. Commas, semicolons and blanks between the items are dropped."""
    if len(text) > MAX_CHARACTERS:
        raise UnreadableError(f"it has over {MAX_CHARACTERS:,} characters")
    start = depth = 0
    for token in TOKEN.finditer(text):
        step = (token[0] in "[({") - (token[0] in "])}")
        depth += step
        if token[0] in ("'", '"') or not 0 <= depth <= MAX_DEPTH:
            raise UnreadableError(f"its quotes or brackets don't pair up, or nest over {MAX_DEPTH} deep")
        if step and not depth:
            yield text[start : token.end()].lstrip(SEPARATORS)
            start = token.end()
    if text[start:].strip(SEPARATORS):
        raise UnreadableError("it is cut short, or other text follows")


def parse_expression(text: str) -> ast.expr:
    if len(list(split_items(text))) != 1:
        raise UnreadableError("it is not one expression")
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape in a string warns.
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UnreadableError("it is neither JSON nor Python") from None


def read_literal(text: str) -> Any:
    """Read one list or object.

    Models mix JSON and Python, so ``true`` and ``True`` both pass, and so do both quotes.
    """
    node = parse_expression(text)
    try:
        value = json.loads(text)  # Its escapes differ from Python's.
    except ValueError:
        return literal_of(node)
    return plain(value)


def literal_of(node: ast.expr) -> Any:
    return plain(_value_of(node))


def _value_of(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(word) if word in JSON_WORDS:
            return JSON_WORDS[word]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, ast.Constant(int() | float() as number)):
            return -number if isinstance(sign, ast.USub) else number
        case ast.List(items):
            return [_value_of(item) for item in items]
        case ast.Tuple(items):
            return tuple(_value_of(item) for item in items)
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return {_value_of(key): _value_of(value) for key, value in zip(keys, values, strict=True)}
    raise UnreadableError("it is not a literal")


def plain(value: Any, depth: int = 0) -> Any:
    """Return the value, if a record can hold it and its ``repr`` is a literal."""
    if depth > MAX_DEPTH:
        raise UnreadableError(f"it nests over {MAX_DEPTH} deep")
    if isinstance(value, dict | list | tuple):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            plain(part, depth + 1)
    elif not _is_plain_scalar(value):
        raise UnreadableError("it holds a value that JSON can't")
    return value


def _is_plain_scalar(value: Any) -> bool:
    match value:
        case str():
            return not SURROGATE.search(value)
        case int():
            return value.bit_length() <= MAX_INTEGER_BITS
        case float():
            return math.isfinite(value)
    return value is None


def source_of(node: ast.expr) -> str:
    try:
        return str(plain(ast.unparse(node)))
    except (ValueError, RecursionError):
        raise UnreadableError("it is too intricate") from None
