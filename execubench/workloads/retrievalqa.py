"""RetrievalQA (Zhang, Fang and Chen 2024): the same short questions closed-book, with passages, and with a search."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from execubench.engines.requests import Generate
from execubench.errors import ExecubenchError, NotApplicableError
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import ToolCall
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload, user
from execubench.workloads.offline import known_row, response_of
from execubench.workloads.replies import answer_of, is_only_reasoning, whole_reply
from execubench.workloads.selection import Selection, eligible, new_bucket, not_applicable, row_rank, workload_spec
from execubench.workloads.sources import DatasetFile, find_source
from execubench.workloads.tools.calls import Call, ParsedCalls
from execubench.workloads.tools.functions import Function, Offer, ToolChat, choose_offer, misfit, read_calls, validity
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Unscored, Verdict, any_of

LABEL = "param_knowledge_answerable"
BETWEEN_PASSAGES = "\n\n"
# English takes about four characters a token, and dates and figures far fewer. Two leave room for the rest.
CHARACTERS_PER_TOKEN = 2
FULL_WINDOW = 8192

CLOSED_BOOK, CONTEXT, WITH_SEARCH = MODES = ("closed-book", "context", "search")
NO_BASELINE = Unscored("The closed-book mode did not run on these rows.")
NO_LABEL = Unscored(f"The dataset file has no answerability label ({LABEL}).")

SEARCH: Function = {
    "name": "search",
    "description": "Searches the web and private records, and returns passages. It can be used once.",
    "parameters": {
        "type": "object",
        "properties": {"query": {"type": "string", "description": "What to look for."}},
        "required": ["query"],
    },
}
ERROR = "Error: {reason}. Answer without searching again."
USUAL_CALL = '<tool_call>\n{{"name": "search", "arguments": {{"query": "{question}"}}}}\n</tool_call>'

MAX_TOKENS = 128
QUESTION = 'Give only a short answer, or "I don\'t know" if you have none.\n\nQuestion: {question}'
PROMPTS = {
    CLOSED_BOOK: f"Answer from what you know. {QUESTION}",
    CONTEXT: f"Passages:\n\n{{passages}}\n\nAnswer from the passages above. {QUESTION}",
    WITH_SEARCH: f"Answer from what you know if you can. If you can't, search first. {QUESTION}",
}

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
ARTICLE = re.compile(r"\b(?:an?|the)\b")
# The authors' clean-up: a reply starts after the last assistant header, and end tokens are no part of it.
ASSISTANT_HEADER = re.compile(r"<\|im_start\|>assistant|<\|assistant\|>|Answer:\[/INST\]")
END_TOKEN = re.compile(r"</s>|<\|im_end\|>")

Scores = dict[str, Tally | Unscored]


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
        question = RetrievalQuestion(
            id=name if seen[name] == 1 else f"{name}#{seen[name]}",
            text=str(record["question"]),
            answers=[str(answer) for answer in record["ground_truth"]],
            passages=[text for text in map(_passage, record["context"]) if text],
            answerable_unaided=None if record.get(LABEL) is None else bool(record[LABEL]),
            source=str(record.get("data_source") or "unknown"),
        )
        questions.append(question)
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


def _passage(passage: str | Mapping[str, Any]) -> str:
    parts = [passage] if isinstance(passage, str) else [passage.get("title"), passage.get("text")]
    return "\n".join(str(part).strip() for part in parts if part).strip()


def _verdict(conversation: Conversation, known: bool | None) -> Verdict:
    data = conversation.row.data
    answer = _answer(conversation)
    rules = {"accuracy": matches, "accuracy_whole_words": matches_whole_words, "exact_match": matches_exactly}
    scores: Scores = {name: Tally(answer is not None and rule(answer, data["answers"])) for name, rule in rules.items()}
    scores["f1"] = Tally(best_f1(answer or "", data["answers"]))
    if data["mode"] != CLOSED_BOOK:
        scores["retrieval_gain"] = NO_BASELINE if known is None else Tally(_is_right(conversation) - known)
        scores["answer_in_passages"] = Tally(data["answer_in_kept"])
        nowhere = Unscored("No row's passages hold its answer, even before the budget.")
        scores["answer_survived"] = Tally(data["answer_in_kept"]) if data["answer_in_any"] else nowhere
    if data["mode"] == WITH_SEARCH:
        scores |= _search_scores(conversation, known)
    return Verdict(scores, f"expected {data['answers'][0]}")


def _search_scores(conversation: Conversation, known: bool | None) -> Scores:
    """Score the decision to search.

    The decision is right when the model searches exactly where it needs to. No answer is a wrong decision.
    """
    reply = conversation.reply()
    label = conversation.row.data["answerable_unaided"]
    readings = [] if reply is None or is_only_reasoning(reply) else [read_search(reply)]
    searched = readings[0].attempted if readings else None
    return {
        "search_rate": Unscored("No reply has an answer.") if searched is None else Tally(searched),
        "validity": validity(readings, [SEARCH]),
        "decision_accuracy_label": NO_LABEL if label is None else Tally(searched == (not label)),
        "decision_accuracy_own": NO_BASELINE if known is None else Tally(searched == (not known)),
    }


def _is_right(conversation: Conversation) -> bool:
    answer = _answer(conversation)
    return answer is not None and matches(answer, conversation.row.data["answers"])


def _answer(conversation: Conversation) -> str | None:
    """Return the final answer.

    None if the last request failed. A call is no answer either, though its query may hold the right words.
    """
    reply = conversation.reply(max(len(conversation.exchanges) - 1, 0))
    if reply is None or (conversation.row.data["mode"] == WITH_SEARCH and read_search(reply).attempted):
        return None
    return cleaned(reply)


def read_search(reply: str) -> ParsedCalls:
    """Read a reply's calls to the search tool.

    An answer such as `Titanic (1997)` is a call to Python's grammar, and is not taken for one here.
    """
    reading = read_calls(reply, [SEARCH])
    is_prose = all(call.positional and not call.arguments and call.name != SEARCH["name"] for call in reading.calls)
    return ParsedCalls(broken=reading.broken) if is_prose else reading


def hold_search(chat: ToolChat, passages: str, max_tokens: int, session: Session) -> None:
    """Hold a conversation with the search tool.

    Any attempt at a call gets a result, if only an error, and then one more reply.
    """
    first = session.ask(chat.ask(max_tokens), _recorded_calls)
    reply = whole_reply(first)
    reading = read_search(reply)
    if first.status == "ok" and reading.attempted:
        results = list(_results(reading.calls, passages)) or [("search", ERROR.format(reason="the call is malformed"))]
        session.ask(chat.with_reply(reply).with_results(results).ask(max_tokens), _recorded_calls)


def _results(calls: Sequence[Call], passages: str) -> Iterator[tuple[str, str]]:
    searched = False
    for call in calls:
        reason = "only one search is allowed" if searched else misfit(call, [SEARCH])
        yield call.name, ERROR.format(reason=reason) if reason else passages
        searched = searched or not reason


def _recorded_calls(reply: str) -> list[ToolCall]:
    return [call.record() for call in read_search(reply).calls]


class RetrievalQa(Workload):
    offline_grader = __name__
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
        by_mode = (entry.model_copy(update={"name": f":{mode}"}) for mode in _modes(entry))
        return sum(map(super().nominal_generations, by_mode))

    def generations(self, row: Row) -> int:
        return 2 if row.data["mode"] == WITH_SEARCH else 1

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        source = find_source("retrievalqa", subject.data_dir)
        asked = sorted(read_questions(source), key=lambda each: row_rank(each.id, subject.seed))[: entry.rows]
        selections = [_select(mode, asked, source.identity, entry, subject) for mode in _modes(entry)]
        return workload_spec("retrievalqa", selections)

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        if row.data["mode"] == WITH_SEARCH:
            hold_search(_chat(row), row.data["passages"], bucket.max_tokens, session)
        else:
            session.ask(_longest_ask(row, bucket))

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        why = "The last reply does not hold an accepted answer, or is another search."
        return Explanation([any_of(conversation.row.data["answers"])], why)

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        """Grade all modes. The scores of context and search depend on the same row's closed-book result."""
        known = {each.row.id: _is_right(each) for each in conversations if each.row.data["mode"] == CLOSED_BOOK}
        return [_verdict(each, known.get(each.row.id)) for each in conversations]


def _modes(entry: WorkloadEntry) -> list[str]:
    """Closed-book always runs: it is what the other modes are measured against."""
    return [mode for mode in MODES if entry.name.partition(":")[2] in ("", mode) or mode == CLOSED_BOOK]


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

    A row must fit the window after its search too, or the right decision would be punished. The second request
    is made with a usual call, which is near enough to tell.
    """
    if row.data["mode"] == WITH_SEARCH:
        searched = _chat(row).with_reply(USUAL_CALL.format(question=row.data["question"]))
        return searched.with_results([("search", row.data["passages"])]).ask(bucket.max_tokens)
    return Generate([user(_prompt(row))], bucket.max_tokens)


def cleaned(reply: str) -> str:
    return " ".join(END_TOKEN.sub("", ASSISTANT_HEADER.split(answer_of(reply))[-1]).split())


def normalised(text: str) -> str:
    return " ".join(ARTICLE.sub(" ", text.lower().translate(NO_PUNCTUATION)).split())


def matches(text: str, answers: Sequence[str]) -> bool:
    """Match by the official rule. It looks for a substring, so `No` is found in `I don't know`."""
    said = normalised(text)
    return any(normalised(answer) in said for answer in answers)


def matches_whole_words(text: str, answers: Sequence[str]) -> bool:
    """Match at word boundaries. An answer that normalises to nothing, such as `A`, must be the whole reply."""
    said = normalised(text)
    return any(
        re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", said)
        if (wanted := normalised(answer))
        else text.lower().strip(" .") == answer.lower().strip(" .")
        for answer in answers
    )


def matches_exactly(text: str, answers: Sequence[str]) -> bool:
    return normalised(text) in map(normalised, answers)


def best_f1(text: str, answers: Sequence[str]) -> float:
    said = Counter(normalised(text).split())
    return max(_f1(said, Counter(normalised(answer).split())) for answer in answers)


def _f1(said: Counter[str], wanted: Counter[str]) -> float:
    shared = (said & wanted).total()
    if not shared:
        return 0.0
    precision = shared / said.total()
    recall = shared / wanted.total()
    return 2 * precision * recall / (precision + recall)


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
    budgets = {str(window): passage_budget(window) for window in (2048, 4096, FULL_WINDOW)}
    surviving = {key: sum(each.is_answered_in(each.within(n)) for each in questions) for key, n in budgets.items()}
    return {
        **source.described(),
        "rows": len(questions),
        "sources": dict(sorted(Counter(question.source for question in questions).items())),
        "labels": {"answerable_unaided": labels[True], "needs_retrieval": labels[False], "missing": labels[None]},
        "answer_in_any_passage": sum(question.is_answered_in(question.passages) for question in questions),
        "answer_within_budget": surviving,
    }
