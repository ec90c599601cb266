"""A model's own chat template. It is other people's code, so a child process renders it, as transformers would."""

import atexit
import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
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
from execubench.options import Option

RENDERER = "execubench.models.template_renderer"
MAX_TEMPLATE_BYTES = MIB
MAX_CONFIG_BYTES = 16 * MIB
START_TIMEOUT_S = 60
RENDER_TIMEOUT_S = 3
SAMPLE_QUESTION = "Is this lost?"
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class ChatTemplateError(ExecubenchError):
    """The template can't be read, or it refuses these messages."""


@dataclass(frozen=True)
class MediaMarks:
    """A template writes one mark for a picture or a clip, and the processor puts these tokens in its place."""

    mark: str
    before: tuple[str, ...]
    row: str
    """Once for each row that the encoder gives."""
    after: tuple[str, ...]

    @property
    def tokens(self) -> list[str]:
        return [each for each in (*self.before, self.row, *self.after) if each.strip()]

    def expanded(self, text: str, media: Sequence[Mapping[str, Any]]) -> str:
        first, *others = text.split(self.mark)
        if len(others) != len(media) or any(self.row in each for each in (first, *others)):
            raise ChatTemplateError(
                f"The prompt has {len(media)} pictures or clips, and {len(others)} times {self.mark}. Leave that and "
                f"{self.row} out of the text, and use the model's own chat template."
            )
        whole = ("".join([*self.before, self.row * part["rows"], *self.after]) for part in media)
        return first + "".join(map(str.__add__, whole, others))


def media_in(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the pictures and clips among the parts of some messages, in order."""
    lists = (each["content"] for each in messages if isinstance(each.get("content"), list))
    return [part for parts in lists for part in parts if isinstance(part, dict) and "tensor" in part]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str] = field(default_factory=dict)
    marks: MediaMarks | None = None
    needs_parts: bool = False
    """It loses a message whose content is a string."""

    @property
    def sha256(self) -> str:
        marks = [vars(self.marks)] if self.marks else []
        return sha256_json([self.source.removesuffix("\n"), self.special_tokens, *marks])

    def with_marks(self, marks: MediaMarks | None) -> "ChatTemplate":
        """Return it as the template of a model that has an encoder."""
        try:
            takes_strings = SAMPLE_QUESTION in self.render([{"role": "user", "content": SAMPLE_QUESTION}])
        except ChatTemplateError:
            takes_strings = False
        return replace(self, marks=marks, needs_parts=not takes_strings)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt for the next reply. Thinking is off unless ``variables`` turn it on."""
        media = media_in(messages)
        if self.needs_parts:
            messages = list(map(_in_parts, messages))
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        context = {"enable_thinking": False, **self.special_tokens, **(variables or {}), **fixed}
        text = self._answer(context)
        return self.marks.expanded(text, media) if media and self.marks else text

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


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def read_chat_template(template_file: Path | None, config_file: Path | None) -> ChatTemplate | None:
    """Read a template from a Jinja file, else from a tokenizer_config.json, which also names the special tokens."""
    config = _read_config(config_file) if config_file else {}
    if template_file and template_file.suffix == ".json":  # A processor's, before transformers 5.
        source = embedded_template(_read_config(template_file))
    else:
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
        raise ChatTemplateError(f"{path} is not JSON ({error}). Fix it, or pass {Option.CHAT_TEMPLATE}.") from error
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
