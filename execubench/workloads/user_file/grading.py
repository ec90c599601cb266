"""Grades a reply against a user's accepted answers."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from execubench.workloads.base import Tally, Unscored, Verdict
from execubench.workloads.numbers import WORD, as_number, numbers_in, stated_number
from execubench.workloads.reasoning import answer_of
from execubench.workloads.replies import known_row, response_of
from execubench.workloads.user_file.answers import ends_in_a_zero
from execubench.workloads.user_file.rows import read_questions

PLAIN_MARKS = str.maketrans({"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{MINUS SIGN}": "-"})
DECORATION = " .!。*`\"'“”"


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


def grade_against(questions: Path, lines: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Grade replies that were made elsewhere."""
    by_id = {question.id: question for question in read_questions(questions)}
    results = []
    for line in lines:
        question = known_row(line, by_id, questions.name)
        scores = grade_reply(response_of(line), question.answers).scores
        verdict = {name: bool(score.hits) if isinstance(score, Tally) else None for name, score in scores.items()}
        results.append({"verdict": verdict, "extra": {"category": question.category or None}})
    return results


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
