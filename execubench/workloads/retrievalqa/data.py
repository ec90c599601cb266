"""RetrievalQA's questions, and how many of their passages a prompt takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from execubench.errors import ExecubenchError
from execubench.workloads.retrievalqa.match import matches
from execubench.workloads.sources import DatasetFile

LABEL = "param_knowledge_answerable"
BETWEEN_PASSAGES = "\n\n"
# English takes about four characters a token, and dates and figures far fewer. Two leave room for the rest.
CHARACTERS_PER_TOKEN = 2
FULL_WINDOW = 8192


@dataclass(frozen=True)
class RetrievalQuestion:
    id: str
    text: str
    answers: Sequence[str]
    passages: Sequence[str]
    answerable_unaided: bool | None
    source: str

    def within(self, budget: int) -> Sequence[str]:
        """Return whole passages, in order, up to the first that would pass ``budget`` characters."""
        ends = accumulate(len(passage) + len(BETWEEN_PASSAGES) for passage in self.passages)
        return self.passages[: sum(end - len(BETWEEN_PASSAGES) <= budget for end in ends)]

    def is_answered_in(self, passages: Sequence[str]) -> bool:
        return any(matches(passage, self.answers) for passage in passages)


def passage_budget(window: int) -> int:
    """Return the room for passages in characters, so that models with one window, or any from 8k, read one text."""
    return CHARACTERS_PER_TOKEN * min(window, FULL_WINDOW)


def read_questions(source: DatasetFile) -> list[RetrievalQuestion]:
    """Read the questions. An id that the file repeats gets `#2`, `#3` and so on."""
    questions = []
    seen = Counter[str]()
    for line, record in source.numbered(["question_id", "question", "ground_truth", "context"]):
        name = str(record["question_id"]).strip()
        seen[name] += 1
        if problem := _problem(name, record):
            raise ExecubenchError(f"{source.path}:{line}: {problem}. Is it RetrievalQA?")
        questions.append(_question(name if seen[name] == 1 else f"{name}#{seen[name]}", record))
    return questions


def _problem(name: str, record: Mapping[str, Any]) -> str | None:
    answers = record["ground_truth"]
    passages = record["context"]
    if not name:
        return "'question_id' is empty"
    if not isinstance(answers, list) or not answers or not all(isinstance(each, str | int | float) for each in answers):
        return "'ground_truth' must be a list of one or more answers"
    if not isinstance(passages, list) or not all(isinstance(each, str | dict) for each in passages):
        return "'context' must be a list of passages"
    return None if record.get(LABEL) in (None, 0, 1) else f"{LABEL!r} must be 0 or 1"


def _question(name: str, record: Mapping[str, Any]) -> RetrievalQuestion:
    return RetrievalQuestion(
        id=name,
        text=str(record["question"]),
        answers=[str(answer) for answer in record["ground_truth"]],
        passages=[text for text in map(_passage, record["context"]) if text],
        answerable_unaided=None if record.get(LABEL) is None else bool(record[LABEL]),
        source=str(record.get("data_source") or "unknown"),
    )


def _passage(passage: str | Mapping[str, Any]) -> str:
    parts = [passage] if isinstance(passage, str) else [passage.get("title"), passage.get("text")]
    return "\n".join(str(part).strip() for part in parts if part).strip()
