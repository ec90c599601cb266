"""A user's own prompts and answers, from a CSV, Excel or JSON Lines file, and how replies are graded against them."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from execubench.common.hashing import sha256_json
from execubench.engines.requests import Generate
from execubench.errors import ExecubenchError
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Message
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload, user
from execubench.workloads.registry import USER_FILE, names_a_file
from execubench.workloads.replies import WORD, answer_of, as_number, numbers_in, stated_number
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.user_file.rows import ends_in_a_zero, read_questions
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Unscored, Verdict, any_of

log = logging.getLogger(__name__)

MAX_TOKENS = 256
PLAIN_MARKS = str.maketrans({"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{MINUS SIGN}": "-"})
DECORATION = " .!。*`\"'“”"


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
            raise ExecubenchError("Name your file itself, as in --workload my.csv.")
        path = Path(entry.name).expanduser()
        questions = [question.as_row_data() for question in read_questions(path)]
        subject.require_template()
        sha256 = sha256_json(questions)
        dataset = DatasetIdentity(name=USER_FILE, sha256=sha256, origin="a user's own file", licence="unknown")
        bucket = new_bucket(sha256[:12], entry.max_tokens or MAX_TOKENS, "as written", dataset)
        log.info("%s has %d rows; records call it %s %s", path.name, len(questions), USER_FILE, bucket.name)
        rows = (Row(id=question.pop("id"), bucket=bucket.name, data=question) for question in questions)
        return workload_spec(USER_FILE, [eligible(bucket, first_rows(rows, entry.rows, subject.seed), _ask, subject)])

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(_ask(row, bucket))

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        return Explanation([any_of(conversation.row.data["answers"])], "The reply does not hold an accepted answer.")

    def verdict(self, conversation: Conversation) -> Verdict:
        data = conversation.row.data
        return grade_reply(conversation.reply() or "", data["answers"], data.get("category", ""))


def _ask(row: Row, bucket: Bucket) -> Generate:
    system: list[Message] = [{"role": "system", "content": row.data["system"]}] if row.data["system"] else []
    return Generate([*system, user(row.data["prompt"])], bucket.max_tokens)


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
