"""Finds the tool calls in a raw reply, in whichever family's syntax they come. Nothing here evaluates its text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from execubench.schemas.request import ToolCall
from execubench.workloads.replies import answer_of, is_only_reasoning

MAX_CALLS = 256
QWEN_TAG = "<tool_call>"
PYTHON_TAG = "<|python_tag|>"
# Qwen's, LFM2's, Gemma 4's, FunctionGemma's and Phi-4-mini's.
CLOSING_TAGS = {
    QWEN_TAG: "</tool_call>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<|tool_call>": "<tool_call|>",
    "<start_function_call>": "<end_function_call>",
    "<|tool_call|>": "<|/tool_call|>",
}
# Only a call has these. The last ones are of syntaxes that are not read: Mistral's, DeepSeek's, gpt-oss's and others.
CALL_MARKS = re.compile(
    r"<tool_call\|>|<\|/tool_call\|>|</?function[=>]|<parameter=|\A\s*+call:[\w.]++\{|\bfunctools\[\s*+\{"
    r"|\[TOOL_CALLS\]|<\uff5ctool\u2581call|\bto=functions\.|<function_calls?>|<invoke name=|<\|tool_calls_section"
)
END_TOKENS = ("<|eom_id|>", "<|eot_id|>", "<|im_end|>")
FENCE_LANGUAGE = re.compile(r"```(?:json|python|tool_code)\s")
LOOKS_LIKE_A_CALL = re.compile(
    r"""</?tool_call>|<\|tool_call_(?:start|end)\|>|<\|python_tag\|>"""
    r"""|["'](?:parameters|arguments)["']\s*+:\s*+\{"""
    r"""|\A[\s`]*+(?:\[\s*+[A-Za-z_][\w.]*+\(|[A-Za-z_][\w.]*+\(\s*+[A-Za-z_]\w*+\s*+=)"""
)

FUNCTION_TAG = "<function="
FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>(.*?)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
GEMMA_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
# Gemma 4's, and FunctionGemma's.
GEMMA_QUOTE = re.compile(r'<\|"\|>|<escape>')
BARE_KEY = re.compile(r"""("(?:[^"\\]|\\.)*+")|(?<=[{,])\s*+([^][{},:"\s][^][{},:"]*+):""", re.DOTALL)

MAX_CHARACTERS = 100_000
MAX_DEPTH = 20
MAX_INTEGER_BITS = 1000
JSON_WORDS = {"true": True, "false": False, "null": None}
SEPARATORS = ",; \t\r\n"
# A string, or else one bracket or one quote that is never closed.
TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][(){}"']""", re.DOTALL)
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, Any]
    positional: tuple[Any, ...] = ()
    literal: bool = True
    """If not, each argument that is more than a literal stands as its source text."""
    loose: bool = False
    """It is clear enough, but framed in a way that none of BFCL's decoders reads."""
    written: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The text of each argument whose syntax does not say whether it is a string."""

    def record(self) -> ToolCall:
        unnamed = {f"#{place}": value for place, value in enumerate(self.positional, 1)}
        return ToolCall(name=self.name, arguments=json.loads(json.dumps({**unnamed, **self.arguments})))


@dataclass(frozen=True)
class ParsedCalls:
    calls: tuple[Call, ...] = ()
    broken: bool = False
    """The reply tries a call that can't be read."""
    unanswered: bool = field(default=False, compare=False)
    """The reply ends in its reasoning, so it has not decided against a call either."""

    @property
    def attempted(self) -> bool:
        return self.broken or bool(self.calls)


def read_reply(reply: str, offered: Collection[str] = ()) -> ParsedCalls:
    """Read the tool calls in a reply.

    ``offered`` only helps to tell a broken call from prose. A call to any other name is still a call.
    """
    if is_only_reasoning(reply):
        return ParsedCalls(unanswered=True)
    answer = answer_of(reply)
    if tag := next((tag for tag in CLOSING_TAGS if tag in answer), None):
        reading = _read_tagged(answer, tag)
    elif FUNCTION_TAG in answer:
        # Llama's `<function=NAME>{...}</function>`, with or without prose around it.
        framed = answer.replace(FUNCTION_TAG, QWEN_TAG + FUNCTION_TAG).replace("</function>", "</function></tool_call>")
        reading = _read_tagged(framed, QWEN_TAG)
    else:
        reading = _read_bare(answer, offered)
    return reading if len(reading.calls) <= MAX_CALLS else ParsedCalls(broken=True)


def recorded_calls(reply: str) -> list[ToolCall]:
    return [call.record() for call in read_reply(reply).calls]


def _read_tagged(answer: str, tag: str) -> ParsedCalls:
    """Read calls between tags. Each block stands alone: a broken one does not spoil the others."""
    blocks = answer.split(tag, MAX_CALLS + 1)[1:]
    if len(blocks) > MAX_CALLS:
        return ParsedCalls(broken=True)
    calls: list[Call] = []
    broken = False
    for block in blocks:
        body, closed, _ = block.partition(CLOSING_TAGS[tag])
        on_own_line = body.startswith("\n") and body.endswith("\n")
        well_framed = closed and (tag != QWEN_TAG or on_own_line or body.lstrip().startswith(("[", FUNCTION_TAG)))
        try:
            calls += _framed(_calls_in(body), loose=not well_framed)
        except UnreadableError:
            broken = True
    return ParsedCalls(tuple(calls), broken)


def _read_bare(answer: str, offered: Collection[str]) -> ParsedCalls:
    """Read calls that have no tags.

    Without tags, calls must open the answer. One quoted in the middle of prose is only an attempt.
    """
    text = answer.replace(PYTHON_TAG, "").strip()
    for token in END_TOKENS:
        text = text.removesuffix(token)
    fence = FENCE_LANGUAGE.match(text)
    text = text[fence.end() if fence else 0 :].strip("` \t\r\n")
    with suppress(UnreadableError):
        return ParsedCalls(_framed(_calls_in(text), loose=bool(fence)))
    with suppress(UnreadableError):
        # LFM2.5 may go on in prose, and some runtimes drop the tags that set its list apart.
        first = next(split_items(text), "")
        if first.startswith("[") and not _tries_a_call(text[len(first) :], offered) and (calls := _calls_in(first)):
            return ParsedCalls(_framed(calls, loose=True))
    return ParsedCalls(broken=_tries_a_call(answer, offered))


def _framed(calls: list[Call], loose: bool) -> tuple[Call, ...]:
    return tuple(replace(call, loose=call.loose or loose) for call in calls)


def _tries_a_call(text: str, offered: Collection[str]) -> bool:
    names = "|".join(map(re.escape, offered))
    by_name = rf"""(?<![\w.])(?:{names})\(\s*+\w++\s*+=|["'](?:name|function)["']\s*+:\s*+["'](?:{names})["']"""
    return bool(LOOKS_LIKE_A_CALL.search(text) or CALL_MARKS.search(text) or (offered and re.search(by_name, text)))


def _calls_in(text: str) -> list[Call]:
    """Read the calls in a block. Reading stops just past the limit on calls."""
    if (found := _markup_calls(text)) is not None:
        return found
    return list(islice((call for item in split_items(text) for call in _calls_of_item(item)), MAX_CALLS + 1))


def _calls_of_item(item: str) -> Iterator[Call]:
    node = parse_expression(item)
    nodes = node.elts if isinstance(node, ast.List) else [node]
    if all(isinstance(each, ast.Call) for each in nodes):
        return map(python_call, nodes)
    value = read_literal(item)
    return map(_json_call, value if isinstance(value, list) else [value])


def _json_call(value: Any) -> Call:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        given = value.get("arguments", value.get("parameters"))
        arguments = read_literal(given) if isinstance(given, str) else given
        if isinstance(arguments, dict) and all(isinstance(key, str) for key in arguments):
            return Call(value["name"], arguments, loose=isinstance(given, str))
    raise UnreadableError("it lacks a name or arguments")


def python_call(node: ast.expr) -> Call:
    if not isinstance(node, ast.Call):
        raise UnreadableError("it is not a call")
    positional = [_argument(value) for value in node.args]
    named = {keyword.arg or "**": _argument(keyword.value) for keyword in node.keywords}
    if len(named) < len(node.keywords):
        raise UnreadableError("it gives an argument twice")
    literal = all(is_literal for _, is_literal in [*positional, *named.values()])
    arguments = {name: value for name, (value, _) in named.items()}
    return Call(source_of(node.func), arguments, tuple(value for value, _ in positional), literal)


def _argument(node: ast.expr) -> tuple[Any, bool]:
    try:
        return literal_of(node), True
    except UnreadableError:
        return source_of(node), False


def _markup_calls(text: str) -> list[Call] | None:
    """Read a block of calls that are neither JSON nor Python: Qwen3.5's, Gemma 4's or Llama's `<function=...>`.

    None if it is in another syntax.
    """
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


def _function_call(name: str, body: str) -> Call:
    if body.lstrip().startswith("{"):
        return Call(plain(name), _object(body.strip()))
    pairs = _all_of(PARAMETER, body.strip())
    written = plain(dict(pairs))
    if len(written) < len(pairs):
        raise UnreadableError("it gives an argument twice")
    return Call(plain(name), {key: _value(text) for key, text in written.items()}, written=written)


def _value(text: str) -> Any:
    """Read an argument as a literal if it is one. Qwen's template writes booleans as Python does."""
    if text.strip().lower() in JSON_WORDS:
        return JSON_WORDS[text.strip().lower()]
    with suppress(UnreadableError):
        values = read_literal(f"[{text}]")
        if len(values) == 1:
            return values[0]
    return text


def _gemma_call(text: str) -> Call:
    match = GEMMA_CALL.fullmatch(text)
    parts = GEMMA_QUOTE.split(match[2]) if match else []
    if not match or len(parts) % 2 == 0:
        raise UnreadableError("it lacks a name, or its quotes don't pair up")
    quoted = "".join(json.dumps(part) if index % 2 else part for index, part in enumerate(parts))
    as_json = BARE_KEY.sub(lambda found: found[1] or f"{json.dumps(found[2].strip())}:", quoted)
    return Call(plain(match[1]), _object(as_json.strip()))


def _object(text: str) -> dict[str, Any]:
    value = read_literal(text)
    if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        raise UnreadableError("its arguments are no object")
    return value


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
