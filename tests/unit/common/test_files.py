"""Text files as people save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.common.files import MIB, encoding_of, read_user_text
from execubench.errors import ExecubenchError

WESTERN = "question;answer\n¿Cuánto cuesta el café, señor?;5 €\n"


def read(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    return read_user_text(tmp_path / "a.csv", MIB)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_read_without_a_word(tmp_path, caplog, encoding):
    assert read(tmp_path, WESTERN.replace("\n", "\r\n").encode(encoding)) == WESTERN
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (WESTERN, "cp1252"),
        ("q,a\nZażółć gęślą jaźń w Łodzi,Łódź\n", "cp1250"),
        ("q,a\nПривет, как дела сегодня?,Хорошо спасибо\n", "cp1251"),  # noqa: RUF001
        ("q,a\n日本の首都はどこですか,東京\n", "cp932"),
    ],
)
def test_a_windows_code_page_is_read_with_a_warning(tmp_path, caplog, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text
    assert "a.csv is not UTF-8" in caplog.text


def test_utf8_that_shows_only_late_in_a_large_file_is_utf8(tmp_path):
    text = "What is two and two?,4\n" * 20_000 + "café,é\n"
    assert read(tmp_path, text.encode()) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_valid_utf8_is_never_taken_for_anything_else(text):
    data = f"q,a\n{text}".encode()
    assert data.decode(encoding_of(data)) == f"q,a\n{text}"


def test_a_binary_file_is_refused_with_its_line(tmp_path):
    with pytest.raises(ExecubenchError, match=r"a\.csv:\d+: this is not UTF-8 text"):
        read(tmp_path, b"a\n\xff" + bytes(range(32)) * 9)
