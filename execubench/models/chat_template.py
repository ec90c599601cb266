"""A model's own chat template. It is other people's code, so a child process renders it, as transformers would."""

import atexit
import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from execubench import __version__
from execubench.common.child import Channel, open_channel
from execubench.common.files import MIB, read_user_text
from execubench.common.hashing import sha256_json
from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError

RENDERER = "execubench.models.template_renderer"
MAX_TEMPLATE_BYTES = MIB
MAX_CONFIG_BYTES = 16 * MIB
START_TIMEOUT_S = 60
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
        return self._answer(context)

    def check_syntax(self) -> None:
        """Refuse a template that does not compile. The cache notes one that does, which saves starting the child."""
        note = cache_dir("templates") / sha256_json([self.source, __version__])
        if not note.exists():
            self._answer(None)
            note.touch()

    def _answer(self, context: Mapping[str, Any] | None) -> str:
        answer = _renderer(os.getpid()).call(self.source, context)
        if "invalid" in answer:
            raise ChatTemplateError(f"The chat template is not valid Jinja ({answer['invalid']}). Fix it.")
        if "refuses" in answer:
            what = "be compiled" if context is None else "render these messages"
            raise ChatTemplateError(f"The chat template can't {what}: {answer['refuses']}")
        return answer["text"]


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


class _Renderer:
    """One child serves the whole process. It is started at first use, and again after it has been stopped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._channel: Channel | None = None

    def call(self, source: str, context: Mapping[str, Any] | None) -> dict[str, str]:
        with self._lock:
            channel = self._channel or self._start()
            try:
                return dict(channel.call({"source": source, "context": context}, RENDER_TIMEOUT_S))
            except ExecubenchError:
                self.close()
                limit = f"runs for over {RENDER_TIMEOUT_S} s" if channel.timed_out.is_set() else "takes too much memory"
                return {"refuses": f"it {limit}"}
            except BaseException:
                self.close()  # Its answer would be taken for that of the next request.
                raise

    def close(self) -> None:
        self._channel = None
        self._stack.close()

    def _start(self) -> Channel:
        jinja = find_spec("jinja2")  # Only the child imports it.
        assert jinja and jinja.origin
        packages = {"EXECUBENCH_CHILD_PACKAGES": str(Path(jinja.origin).parents[1])}
        starting = open_channel(Path(sys.executable), RENDERER, "The renderer of chat templates", packages)
        channel = self._stack.enter_context(starting)
        channel.call({"source": "", "context": None}, START_TIMEOUT_S)
        self._channel = channel
        return channel


@cache
def _renderer(_pid: int) -> _Renderer:
    """Return this process's. A forked one must not share its parent's."""
    renderer = _Renderer()
    atexit.register(renderer.close)
    return renderer
