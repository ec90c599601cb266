"""A user's own prompts and answers, from a CSV, Excel or JSON Lines file."""

import logging
from collections.abc import Sequence
from pathlib import Path

from execubench.common.hashing import sha256_json
from execubench.engines.base import Generate
from execubench.errors import ExecubenchError
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Message
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import (
    Conversation,
    Explanation,
    ScoreDefinition,
    Session,
    Subject,
    Verdict,
    Workload,
    any_of,
    user,
)
from execubench.workloads.registry import USER_FILE, names_a_file
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.user_file.grading import grade_reply
from execubench.workloads.user_file.rows import read_questions

log = logging.getLogger(__name__)

MAX_TOKENS = 256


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

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        return [
            grade_reply(each.reply() or "", each.row.data["answers"], each.row.data.get("category", ""))
            for each in conversations
        ]


def _ask(row: Row, bucket: Bucket) -> Generate:
    system: list[Message] = [{"role": "system", "content": row.data["system"]}] if row.data["system"] else []
    return Generate([*system, user(row.data["prompt"])], bucket.max_tokens)
