"""The child process that renders chat templates, in Jinja's sandbox and under a cap on memory and time."""

import json
import resource
import signal
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from execubench.common.child import serve

# Llama 3's own fallback. A prompt that changed with the day could not be cached or compared.
FIXED_DATE = date(2024, 7, 26)
MAX_PROMPT_CHARACTERS = 8 * 2**20
MAX_MEMORY_MIB = 400
# The parent kills it well before this. It is for when the parent has gone.
ALARM_S = 30


def answer(request: dict[str, Any]) -> dict[str, str]:
    """Return the `text` of a template, or why it is `invalid` or `refuses`. With no context, it is only compiled."""
    signal.alarm(ALARM_S)
    try:
        try:
            template = _compiled(request["source"])
        except TemplateSyntaxError as error:
            return {"invalid": f"line {error.lineno}: {error.message}"}
        except (RecursionError, SyntaxError):  # Python's, on the code that Jinja writes.
            return {"invalid": "it is nested too deeply"}
        return {"text": "" if request["context"] is None else _bounded_text(template.generate(request["context"]))}
    except MemoryError:
        return {"refuses": f"it takes over {MAX_MEMORY_MIB} MiB"}
    except Exception as error:  # noqa: BLE001
        return {"refuses": str(error)[:1000]}
    finally:
        signal.alarm(0)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise, strftime_now=FIXED_DATE.strftime)
    return sandbox.from_string(source)


class _GenerationBlock(Extension):
    """``{% generation %}`` marks the assistant's part for training, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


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


if __name__ == "__main__":
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_MIB * 2**20, MAX_MEMORY_MIB * 2**20))
    serve(answer)
