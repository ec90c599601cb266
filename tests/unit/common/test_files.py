"""Text files as people save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.common.files import MIB, encoding_of, read_user_text
from execubench.errors import ExecubenchError
from execubench.workloads.user_file import read_questions

WESTERN = "question;answer\n¿Cuánto cuesta el café, señor?;5 €\n"
POLISH = "prompt,answer\r\nWhat is 2 + 2?,4\r\nWhich city?,Łódź\r\n"
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def saved(tmp_path, data, name="a.csv"):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


def read(tmp_path, data):
    return read_user_text(saved(tmp_path, data), MIB)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), [("", "utf-8"), *(("\ufeff", each) for each in ["utf-8", *WIDE])])
def test_utf8_and_marked_text_are_read_without_a_word(tmp_path, caplog, mark, encoding, end):
    assert read(tmp_path, (mark + WESTERN.replace("\n", end)).encode(encoding)) == WESTERN
    assert not caplog.records


def test_a_polish_csv_is_refused_until_it_is_saved_as_the_message_says(tmp_path):
    with pytest.raises(ExecubenchError, match=r'a\.csv:3: this is not UTF-8 text\. Save .*Excel.*"CSV UTF-8"'):
        read_questions(saved(tmp_path, POLISH.encode("cp1250")))
    assert read_questions(saved(tmp_path, POLISH.encode("utf-8-sig")))[1].answers == ["Łódź"]


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (WESTERN.encode("cp1252"), 2),
        ("q,a\n1,2\nПривет,Хорошо\n".encode("cp1251"), 3),  # noqa: RUF001
        ("q,a\n日本の首都はどこですか,東京\n".encode("cp932"), 2),
        (POLISH.replace("\n", "").encode("mac-latin2"), 3),
        (b"\xef\xbb\xbf\n\n\xe9\n\n", 3),
        ("\u010a\n\u010a\na".encode("utf-16")[:-1], 3),  # The letter's first byte is that of a line end.
        (b"a\r\nb\0\n", 2),
        *(("q,a\n1,2\n".encode(each), 1) for each in WIDE),
    ],
)
def test_other_bytes_are_refused_with_their_line(tmp_path, data, line):
    with pytest.raises(ExecubenchError, match=rf"a\.yaml:{line}: .*not UTF-8 text\. Save the file as UTF-8\.$"):
        read_user_text(saved(tmp_path, data, "a.yaml"), MIB)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff")))
def test_valid_utf8_is_never_taken_for_anything_else(text):
    assert encoding_of(text.encode()) == "utf-8"
