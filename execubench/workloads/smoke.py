"""Twenty easy prompts that show whether an export still makes sense. They rank no models."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from execubench.common.hashing import sha256_file
from execubench.common.locations import packaged
from execubench.engines.base import Generate
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import (
    Conversation,
    Explanation,
    ScoreDefinition,
    Session,
    Subject,
    Tally,
    Verdict,
    Workload,
    any_of,
    hold_chat,
    user,
)
from execubench.workloads.reasoning import answer_of
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec

MAX_TOKENS = 64


class Smoke(Workload):
    scores = {"accuracy": ScoreDefinition("rows in which every checked reply holds an accepted word / rows")}
    sizes = {"": (20, 1.2)}
    nominal_tokens = (64, MAX_TOKENS)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        path = packaged("data", "workloads", "smoke.jsonl")
        dataset = DatasetIdentity(name="smoke", sha256=sha256_file(path), origin="execubench", licence="Apache-2.0")
        bucket = new_bucket("all", entry.max_tokens or MAX_TOKENS, "as written", dataset)
        lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        rows = (Row(id=line["id"], bucket=bucket.name, data={"turns": line["turns"]}) for line in lines)
        return workload_spec("smoke", [eligible(bucket, first_rows(rows, entry.rows, subject.seed), _opening, subject)])

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        hold_chat([turn["prompt"] for turn in row.data["turns"]], bucket.max_tokens, session)

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        turns = conversation.row.data["turns"]
        checked = {number: turn["accept"] for number, turn in enumerate(turns, 1) if "accept" in turn}
        if len(turns) == 1:
            return Explanation([any_of(checked[1])], "The reply does not hold an accepted answer as a whole word.")
        wrong = [str(n) for n, accepted in checked.items() if not holds_any(conversation.reply(n - 1), accepted)]
        expected = [f"Turn {number}: {any_of(accepted)}" for number, accepted in checked.items()]
        return Explanation(expected, f"The reply of turn {' and '.join(wrong)} does not hold an accepted answer.")

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        return [Verdict({"accuracy": Tally(_is_right(conversation))}) for conversation in conversations]


def _opening(row: Row, bucket: Bucket) -> Generate:
    return Generate([user(row.data["turns"][0]["prompt"])], bucket.max_tokens)


def _is_right(conversation: Conversation) -> bool:
    turns = enumerate(conversation.row.data["turns"])
    return all(holds_any(conversation.reply(step), turn["accept"]) for step, turn in turns if "accept" in turn)


def holds_any(reply: str | None, accepted: Sequence[str]) -> bool:
    """Say whether a reply holds an accepted answer, as a whole word or number, in any letter case.

    42 is not found in 420, 4.42 or 42.5.
    """
    words = "|".join(map(re.escape, accepted))
    return bool(re.search(rf"(?<!\w)(?<!\d[.,])({words})(?!\w|[.,]\d)", answer_of(reply or ""), re.IGNORECASE))
