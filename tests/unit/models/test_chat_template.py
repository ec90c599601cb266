import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.errors import ExecubenchError
from execubench.models import chat_template
from execubench.models.chat_template import ChatTemplate, read_chat_template
from execubench.models.resolve import resolve_model
from execubench.models.tokenizer import TextStream
from execubench.schemas.plan import ModelEntry
from execubench.workloads.base import user
from tests.support import TINY, copy_of_tiny

HELLO = [user("<b>é</b>")]


def test_the_date_is_fixed_thinking_is_off_and_json_is_not_escaped():
    source = "{{ strftime_now('%d %b %Y') }} {{ enable_thinking }} "
    source += "{% generation %}{{ messages[0] | tojson }}{% endgeneration %}"
    assert ChatTemplate(source).render(HELLO) == '26 Jul 2024 False {"role": "user", "content": "<b>é</b>"}'


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{% include 'other.jinja' %}",
        "{{ 'a' * 10000000000 }}",
        "{{ 9 ** 999999999 }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{{ 'a' * 1000000 }}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ raise_exception('roles must alternate') }}",
        "{% if %}",
        "{{" + "(" * 5000,
    ],
    ids=lambda source: source[:40],
)
def test_a_template_that_misbehaves_is_stopped(source, monkeypatch):
    monkeypatch.setattr(chat_template, "RENDER_TIMEOUT_S", 0.2)
    with pytest.raises(ExecubenchError, match="chat template"):
        ChatTemplate(source).render(HELLO)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_is_the_same_template(tmp_path, encoding):
    original = TINY.with_name("chat_template.jinja")
    (tmp_path / "t.jinja").write_text(original.read_text(), encoding=encoding, newline="\r\n")
    assert read_chat_template(tmp_path / "t.jinja", None) == read_chat_template(original, None)


def test_the_flag_wins_and_special_tokens_come_from_the_export(tmp_path, runtime):
    pte = copy_of_tiny(tmp_path / "model", leave_out=["tokenizer_config.json"])
    (tmp_path / "mine.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "mine.json").write_text(json.dumps({"chat_template": [{"name": "default", "template": "listed"}]}))
    for name, wanted in {"mine.jinja": "<b>é</b><|im_end|>", "mine.json": "listed"}.items():
        model = resolve_model(ModelEntry(model=str(pte), chat_template=str(tmp_path / name)), runtime.backends)
        assert model.files.chat_template.render(HELLO) == wanted


@given(st.text("ab é🦜日\n", max_size=40), st.lists(st.text("ab🦜", min_size=1, max_size=3), max_size=1))
def test_streamed_pieces_add_up_to_the_text_before_the_stop(tiny, text, stops):
    stream = TextStream(tiny.tokenizer, stops)
    pieces = []
    for token in tiny.tokenizer.encode(text):
        if not stream.stopped:
            pieces.append(stream.add(token))
    assert "".join([*pieces, stream.finish()]) == (text.partition(stops[0])[0] if stops else text)
