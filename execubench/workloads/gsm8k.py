"""GSM8K (Cobbe et al. 2021): grade-school word problems."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from execubench.errors import ExecubenchError
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.workloads.base import ChatWorkload, Subject
from execubench.workloads.offline import known_row, response_of
from execubench.workloads.replies import DECIMAL, answer_of, stated_number
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.sources import DatasetFile, find_source
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Verdict

MAX_TOKENS = 1024
PROMPT = '{question}\n\nSolve this step by step. End with a line that holds "#### " and then only the final number.'
NO_MARKER = "[invalid]"  # The authors' word for it.
MARKED = re.compile(r"#### (-?[0-9.,]+)")


class Gsm8k(ChatWorkload):
    offline_grader = __name__
    scores = {
        "accuracy": ScoreDefinition("replies whose first `#### ` number, without commas, equals the answer / rows"),
        "accuracy_lenient": ScoreDefinition(
            "replies whose marked, boxed or else last number has the right value / rows"
        ),
        "missing_marker": ScoreDefinition("replies with no `#### ` number / rows", better="lower"),
    }
    sizes = {"": (1319, 1)}
    nominal_tokens = (128, MAX_TOKENS)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        source = find_source("gsm8k", subject.data_dir)
        bucket = new_bucket("test", entry.max_tokens or MAX_TOKENS, PROMPT, source.identity)
        rows = first_rows(read_rows(source), entry.rows, subject.seed)
        return workload_spec("gsm8k", [eligible(bucket, rows, self.opening, subject)])

    def prompts(self, row: Row) -> list[str]:
        return [PROMPT.format(question=row.data["question"])]

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        marked = marked_number(answer_of(conversation.reply() or ""))
        why = f"The reply's final number is {marked}." if marked else 'The reply has no final number after "#### ".'
        return Explanation([f"#### {conversation.row.data['answer']}"], why)

    def verdict(self, conversation: Conversation) -> Verdict:
        return grade_reply(conversation.reply() or "", conversation.row.data["answer"])


def read_rows(source: DatasetFile) -> list[Row]:
    """Read the rows. A row's id is its place in the file, from 0."""
    rows = []
    for index, record in enumerate(source.records(["question", "answer"])):
        answer = marked_number(str(record["answer"]))
        if answer is None or not re.fullmatch(DECIMAL, answer):
            raise ExecubenchError(f"{source.path}: the answer of row {index + 1} has no `#### ` number. Is it GSM8K?")
        rows.append(Row(id=str(index), bucket="test", data={"question": record["question"], "answer": answer}))
    return rows


def grade_reply(reply: str, answer: str) -> Verdict:
    text = answer_of(reply)
    marked = marked_number(text)
    scores = {
        "accuracy": Tally(marked == answer),
        "accuracy_lenient": Tally(_has_right_value(text, answer)),
        "missing_marker": Tally(marked is None),
    }
    return Verdict(scores, f"expected {answer}, marked {marked or 'nothing'}")


def marked_number(text: str) -> str | None:
    """Return the answer by the authors' rule. It compares strings, so `18.` and `18.00` are not 18."""
    match = MARKED.search(text)
    return match[1].replace(",", "") if match else None


def _has_right_value(text: str, answer: str) -> bool:
    return marked_number(text) == answer or stated_number(text) == Fraction(answer)


def grade_replies(lines: Sequence[Mapping[str, Any]], data_dir: Path | None) -> list[dict[str, Any]]:
    answers = {row.id: row.data["answer"] for row in read_rows(find_source("gsm8k", data_dir))}
    results = []
    for line in lines:
        answer = known_row(line, answers, "gsm8k")
        text = answer_of(response_of(line))
        marked = marked_number(text)
        verdict = {"correct": marked == answer, "extracted": NO_MARKER if marked is None else marked}
        results.append({"verdict": verdict, "extra": {"correct_lenient": _has_right_value(text, answer)}})
    return results


def dataset_stats(data_dir: Path | None) -> dict[str, Any]:
    source = find_source("gsm8k", data_dir)
    answers = [row.data["answer"] for row in read_rows(source)]
    written = [MARKED.findall(str(record["answer"]))[0] for record in source.records(["answer"])]
    return {
        **source.described(),
        "rows": len(answers),
        "answers_with_commas": sum("," in answer for answer in written),
        "negative_answers": sum(answer.startswith("-") for answer in answers),
        "answers_with_decimals": sum("." in answer for answer in answers),
    }
