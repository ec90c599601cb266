"""Renders a model's own chat template as transformers does, but in a sandbox and with the date fixed."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from execubench.common.files import MIB, read_user_text
from execubench.common.hashing import sha256_json
from execubench.errors import ExecubenchError

# Llama 3's own fallback. A prompt that changed with the day could not be cached or compared.
FIXED_DATE = date(2024, 7, 26)
MAX_TEMPLATE_BYTES = MIB
MAX_CONFIG_BYTES = 16 * MIB
MAX_PROMPT_CHARACTERS = 8 * MIB
RENDER_TIMEOUT_S = 3
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class ChatTemplateError(ExecubenchError):
    """The template can't be read, or it refuses these messages."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str] = field(default_factory=dict)

    @property
    def sha256(self) -> str:
        return sha256_json([self.source.removesuffix("\n"), self.special_tokens])

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt for the next reply. Thinking is off unless ``variables`` turn it on."""
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        context = {"enable_thinking": False, **self.special_tokens, **(variables or {}), **fixed}
        compiled = self._compiled
        try:
            with _deadline(RENDER_TIMEOUT_S):
                return _bounded_text(compiled.generate(context))
        except Exception as error:  # A template can raise whatever Python's operators raise.
            raise ChatTemplateError(f"The chat template can't render these messages: {error}") from error

    def check_syntax(self) -> None:
        _ = self._compiled

    @cached_property
    def _compiled(self) -> Template:
        try:
            return _Sandbox().from_string(self.source)
        except (TemplateSyntaxError, RecursionError) as error:
            where = f"line {error.lineno}: {error.message}" if isinstance(error, TemplateSyntaxError) else "too deep"
            raise ChatTemplateError(f"The chat template is not valid Jinja ({where}). Fix it.") from error


def read_chat_template(template_file: Path | None, config_file: Path | None) -> ChatTemplate | None:
    """Read a template from a Jinja file, else from a tokenizer_config.json, which also names the special tokens."""
    config = _read_config(config_file) if config_file else {}
    source = read_user_text(template_file, MAX_TEMPLATE_BYTES) if template_file else embedded_template(config)
    if not source or not source.strip():
        return None
    tokens = {name: config.get(name) for name in SPECIAL_TOKENS}
    spelled = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
    return ChatTemplate(source, {name: token for name, token in spelled.items() if isinstance(token, str)})


def embedded_template(tokenizer_config: Mapping[str, Any]) -> str | None:
    """Return the template in a tokenizer's config. Of several, it is the one named `default`."""
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_user_text(path, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise ChatTemplateError(f"{path} is not JSON ({error}). Fix it, or pass --chat-template.") from error
    return config if isinstance(config, dict) else {}


class _GenerationBlock(Extension):
    """``{% generation %}`` marks the assistant's part for training, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+"})

    def __init__(self) -> None:
        # Unoptimized, so that nothing of the template is evaluated outside the deadline.
        extensions = [loopcontrols, _GenerationBlock]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_raise, strftime_now=FIXED_DATE.strftime)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        size = _size(left) + _size(right) if operator == "+" else _size(left) * _size(right)
        if operator == "**" or size > MAX_PROMPT_CHARACTERS:
            raise SecurityError("it builds a value that is too large")
        return super().call_binop(context, operator, left, right)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str | list | tuple) else abs(value) if isinstance(value, int) else 0


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON for a template. Jinja's own filter escapes for HTML and sorts keys, which changes the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _bounded_text(pieces: Iterator[str]) -> str:
    kept = []
    length = 0
    for piece in pieces:
        kept.append(piece)
        length += len(piece)
        if length > MAX_PROMPT_CHARACTERS:
            raise SecurityError(f"its output passes {MAX_PROMPT_CHARACTERS:,} characters")
    return "".join(kept)


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Limit the block's time.

    Signals work only in the main thread, and the server renders in others; a trace function works in any.
    """
    end = time.monotonic() + seconds

    def check(_frame: FrameType, _event: str, _argument: Any) -> Any:
        if time.monotonic() > end:
            raise SecurityError(f"it runs for over {seconds} s")
        return check

    previous = sys.gettrace()
    sys.settrace(check)
    try:
        yield
    finally:
        sys.settrace(previous)
