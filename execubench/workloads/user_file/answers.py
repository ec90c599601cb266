"""The accepted answers in a cell. One that can be read in two ways is refused."""

import ast
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

MAX_LIST_CHARS = 10_000
DECIMAL_COMMA = re.compile(r"-?[0-9][0-9. ]*,[0-9]+")
THOUSANDS_POINT = re.compile(r"-?[1-9][0-9]{0,2}(\.[0-9]{3})+")
DECIMAL_POINT = re.compile(r"-?[0-9]+\.[0-9]+")
ACCOUNTING = re.compile(r"\([0-9][0-9.,]*\)|[0-9][0-9.,]*-")
# In a formula, a bar comes with brackets or stands at an end: P(A|B), |x|.
ALTERNATIVES = re.compile(r"[^][|(){}<>]+(\|[^][|(){}<>]+)+")
# Full-width forms, and the typographic minus.
TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}
SAVED_NUMBER = re.compile(r"-?(?!0[\d,])(\d+|\d{1,3}(,\d{3})+)(\.\d+)?([eE][+-]\d{1,2})?")


def split_answers(text: str, is_list: bool) -> list[Any] | None:
    """Return the answers of a cell in a column of lists, if it is written as a list. None for other text."""
    if is_list:
        return written_list(text)
    if ALTERNATIVES.fullmatch(text):
        raise ValueError(
            f"{text} may be one answer or several. Name the column 'answers' for several, and there write one as "
            f"{json.dumps([text], ensure_ascii=False)}"
        )
    return None


def refuse_unclear_cell(text: str, may_have_decimal_commas: bool) -> None:
    if (listed := written_list(text)) and all(isinstance(each, str) for each in listed):
        raise ValueError(
            f"{text} may be one answer or several. Name the column 'answers' for several, or use JSON Lines for one"
        )
    is_continental = DECIMAL_COMMA.fullmatch(text) or THOUSANDS_POINT.fullmatch(text)
    if ACCOUNTING.fullmatch(text) or (may_have_decimal_commas and is_continental):
        raise ValueError(
            f"the answer {text} can be read as more than one number. Write a number like -1234.5, "
            f"or write [\"{text}\"] in a column named 'answers'"
        )


def shows_decimal_points(cells: Sequence[str]) -> bool:
    """Say whether a column has a number whose point can only be a decimal point, and none with a comma."""
    has_point = any(DECIMAL_POINT.fullmatch(cell) and not THOUSANDS_POINT.fullmatch(cell) for cell in cells)
    return has_point and not any(map(DECIMAL_COMMA.fullmatch, cells))


def ends_in_a_zero(answer: str) -> bool:
    """Say whether a number has a last zero that its value does not need, as the version 3.10 has. 3.00 is just 3."""
    return bool(re.fullmatch(r"-?[0-9][0-9,]*\.0*[1-9][0-9]*0", answer))


def one_spelling(answer: str, keeps_zeros: bool) -> str:
    """Normalise an answer.

    Spreadsheets write one number as 1200, 1200.0, 1,200 or 1.2E+03. A leading zero makes it a code, as in 007.
    """
    text = answer.translate(TO_ASCII)
    if not SAVED_NUMBER.fullmatch(text):
        return answer
    digits = f"{Decimal(text.replace(',', '')):f}"
    is_as_written = keeps_zeros and "e" not in text.lower()
    return digits if is_as_written or "." not in digits else digits.rstrip("0").rstrip(".")


def written_list(text: str) -> list[Any] | None:
    """Read a list as JSON or a data frame writes it into a cell."""
    if not (text.startswith("[") and text.endswith("]") and len(text) <= MAX_LIST_CHARS):
        return None
    for parse in (lambda text: json.loads(text, parse_float=str), ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, list) else None
    return None
