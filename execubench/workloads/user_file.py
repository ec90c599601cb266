"""A user's own prompts and answers, from a CSV, Excel or JSON Lines file, and how replies are graded against them.

The same content gives the same rows, however it was saved. A cell that can be read in two ways is refused.
"""

import ast
import json
import logging
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from fractions import Fraction
from itertools import product
from pathlib import Path
from typing import Any

from execubench.common.files import MIB
from execubench.common.hashing import remembered_sha256, sha256_json
from execubench.engines.requests import Generate
from execubench.errors import ExecubenchError
from execubench.options import Option
from execubench.pte.encoders import MODALITIES
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Message
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload, user
from execubench.workloads.registry import USER_FILE, names_a_file
from execubench.workloads.replies import WORD, answer_of, as_number, numbers_in, stated_number
from execubench.workloads.rowfiles import RowTable, field_text, first_shifted_line, read_rows
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Unscored, Verdict, any_of

log = logging.getLogger(__name__)

MAX_TOKENS = 256
PLAIN_MARKS = str.maketrans({"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{MINUS SIGN}": "-"})
DECORATION = " .!。*`\"'“”"

MAX_FILE_BYTES = 32 * MIB
MAX_ROWS = 100_000
MAX_CATEGORIES = 50
MAX_CATEGORY_CHARS = 60
LISTS = ("answers", "accepted_answers", "accept")
# The first name of each wins where a file has several.
ALIASES = {
    "prompt": ("prompt", "question", "input", "query", "instruction", "problem"),
    "answer": ("answer", *LISTS, "expected", "expected_answer", "expected_output", "target", "reference", "output",
               "ground_truth", "gold", "label"),
    "system": ("system", "system_prompt"),
    "category": ("category",),
    "id": ("id", "key"),
    "image": ("image", "images", "picture", "image_path", "image_file"),
    "audio": ("audio", "clip", "audio_path", "audio_file"),
}  # fmt: skip
FURTHER_ANSWER = re.compile(r"answer_?[0-9]+")
WANTED = "a 'prompt' (or question, input) and an 'answer' (or answers, expected, target)"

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


class UserFile(Workload):
    scores = {
        "contains": ScoreDefinition("replies that hold an accepted answer, as whole words or as a number / rows"),
        "exact": ScoreDefinition("replies that are an accepted answer, but for case, spaces and end marks / rows"),
        "numeric": ScoreDefinition(
            "replies whose marked, boxed or else last number has an accepted value / rows whose answer is a number"
        ),
    }

    def nominal_generations(self, entry: WorkloadEntry) -> int:
        return entry.rows or super().nominal_generations(entry)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        """Choose the rows.

        The bucket is named by the hash of the rows, so neither the file's name nor its form is part of a cell.
        """
        if not names_a_file(entry.name):
            raise ExecubenchError(f"Name your file itself, as in {Option.WORKLOAD.set_to('my.csv')}.")
        path = Path(entry.name).expanduser()
        questions = [question.as_row_data() for question in read_questions(path)]
        subject.require_template()
        _hash_media(questions, path)
        sha256 = sha256_json(questions)
        dataset = DatasetIdentity(name=USER_FILE, sha256=sha256, origin="a user's own file", licence="unknown")
        bucket = new_bucket(sha256[:12], entry.max_tokens or MAX_TOKENS, "as written", dataset)
        log.info("%s has %d rows; records call it %s %s", path.name, len(questions), USER_FILE, bucket.name)
        rows = (Row(id=question.pop("id"), bucket=bucket.name, data=question) for question in questions)
        chosen = [_with_media(row, path, subject) for row in first_rows(rows, entry.rows, subject.seed)]
        return workload_spec(USER_FILE, [eligible(bucket, chosen, _ask, subject)])

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(_ask(row, bucket))

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        return Explanation([any_of(conversation.row.data["answers"])], "The reply does not hold an accepted answer.")

    def verdict(self, conversation: Conversation) -> Verdict:
        data = conversation.row.data
        return grade_reply(conversation.reply() or "", data["answers"], data.get("category", ""))


def _media_file(name: str, table: Path) -> Path:
    return table.parent / Path(name.replace("\\", "/")).expanduser()


def _hash_media(questions: Sequence[dict[str, Any]], table: Path) -> None:
    """Make each picture's or clip's content a part of the file's hash."""
    for question, modality in product(questions, MODALITIES):
        for name in question.get(modality, ()):
            if not os.path.isfile(file := _media_file(name, table)):  # noqa: PTH113
                raise ExecubenchError(
                    f"{table}: row {question['id']} names {name:.200}, which is no file. Give a path from this folder."
                )
            question.setdefault("media_sha256", []).append(remembered_sha256(file))


def _with_media(row: Row, table: Path, subject: Subject) -> Row:
    data = dict(row.data)
    for modality in MODALITIES:
        if names := data.get(modality):
            data |= subject.media(modality, [_media_file(name, table) for name in names])
            data[modality] = [Path(name.replace("\\", "/")).name for name in names]
    return row.model_copy(update={"data": data})


def _ask(row: Row, bucket: Bucket) -> Generate:
    system: list[Message] = [{"role": "system", "content": row.data["system"]}] if row.data["system"] else []
    return Generate([*system, user(row.data["prompt"], row.media)], bucket.max_tokens)


def grade_reply(reply: str, answers: Sequence[str], category: str = "") -> Verdict:
    said = answer_of(reply).replace("\N{MINUS SIGN}", "-")
    text = _tidy(said)
    accepted = [_tidy(answer) for answer in answers]
    numbers = [value for value in map(as_number, accepted) if value is not None]
    exact = any(_is(text, answer) for answer in accepted)
    scores: dict[str, Tally | Unscored] = {
        "contains": Tally(exact or any(_holds(text, answer) for answer in accepted)),
        "exact": Tally(exact),
        "numeric": Tally(stated_number(said) in numbers) if numbers else Unscored("No answer is a number."),
    }
    if category:
        scores |= {f"{name}:{category}": score for name, score in scores.items() if isinstance(score, Tally)}
    return Verdict(scores, f"expected {' or '.join(answers)}")


def _tidy(text: str) -> str:
    plain = unicodedata.normalize("NFC", text).translate(PLAIN_MARKS)
    return " ".join(plain.split())


def _bare(text: str) -> str:
    """Strip an answer's decoration. A point before a digit is no decoration: .5 is not 5."""
    return (text.rstrip(DECORATION).lstrip(DECORATION.replace(".", "")) or text).casefold()


def _value(answer: str) -> Fraction | None:
    """Return the value by which an answer is looked for. None if it must be there as written, as 3.10 must."""
    return None if ends_in_a_zero(answer) else as_number(answer)


def _is(text: str, answer: str) -> bool:
    value = _value(answer)
    return _bare(text) == _bare(answer) or (value is not None and as_number(_bare(text)) == value)


def _holds(text: str, answer: str) -> bool:
    if (value := _value(answer)) is not None:
        return value in numbers_in(text)
    if (value := as_number(answer)) is not None and value not in numbers_in(text):
        return False
    answer = answer.removesuffix(".") or answer
    # One letter keeps its case, or the article "a" would be the choice A.
    if len(answer) > 1:
        text = text.casefold()
        answer = answer.casefold()
    before = rf"(?<!{WORD})(?<![0-9][.,](?=[0-9]))" if re.match(WORD, answer[0]) else ""
    after = rf"(?!{WORD}|(?<=[0-9])[.,][0-9])" if re.match(WORD, answer[-1]) else ""
    return bool(re.search(before + re.escape(answer) + after, text))


@dataclass(frozen=True)
class Question:
    id: str
    prompt: str
    answers: list[str]
    system: str
    category: str = ""
    image: Sequence[str] = ()
    audio: Sequence[str] = ()

    def as_row_data(self) -> dict[str, Any]:
        """Leave out the empty ones of the optional columns, so that they don't change a file's hash."""
        return {name: value for name, value in asdict(self).items() if value or name not in ("category", *MODALITIES)}


@dataclass(frozen=True)
class _Style:
    is_table: bool
    may_have_decimal_commas: bool


def read_questions(path: Path) -> list[Question]:
    table = read_rows(path, MAX_FILE_BYTES, _is_header, WANTED)
    numbered = table.rows if isinstance(table, RowTable) else table
    if not 0 < len(numbered) <= MAX_ROWS:
        raise ExecubenchError(f"{path} has {len(numbered):,} rows. It needs from 1 to {MAX_ROWS:,}, with {WANTED}.")
    columns = _choose_columns(list(dict.fromkeys(name for _, row in numbered for name in row)), path)
    style = _check_table(table, columns, path) if isinstance(table, RowTable) else _Style(False, False)
    questions: dict[str, Question] = {}
    for place, (line, row) in enumerate(numbered, 1):
        try:
            question = _question(row, columns, place, style)
            if questions.setdefault(question.id, question) is not question:
                raise ValueError(f"the id {question.id!r} was used before. Give each row its own")
        except ValueError as error:
            raise ExecubenchError(f"{path}:{line}: {error}.") from None
    return _with_one_category_spelling(_with_one_spelling(list(questions.values()), path), path)


def _is_header(names: Sequence[str]) -> bool:
    return all(_named(role, names) for role in ("prompt", "answer"))


def _check_table(table: RowTable, columns: Mapping[str, list[str]], path: Path) -> _Style:
    """Refuse a table whose cells have moved, and return how its numbers may be written."""
    if table.delimiter in (",", ";") and (line := first_shifted_line(table, columns["prompt"][:1], columns["answer"])):
        raise ExecubenchError(
            f"{path}:{line}: a {table.delimiter!r} in this row may belong to its text, and would then move the other "
            "cells. Put quotes around its prompt and its answer."
        )
    cells = [row[name] for _, row in table.rows for name in columns["answer"]]
    return _Style(True, table.delimiter not in (",", "") and not shows_decimal_points(cells))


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


def _question(row: Mapping[str, Any], columns: Mapping[str, list[str]], place: int, style: _Style) -> Question:
    prompt, system, category, given_id = (
        field_text(row.get(columns[role][0]), role) if columns[role] else ""
        for role in ("prompt", "system", "category", "id")
    )
    answers = [answer for name in columns["answer"] for answer in _answers(row.get(name), name, style) if answer]
    for role, value in (("prompt", prompt), ("answer", answers), ("id", given_id)):
        if columns[role] and not value:
            raise ValueError(f"the {role} is empty. Fill it in, or remove the row")
    image, audio = (_file_names(row.get(columns[role][0]), role) if columns[role] else [] for role in MODALITIES)
    return Question(_whole(given_id) or str(place), prompt, answers, system, _whole(category), image, audio)


def _file_names(value: Any, role: str) -> list[str]:
    """Read one path, a list of them, or several with | between them."""
    if not isinstance(value, list):
        text = field_text(value, role)
        value = written_list(text) or text.split("|")
    return list(filter(None, (field_text(each, role) for each in value)))


def _whole(text: str) -> str:
    """Undo what a data frame makes of a whole number."""
    return re.sub(r"^([0-9]+)\.0$", r"\1", text)


def _answers(value: Any, column: str, style: _Style) -> list[str]:
    if not isinstance(value, list):
        text = field_text(value, "answer")
        if column not in LISTS and ALTERNATIVES.fullmatch(text):
            raise ValueError(
                f"{text} may be one answer or several. Name the column 'answers' for several, and there write one as "
                f"{json.dumps([text], ensure_ascii=False)}"
            )
        value = written_list(text) if column in LISTS else None
        if value is None:
            if style.is_table:
                refuse_unclear_cell(text, style.may_have_decimal_commas)
            value = text.split("|") if column in LISTS else [text]
    return [field_text(each, "answer") for each in value]


def _with_one_spelling(questions: list[Question], path: Path) -> list[Question]:
    """Spell the numbers among the answers alike. No program writes 3.10 by itself, so such a file keeps its zeros."""
    written = next((answer for each in questions for answer in each.answers if ends_in_a_zero(answer)), None)
    if written:
        log.warning("%s: a reply must have %s with its last zero, but for the score `numeric`", path.name, written)
    spelled = ([one_spelling(answer, keeps_zeros=bool(written)) for answer in each.answers] for each in questions)
    return [replace(each, answers=list(dict.fromkeys(own))) for each, own in zip(questions, spelled, strict=True)]


def _with_one_category_spelling(questions: list[Question], path: Path) -> list[Question]:
    """Give categories that differ only in letter case, spacing or a last point the spelling of the first."""
    spellings: dict[str, str] = {}
    named = [" ".join(unicodedata.normalize("NFKC", each.category).split()) for each in questions]
    named = [spellings.setdefault(name.casefold().rstrip("."), name) for name in named]
    if len(spellings) > MAX_CATEGORIES or max(map(len, spellings)) > MAX_CATEGORY_CHARS:
        log.warning(
            "%s: no scores by category: the limit is %d names of %d characters",
            path.name,
            MAX_CATEGORIES,
            MAX_CATEGORY_CHARS,
        )
        named = [""] * len(questions)
    return [replace(each, category=name) for each, name in zip(questions, named, strict=True)]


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
