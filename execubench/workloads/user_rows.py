"""Reads a user's own prompts and answers. The same content gives the same rows, however it was saved."""

import ast
import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from execubench.errors import ExecubenchError
from execubench.files import MIB
from execubench.workloads.rowfiles import Numbered, csv_table, json_rows, read_text

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 32 * MIB
MAX_ROWS = 100_000
MAX_LIST_CHARS = 10_000
SPREADSHEETS = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers", ".parquet")
LISTS = ("answers", "accepted_answers", "accept")
# The first name of each wins where a file has several.
ALIASES = {
    "prompt": ("prompt", "question", "input", "query", "instruction", "problem"),
    "answer": ("answer", *LISTS, "expected", "expected_answer", "expected_output", "target", "reference", "output",
               "ground_truth", "gold", "label"),
    "system": ("system", "system_prompt"),
    "id": ("id", "key"),
}  # fmt: skip
FURTHER_ANSWER = re.compile(r"answer_?[0-9]+")
DECIMAL_COMMA = re.compile(r"-?[0-9][0-9. ]*,[0-9]+")
ACCOUNTING = re.compile(r"\([0-9][0-9.,]*\)|[0-9][0-9.,]*-")
# Full-width forms, and the typographic minus.
TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}
SAVED_NUMBER = re.compile(r"-?(?!0[\d,])(\d+|\d{1,3}(,\d{3})+)(\.\d+)?([eE][+-]\d{1,2})?")
WANTED = "a 'prompt' (or question, input) and an 'answer' (or answers, expected, target)"


@dataclass(frozen=True)
class Question:
    id: str
    prompt: str
    answers: list[str]
    system: str


def read_questions(path: Path) -> list[Question]:
    numbered, delimiter = _read_rows(path)
    if not 0 < len(numbered) <= MAX_ROWS:
        raise ExecubenchError(f"{path} has {len(numbered):,} rows. It needs from 1 to {MAX_ROWS:,}, with {WANTED}.")
    columns = _choose_columns(list(dict.fromkeys(name for _, row in numbered for name in row)), path)
    questions: dict[str, Question] = {}
    for place, (line, row) in enumerate(numbered, 1):
        try:
            question = _question(row, columns, place, delimiter)
            if questions.setdefault(question.id, question) is not question:
                raise ValueError(f"the id {question.id!r} was used before. Give each row its own")
        except ValueError as error:
            raise ExecubenchError(f"{path}:{line}: {error}.") from None
    return list(questions.values())


def _read_rows(path: Path) -> tuple[Numbered, str | None]:
    """The rows, and the delimiter if they came from a table."""
    if path.suffix.lower() in SPREADSHEETS:
        raise ExecubenchError(f"{path} is not a text file. Save it as CSV UTF-8, or as JSON Lines.")
    text = read_text(path, MAX_FILE_BYTES)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{"):
        return json_rows(text, path, numbers_as_text=True), None
    table = csv_table(text, path, lambda names: all(_named(role, names) for role in ("prompt", "answer")), WANTED)
    return table.rows, table.delimiter


def _named(role: str, names: Sequence[str]) -> list[str]:
    further = list(filter(FURTHER_ANSWER.fullmatch, names)) if role == "answer" else []
    return [alias for alias in ALIASES[role] if alias in names] + further


def _choose_columns(names: Sequence[str], path: Path) -> dict[str, list[str]]:
    columns = {}
    for role in ALIASES:
        found = _named(role, names)
        own = [name for name in found if name in (role, *LISTS) or FURTHER_ANSWER.fullmatch(name)]
        if not own and len(found) > 1:
            raise ExecubenchError(f"{path}: {' and '.join(found)} could each be the {role}. Rename one to {role!r}.")
        columns[role] = own or found
    if not (columns["prompt"] and columns["answer"]):
        raise ExecubenchError(f"{path} has the fields {', '.join(names[:20]) or '(none)'}. It needs {WANTED}.")
    if unused := [name for name in names if not any(name in used for used in columns.values())]:
        log.warning("%s: not used: %s", path.name, ", ".join(unused[:20]))
    return columns


def _question(row: Mapping[str, Any], columns: Mapping[str, list[str]], place: int, delimiter: str | None) -> Question:
    prompt, system, given_id = (
        _text(row.get(columns[role][0]), role) if columns[role] else "" for role in ("prompt", "system", "id")
    )
    answers = [answer for name in columns["answer"] for answer in _answers(row.get(name), name, delimiter) if answer]
    for role, value in (("prompt", prompt), ("answer", answers), ("id", given_id)):
        if columns[role] and not value:
            raise ValueError(f"the {role} is empty. Fill it in, or remove the row")
    return Question(
        re.sub(r"^([0-9]+)\.0$", r"\1", given_id) or str(place), prompt, list(dict.fromkeys(answers)), system
    )


def _text(value: Any, role: str) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"the {role} must be text or a number")
    # Python writes a missing value as NaN.
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the {role} holds half of a Unicode character. Remove the stray \\u escape")
    return text.strip()


def _answers(value: Any, column: str, delimiter: str | None) -> list[str]:
    if not isinstance(value, list):
        text = _text(value, "answer")
        value = _written_list(text) if column in LISTS else None
        if value is None:
            if delimiter:
                _refuse_unclear_cell(text, delimiter)
            value = text.split("|") if column in LISTS else [text]
    return [_one_spelling(_text(each, "answer")) for each in value]


def _refuse_unclear_cell(text: str, delimiter: str) -> None:
    if (listed := _written_list(text)) and all(isinstance(each, str) for each in listed):
        raise ValueError(
            f"{text} may be one answer or several. Name the column 'answers' for several, or use JSON Lines for one"
        )
    if ACCOUNTING.fullmatch(text) or (delimiter != "," and DECIMAL_COMMA.fullmatch(text)):
        raise ValueError(
            f"the answer {text} can be read as more than one number. Write a number like -1234.5, "
            f"or write [\"{text}\"] in a column named 'answers'"
        )


def _one_spelling(answer: str) -> str:
    """Spreadsheets write one number as 1200, 1200.0, 1,200 or 1.2E+03. A leading zero makes it a code, as in 007."""
    text = answer.translate(TO_ASCII)
    if not SAVED_NUMBER.fullmatch(text):
        return answer
    digits = f"{Decimal(text.replace(',', '')):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _written_list(text: str) -> list[Any] | None:
    """A list as JSON or a data frame writes it into a cell."""
    if not (text.startswith("[") and text.endswith("]") and len(text) <= MAX_LIST_CHARS):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, list) else None
    return None
