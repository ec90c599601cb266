"""BFCL, version 4 (the Berkeley Function Calling Leaderboard): five single-turn parts and one multi-turn."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from execubench.common.child import Channel
from execubench.engines.base import Generate
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, Row, WorkloadSpec
from execubench.workloads.base import Conversation, Explanation, ScoreDefinition, Session, Subject, Verdict, Workload
from execubench.workloads.bfcl.conversation import (
    ERROR,
    MAX_CALLING_STEPS,
    MAX_RESULT_CHARACTERS,
    hold_conversation,
    recorded_turns,
)
from execubench.workloads.bfcl.data import JSON_TYPES, MULTI_TURN, PARTS, bfcl_process, load_part, offered_functions
from execubench.workloads.bfcl.grading import (
    Graded,
    error_in_words,
    expected_calls,
    grade_multi_turn,
    grade_single_turn,
)
from execubench.workloads.selection import Selection, eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.tools.calls import recorded_calls
from execubench.workloads.tools.functions import Offer, ToolChat, choose_offer, read_calls

MAX_TOKENS = 512


class Bfcl(Workload):
    offline_grader = "execubench.workloads.bfcl.offline"
    scores = {
        "accuracy": ScoreDefinition("rows that BFCL's checker passes / rows"),
        "accuracy_lenient": ScoreDefinition(
            "rows that pass with loosely framed calls read too, and parallel calls paired in any order / rows"
        ),
        "validity": ScoreDefinition(
            "replies whose calls all parse, name an offered function and fit its types / replies that try a call"
        ),
        "decision_accuracy": ScoreDefinition("turns that try a call exactly when the reference has one / turns"),
        "attempted_calls": ScoreDefinition(
            "replies that try a call, readable or not, where no function fits / replies", better="lower"
        ),
    }
    settings = frozenset({"max_tokens", "tool_format"})
    parts = PARTS
    sizes = dict(zip(PARTS, [(400, 1), (200, 1), (200, 1), (200, 1), (240, 1), (200, 10)], strict=True))
    nominal_tokens = (2048, MAX_TOKENS)

    def generations(self, row: Row) -> int:
        """Allow time for each turn. A turn of the reference conversations has under two calls, and then a reply."""
        return 3 * len(row.data["turns"]) if row.data["part"] == MULTI_TURN else 1

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        offer = choose_offer(entry.tool_format, subject.require_template())
        chosen = entry.name.partition(":")[2]
        return workload_spec("bfcl", [_select(part, offer, entry, subject) for part in PARTS if chosen in ("", part)])

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        if row.data["part"] == MULTI_TURN:
            hold_conversation(row, _chat(row), bucket.max_tokens, session)
        else:
            session.ask(_opening(row, bucket), recorded_calls)

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        return Explanation(expected_calls(conversation.row), detail and error_in_words(detail))

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        with bfcl_process() as grader:
            return [_grade(conversation, grader).verdict for conversation in conversations]


def _select(name: str, offer: Offer, entry: WorkloadEntry, subject: Subject) -> Selection:
    part = load_part(name)
    loop = [MAX_CALLING_STEPS, MAX_RESULT_CHARACTERS, ERROR] if name == MULTI_TURN else None
    method = [offer.method, JSON_TYPES, loop]
    bucket = new_bucket(offer.bucket_name(name), entry.max_tokens or MAX_TOKENS, method, part.identity)
    rows = [
        Row(id=row.id, bucket=bucket.name, data={**row.data, "offer": asdict(offer)})
        for row in first_rows(part.rows, entry.rows, subject.seed)
    ]
    return eligible(bucket, rows, _opening, subject)


def _chat(row: Row) -> ToolChat:
    return ToolChat(Offer(**row.data["offer"]), offered_functions(row))


def _opening(row: Row, bucket: Bucket) -> Generate:
    return _chat(row).with_question(row.data["turns"][0]).ask(bucket.max_tokens)


def _grade(conversation: Conversation, grader: Channel) -> Graded:
    row = conversation.row
    exchanges = conversation.exchanges
    if row.data["part"] == MULTI_TURN:
        failed = not exchanges or any(exchange.status != "ok" for exchange in exchanges)
        return grade_multi_turn(row, recorded_turns(row, exchanges), failed, grader)
    reply = conversation.reply()
    return grade_single_turn(row, None if reply is None else read_calls(reply, row.data["functions"]), grader)
