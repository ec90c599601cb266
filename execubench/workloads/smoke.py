"""Twenty easy prompts that show whether an export still makes sense, and six pictures. They rank no models."""

import json
import re
from collections.abc import Sequence
from typing import Any

from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.locations import packaged
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import ChatWorkload, Subject
from execubench.workloads.replies import answer_of
from execubench.workloads.selection import Selection, eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Verdict, any_of

MAX_TOKENS = 64
PICTURES = "pictures"


class Smoke(ChatWorkload):
    scores = {"accuracy": ScoreDefinition("rows in which every checked reply holds an accepted word / rows")}
    sizes = {"": (20, 1.2)}
    nominal_tokens = (64, MAX_TOKENS)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        path = packaged("data", "workloads", "smoke.jsonl")
        dataset = DatasetIdentity(name="smoke", sha256=sha256_file(path), origin="execubench", licence="Apache-2.0")
        bucket = new_bucket("all", entry.max_tokens or MAX_TOKENS, "as written", dataset)
        lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        rows = (Row(id=line["id"], bucket=bucket.name, data={"turns": line["turns"]}) for line in lines)
        chosen = first_rows(rows, entry.rows, subject.seed)
        selections = [eligible(bucket, chosen, self.opening, subject)]
        if subject.encoder and subject.encoder.modality == "image":
            selections.append(self._pictures(entry, subject))
        return workload_spec("smoke", selections)

    def _pictures(self, entry: WorkloadEntry, subject: Subject) -> Selection:
        from execubench.models.media.samples import drawing  # A test host has no Pillow.

        questions = picture_questions()
        dataset = DatasetIdentity(
            name=PICTURES, sha256=sha256_json(questions), origin="execubench", licence="Apache-2.0"
        )
        bucket = new_bucket(PICTURES, entry.max_tokens or MAX_TOKENS, "as written", dataset)
        rows = []
        for each in questions:
            data = {"turns": [{"prompt": each["prompt"], "accept": each["accept"]}]}
            rows.append(Row(id=each["id"], bucket=PICTURES, data=data | subject.media("image", [drawing(each["id"])])))
        return eligible(bucket, first_rows(rows, entry.rows, subject.seed), self.opening, subject)

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        checked = _accepted(conversation.row)
        if len(conversation.row.data["turns"]) == 1:
            return Explanation([any_of(checked[1])], "The reply does not hold an accepted answer as a whole word.")
        wrong = map(str, _wrong_turns(conversation))
        expected = [f"Turn {number}: {any_of(accepted)}" for number, accepted in checked.items()]
        return Explanation(expected, f"The reply of turn {' and '.join(wrong)} does not hold an accepted answer.")

    def verdict(self, conversation: Conversation) -> Verdict:
        return Verdict({"accuracy": Tally(not _wrong_turns(conversation))})


def picture_questions() -> list[dict[str, Any]]:
    """Return a question about each of execubench's drawings, with its accepted answers and a whole reply."""
    return list(map(json.loads, packaged("data", "workloads", "pictures.jsonl").read_bytes().splitlines()))


def _accepted(row: Row) -> dict[int, list[str]]:
    """Return the accepted answers of each turn that is checked, by its number."""
    return {number: turn["accept"] for number, turn in enumerate(row.data["turns"], 1) if "accept" in turn}


def _wrong_turns(conversation: Conversation) -> list[int]:
    checked = _accepted(conversation.row).items()
    return [number for number, accepted in checked if not holds_any(conversation.reply(number - 1), accepted)]


def holds_any(reply: str | None, accepted: Sequence[str]) -> bool:
    """Say whether a reply holds an accepted answer, as a whole word or number, in any letter case.

    42 is not found in 420, 4.42 or 42.5.
    """
    words = "|".join(map(re.escape, accepted))
    return bool(re.search(rf"(?<!\w)(?<!\d[.,])({words})(?!\w|[.,]\d)", answer_of(reply or ""), re.IGNORECASE))
