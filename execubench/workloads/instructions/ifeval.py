"""IFEval (Zhou et al. 2023): prompts whose instructions a program can check."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from execubench.engines.base import Generate
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, Row, WorkloadSpec
from execubench.workloads.base import (
    Conversation,
    Explanation,
    ScoreDefinition,
    Session,
    Subject,
    Tally,
    Verdict,
    Workload,
    user,
)
from execubench.workloads.instructions.checks import (
    CORRECTED_FORMULA,
    DETECT_LANGUAGE,
    FORMULAS,
    MAX_TOKENS,
    NEED_PUNKT,
    Attempt,
    check,
    counts_a_non_letter,
    needs_long_reply,
    read_instructions,
    rehearse_grading,
    require_distinct,
    uses,
)
from execubench.workloads.instructions.wording import in_words, what_was_missed
from execubench.workloads.replies import id_text, known_row, response_of
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.sources import DatasetFile, find_source

BUCKET = "all"


class IfEval(Workload):
    offline_grader = __name__
    scores = {
        **{name: ScoreDefinition(formula) for name, formula in FORMULAS.items()},
        "prompt_strict_corrected": ScoreDefinition(CORRECTED_FORMULA),
    }
    sizes = {"": (541, 1)}
    nominal_tokens = (96, MAX_TOKENS)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        source = find_source("ifeval", subject.data_dir)
        bucket = new_bucket(BUCKET, entry.max_tokens or MAX_TOKENS, "as written", source.identity)
        chosen = eligible(bucket, first_rows(read_rows(source), entry.rows, subject.seed), _ask, subject)
        rehearse_grading(((row.id, row.data["instructions"]) for row in chosen.rows), subject.data_dir)
        return workload_spec("ifeval", [chosen])

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(_ask(row, bucket))

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        instructions = conversation.row.data["instructions"]
        return Explanation(list(map(in_words, instructions)), what_was_missed(instructions, detail or ""))

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        attempts = [_attempt(each.row, each.reply() or "") for each in conversations]
        return [
            Verdict({**each.scores(), "prompt_strict_corrected": Tally(all(each.strict_corrected))}, each.detail())
            for each in check(attempts, data_dir)
        ]


def read_rows(source: DatasetFile) -> list[Row]:
    rows = []
    for line, record in source.numbered(["key", "prompt", "instruction_id_list", "kwargs"]):
        instructions = read_instructions(record["instruction_id_list"], record["kwargs"], f"{source.path}:{line}")
        data = {"prompt": str(record["prompt"]), "instructions": instructions}
        rows.append(Row(id=id_text(record["key"]), bucket=BUCKET, data=data))
    require_distinct(rows, source.path)
    return rows


def _ask(row: Row, bucket: Bucket) -> Generate:
    return Generate([user(row.data["prompt"])], bucket.max_tokens)


def _attempt(row: Row, reply: str) -> Attempt:
    return Attempt(row.id, row.data["instructions"], reply)


def grade_replies(lines: Sequence[Mapping[str, Any]], data_dir: Path | None) -> list[dict[str, Any]]:
    rows = {row.id: row for row in read_rows(find_source("ifeval", data_dir))}
    attempts = [_attempt(known_row(line, rows, "ifeval"), response_of(line)) for line in lines]
    return [followed.result() for followed in check(attempts, data_dir)]


def dataset_stats(data_dir: Path | None) -> dict[str, Any]:
    source = find_source("ifeval", data_dir)
    asked = {row.id: row.data["instructions"] for row in read_rows(source)}
    return {
        **source.described(),
        "rows": len(asked),
        "instructions": sum(map(len, asked.values())),
        "instruction_types": len({instruction["id"] for each in asked.values() for instruction in each}),
        "rows_with_language_detection": sum(uses(each, DETECT_LANGUAGE) for each in asked.values()),
        "rows_needing_punkt": sum(uses(each, NEED_PUNKT) for each in asked.values()),
        "rows_needing_800_words": sum(map(needs_long_reply, asked.values())),
        "keys_counting_a_non_letter": [key for key, each in asked.items() if counts_a_non_letter(each)],
    }
