"""RetrievalQA (Zhang, Fang and Chen 2024): the same short questions closed-book, with passages, and with a search."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from execubench.engines.base import Generate
from execubench.errors import NotApplicableError
from execubench.schemas.plan import WorkloadEntry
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
from execubench.workloads.retrievalqa.data import BETWEEN_PASSAGES, RetrievalQuestion, passage_budget, read_questions
from execubench.workloads.retrievalqa.grading import CLOSED_BOOK, CONTEXT, MODES, WITH_SEARCH, grade_modes
from execubench.workloads.retrievalqa.search import ERROR, SEARCH, after_search, hold_search
from execubench.workloads.selection import Selection, eligible, first_rows, new_bucket, not_applicable, workload_spec
from execubench.workloads.sources import find_source
from execubench.workloads.tools.offer import Offer, ToolChat, choose_offer

MAX_TOKENS = 128
QUESTION = 'Give only a short answer, or "I don\'t know" if you have none.\n\nQuestion: {question}'
PROMPTS = {
    CLOSED_BOOK: f"Answer from what you know. {QUESTION}",
    CONTEXT: f"Passages:\n\n{{passages}}\n\nAnswer from the passages above. {QUESTION}",
    WITH_SEARCH: f"Answer from what you know if you can. If you can't, search first. {QUESTION}",
}


class RetrievalQa(Workload):
    offline_grader = "execubench.workloads.retrievalqa.offline"
    scores = {
        "accuracy": ScoreDefinition("normalised replies that hold an accepted answer (the authors' match) / rows"),
        "accuracy_whole_words": ScoreDefinition("replies that hold an accepted answer as whole words / rows"),
        "exact_match": ScoreDefinition("normalised replies that equal an accepted answer / rows"),
        "f1": ScoreDefinition("mean word F1 against the best accepted answer"),
        "retrieval_gain": ScoreDefinition("mean of (match - the same row's closed-book match)", unit="difference"),
        "answer_in_passages": ScoreDefinition("rows whose passages within the budget hold an answer / rows"),
        "answer_survived": ScoreDefinition(
            "rows whose passages within the budget hold an answer / rows in which any passage does"
        ),
        "search_rate": ScoreDefinition("first replies that try a call / first replies", better="neither"),
        "validity": ScoreDefinition("first replies whose calls parse and fit the search tool / those that try a call"),
        "decision_accuracy_label": ScoreDefinition(
            "rows that try a search exactly when the label says that one is needed / labelled rows"
        ),
        "decision_accuracy_own": ScoreDefinition(
            "rows that try a search exactly when the model's closed-book answer was wrong / rows"
        ),
    }
    settings = frozenset({"max_tokens", "tool_format"})
    parts = (*MODES, "closed_book")
    sizes = {mode: (2785, 1 + (mode == WITH_SEARCH)) for mode in PROMPTS}
    nominal_tokens = (512, MAX_TOKENS)

    def nominal_generations(self, entry: WorkloadEntry) -> int:
        part = entry.name.partition(":")[2]
        modes = {CLOSED_BOOK, *(mode for mode in MODES if part in ("", mode))}
        return sum(Workload.nominal_generations(self, entry.model_copy(update={"name": f":{mode}"})) for mode in modes)

    def generations(self, row: Row) -> int:
        return 2 if row.data["mode"] == WITH_SEARCH else 1

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        """Choose the rows. Closed-book always runs: it is what the other modes are measured against."""
        subject.require_template()
        source = find_source("retrievalqa", subject.data_dir)
        questions = {question.id: question for question in read_questions(source)}
        chosen = first_rows((Row(id=name, bucket="all", data={}) for name in questions), entry.rows, subject.seed)
        part = entry.name.partition(":")[2]
        modes = [mode for mode in MODES if part in ("", mode) or mode == CLOSED_BOOK]
        asked = [questions[row.id] for row in chosen]
        return workload_spec("retrievalqa", [_select(mode, asked, source.identity, entry, subject) for mode in modes])

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        if row.data["mode"] == WITH_SEARCH:
            hold_search(_chat(row), row.data["passages"], bucket.max_tokens, session)
        else:
            session.ask(_longest_ask(row, bucket))

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        why = "The last reply does not hold an accepted answer, or is another search."
        return Explanation([any_of(conversation.row.data["answers"])], why)

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        return grade_modes(conversations)


def _select(
    mode: str, questions: Sequence[RetrievalQuestion], dataset: DatasetIdentity, entry: WorkloadEntry, subject: Subject
) -> Selection:
    cap = entry.max_tokens or MAX_TOKENS
    budget = passage_budget(subject.window)
    method: list[object] = [PROMPTS[mode], None if mode == CLOSED_BOOK else budget]
    bucket = new_bucket(mode, cap, method, dataset)
    shared = dict[str, Any](mode=mode)
    if mode == WITH_SEARCH:
        try:
            offer = choose_offer(entry.tool_format, subject.require_template())
        except NotApplicableError as error:
            return not_applicable(bucket, str(error))
        bucket = new_bucket(offer.bucket_name(mode), cap, [*method, offer.method, SEARCH, ERROR], dataset)
        shared["offer"] = asdict(offer)
    rows = [Row(id=each.id, bucket=bucket.name, data=shared | _data(each, mode, budget)) for each in questions]
    return eligible(bucket, rows, _longest_ask, subject)


def _data(question: RetrievalQuestion, mode: str, budget: int) -> dict[str, Any]:
    data = {"question": question.text, "answers": question.answers}
    if mode == CLOSED_BOOK:
        return data
    kept = question.within(budget)
    return {
        **data,
        "passages": BETWEEN_PASSAGES.join(kept),
        "answer_in_kept": question.is_answered_in(kept),
        "answer_in_any": question.is_answered_in(question.passages),
        "answerable_unaided": question.answerable_unaided,
    }


def _prompt(row: Row) -> str:
    return PROMPTS[row.data["mode"]].format_map(row.data)


def _chat(row: Row) -> ToolChat:
    return ToolChat(Offer(**row.data["offer"]), [SEARCH]).with_question(_prompt(row))


def _longest_ask(row: Row, bucket: Bucket) -> Generate:
    """Return a row's longest request.

    A row must fit the window after its search too, or the right decision would be punished.
    """
    if row.data["mode"] == WITH_SEARCH:
        return after_search(_chat(row), row.data["question"], row.data["passages"], bucket.max_tokens)
    return Generate([user(_prompt(row))], bucket.max_tokens)
