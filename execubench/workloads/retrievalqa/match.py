"""RetrievalQA's rules for comparing a reply with the accepted answers."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from execubench.workloads.reasoning import answer_of

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
ARTICLE = re.compile(r"\b(?:an?|the)\b")
# The authors' clean-up: a reply starts after the last assistant header, and end tokens are no part of it.
ASSISTANT_HEADER = re.compile(r"<\|im_start\|>assistant|<\|assistant\|>|Answer:\[/INST\]")
END_TOKEN = re.compile(r"</s>|<\|im_end\|>")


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
