"""A user's own prompts and answers, from a JSON Lines or CSV file."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path

from execubench.engines.base import Ask
from execubench.errors import ExecubenchError
from execubench.hashing import sha256_json
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Message
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import (
    Conversation,
    Score,
    ScoreDefinition,
    Session,
    Subject,
    Unscored,
    Verdict,
    Workload,
    user,
)
from execubench.workloads.gsm8k import NUMBER, stated_number
from execubench.workloads.reasoning import answer_of
from execubench.workloads.registry import USER_FILE, names_a_file
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.user_rows import read_questions

log = logging.getLogger(__name__)

MAX_TOKENS = 256
# A character of a word, in the scripts that put spaces after words: not Thai, kana, Han or Hangul.
WORD = r"[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
NUMBER_IN_TEXT = re.compile(rf"(?<!{WORD})(?<!\.)(?>{NUMBER})(?!\.[0-9])")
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
        """The bucket is named by the hash of the rows, so neither the file's name nor its form is part of a cell."""
        if not names_a_file(entry.name):
            raise ExecubenchError("Name your file itself, as in --workload my.csv.")
        path = Path(entry.name).expanduser()
        questions = [asdict(question) for question in read_questions(path)]
        subject.require_template()
        sha256 = sha256_json(questions)
        dataset = DatasetIdentity(name=USER_FILE, sha256=sha256, origin="a user's own file", licence="unknown")
        bucket = new_bucket(sha256[:12], entry.max_tokens or MAX_TOKENS, "as written", dataset)
        log.info("%s has %d rows; results call it %s %s", path.name, len(questions), USER_FILE, bucket.name)
        rows = (Row(id=question.pop("id"), bucket=bucket.name, data=question) for question in questions)
        return workload_spec(USER_FILE, [eligible(bucket, first_rows(rows, entry.rows, subject.seed), _ask, subject)])

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(_ask(row, bucket))

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        return [grade_reply(each.reply() or "", each.row.data["answers"]) for each in conversations]


def _ask(row: Row, bucket: Bucket) -> Ask:
    system: list[Message] = [{"role": "system", "content": row.data["system"]}] if row.data["system"] else []
    return Ask([*system, user(row.data["prompt"])], bucket.max_tokens)


def grade_reply(reply: str, answers: Sequence[str]) -> Verdict:
    said = answer_of(reply).replace("\N{MINUS SIGN}", "-")
    text, accepted = _tidy(said), [_tidy(answer) for answer in answers]
    numbers = [value for value in map(_value, accepted) if value is not None]
    exact = _value(_bare(text)) in numbers or any(_bare(text) == _bare(answer) for answer in accepted)
    scores: dict[str, Score | Unscored] = {
        "contains": Score(exact or any(_holds(text, answer) for answer in accepted)),
        "exact": Score(exact),
        "numeric": Score(stated_number(said) in numbers) if numbers else Unscored("No answer is a number."),
    }
    return Verdict(scores, f"expected {' or '.join(answers)}")


def _tidy(text: str) -> str:
    plain = unicodedata.normalize("NFC", text).translate(PLAIN_MARKS)
    return " ".join(plain.split())


def _bare(text: str) -> str:
    """A point before a digit is no decoration: .5 is not 5."""
    return (text.rstrip(DECORATION).lstrip(DECORATION.replace(".", "")) or text).casefold()


def _value(answer: str) -> Decimal | None:
    """A leading zero makes it a code, such as 007."""
    is_number = re.fullmatch(NUMBER, answer) and not re.match(r"-?0[0-9]", answer)
    return Decimal(answer.replace(",", "")) if is_number else None


def _holds(text: str, answer: str) -> bool:
    if (value := _value(answer)) is not None:
        return any(Decimal(found.replace(",", "")) == value for found in NUMBER_IN_TEXT.findall(text))
    answer = answer.removesuffix(".") or answer
    # One letter keeps its case, or the article "a" would be the choice A.
    if len(answer) > 1:
        text, answer = text.casefold(), answer.casefold()
    before = rf"(?<!{WORD})(?<![0-9][.,](?=[0-9]))" if re.match(WORD, answer[0]) else ""
    after = rf"(?!{WORD}|(?<=[0-9])[.,][0-9])" if re.match(WORD, answer[-1]) else ""
    return bool(re.search(before + re.escape(answer) + after, text))
