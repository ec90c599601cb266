"""RetrievalQA's scores. Those of the context and search modes lean on the same row's closed-book result."""

from collections.abc import Sequence

from execubench.workloads.base import Conversation, Tally, Unscored, Verdict
from execubench.workloads.retrievalqa.data import LABEL
from execubench.workloads.retrievalqa.match import best_f1, cleaned, matches, matches_exactly, matches_whole_words
from execubench.workloads.retrievalqa.search import SEARCH, read_search
from execubench.workloads.tools.schema import validity

CLOSED_BOOK, CONTEXT, WITH_SEARCH = MODES = ("closed-book", "context", "search")
NO_BASELINE = Unscored("The closed-book mode did not run on these rows.")
NO_LABEL = Unscored(f"The dataset file has no answerability label ({LABEL}).")

Scores = dict[str, Tally | Unscored]


def grade_modes(conversations: Sequence[Conversation]) -> list[Verdict]:
    known = {each.row.id: _is_right(each) for each in conversations if each.row.data["mode"] == CLOSED_BOOK}
    return [_verdict(each, known.get(each.row.id)) for each in conversations]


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

    The decision is right when the model searches exactly where it needs to. A failed request decides wrongly.
    """
    reply = conversation.reply()
    label = conversation.row.data["answerable_unaided"]
    readings = [] if reply is None else [read_search(reply)]
    searched = readings[0].attempted if readings else None
    return {
        "search_rate": Unscored("No request succeeded.") if searched is None else Tally(searched),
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
