"""Grades RetrievalQA replies that were made anywhere, and counts the dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from execubench.workloads.replies import known_row, response_of
from execubench.workloads.retrievalqa.data import FULL_WINDOW, RetrievalQuestion, passage_budget, read_questions
from execubench.workloads.retrievalqa.match import best_f1, cleaned, matches, matches_exactly, matches_whole_words
from execubench.workloads.sources import find_source


def grade_replies(lines: Sequence[Mapping[str, Any]], data_dir: Path | None) -> list[dict[str, Any]]:
    """Grade replies that were made elsewhere.

    A ``response`` is the final answer, in any mode. The verdict uses the authors' names for their four scores.
    """
    source = find_source("retrievalqa", data_dir)
    questions = {question.id: question for question in read_questions(source)}
    return [_result(cleaned(response_of(line)), known_row(line, questions, "retrievalqa").answers) for line in lines]


def _result(answer: str, accepted: Sequence[str]) -> dict[str, Any]:
    verdict = {
        "match": int(matches(answer, accepted)),
        "em": int(matches_exactly(answer, accepted)),
        "f1": best_f1(answer, accepted),
        "accuracy": int(accepted[0] in answer),
    }
    return {"verdict": verdict, "extra": {"match_whole_words": int(matches_whole_words(answer, accepted))}}


def dataset_stats(data_dir: Path | None) -> dict[str, Any]:
    source = find_source("retrievalqa", data_dir)
    questions = read_questions(source)
    labels = Counter(question.answerable_unaided for question in questions)
    return {
        **source.described(),
        "rows": len(questions),
        "sources": dict(sorted(Counter(question.source for question in questions).items())),
        "labels": {"answerable_unaided": labels[True], "needs_retrieval": labels[False], "missing": labels[None]},
        "answer_in_any_passage": sum(question.is_answered_in(question.passages) for question in questions),
        "answer_within_budget": {str(size): _surviving(questions, size) for size in (2048, 4096, FULL_WINDOW)},
    }


def _surviving(questions: Sequence[RetrievalQuestion], window: int) -> int:
    return sum(question.is_answered_in(question.within(passage_budget(window))) for question in questions)
