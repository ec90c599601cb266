"""Whether a model still finds and counts things when its window is a quarter, half or nearly full.

The tasks are seeded, and in the manner of RULER (Hsieh et al. 2024).
"""

import re
from bisect import bisect, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from random import Random

from execubench.engines.requests import Generate
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.workloads.base import ChatWorkload, Subject, require_at_most, user
from execubench.workloads.replies import answer_of
from execubench.workloads.selection import Selection, new_bucket, not_applicable, workload_spec
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Verdict

PERCENTS = (25, 50, 90)
MAX_TOKENS = {"needle": 128, "keys": 128, "aggregation": 50}
ROWS = 5
MIN_SIZE = 4
MAX_ROWS = 1000
FILLER = (
    "The tide comes in.",
    "Gulls circle the harbour.",
    "A bell rings on the quay.",
    "The boats rock at their moorings.",
    "The tide goes out.",
)
CONSONANTS = "bdfgklmnprstvz"
VOWELS = "aeiou"
RARE_WORDS = 200


@dataclass(frozen=True)
class Haystack:
    prompt: str
    expected: list[str]


# Only Random.random() is used: it alone gives the same sequence in every Python version.
def _below(random: Random, bound: int) -> int:
    return int(random.random() * bound)


def _words(random: Random, count: int) -> list[str]:
    """Make distinct made-up words of one length, so that none is part of another."""
    words: dict[str, None] = {}
    while len(words) < count:
        words["".join(letters[_below(random, len(letters))] for letters in (CONSONANTS, VOWELS) * 3)] = None
    return list(words)


def _code(random: Random) -> str:
    return str(1_000_000 + _below(random, 9_000_000))


def _fact(key: str, code: str) -> str:
    return f"The access code for {key} is {code}."


def _hide(random: Random, size: int, distractors: bool) -> Haystack:
    depth = random.random()
    code = _code(random)
    key, *others = _words(random, 1 + size if distractors else 1)
    lines = [_fact(other, _code(random)) for other in others] or [FILLER[i % len(FILLER)] for i in range(size)]
    lines.insert(int(depth * (size + 1)), _fact(key, code))
    return Haystack(f"Read this text.\n\n{' '.join(lines)}\n\nWhat is the access code for {key}?", [code])


def aggregation(random: Random, size: int) -> Haystack:
    """Make a list of words to count.

    Three words make up a twelfth, a sixteenth and a twenty-fourth of the list, and every other is rarer.
    """
    frequent_and_rare = _words(random, 3 + RARE_WORDS)
    frequent = frequent_and_rare[:3]
    rare = frequent_and_rare[3:]
    counts = [size // share + 2 for share in (12, 16, 24)]
    ends = list(accumulate(counts))
    words = [frequent[bisect(ends, i)] if i < ends[-1] else rare[i % RARE_WORDS] for i in range(size + 6)]
    listed = " ".join(sorted(words, key=lambda _: random.random()))
    return Haystack(f"Read this list.\n\n{listed}\n\nWhich three words occur most often in the list?", frequent)


def found(task: Haystack, answer: str) -> int:
    """Count the right answers in a reply.

    Only the first candidates that a reply names count, so that copying the haystack is no better than a guess.
    """
    haystack = re.findall(r"\w+", task.prompt.split("\n\n")[1])
    candidates = {word for word in haystack if word.isdigit() == task.expected[0].isdigit()}
    named = dict.fromkeys(word for word in re.findall(r"\w+", answer.lower()) if word in candidates)
    return len(set(list(named)[: len(task.expected)]) & set(task.expected))


TASKS: dict[str, Callable[[Random, int], Haystack]] = {
    "needle": partial(_hide, distractors=False),
    "keys": partial(_hide, distractors=True),
    "aggregation": aggregation,
}


class LongContext(ChatWorkload):
    scores = {
        "accuracy": ScoreDefinition(
            "expected strings among the first candidates that the replies name / expected strings"
        )
    }
    parts = tuple(TASKS)

    def check_size(self, entry: WorkloadEntry) -> None:
        require_at_most(entry.rows or 0, MAX_ROWS, "rows of long-context")

    def nominal_rows(self, entry: WorkloadEntry) -> int:
        return len(_shapes(entry)) * (entry.rows or ROWS)

    def nominal_generations(self, entry: WorkloadEntry) -> int:
        return self.nominal_rows(entry)

    def outline(self, entry: WorkloadEntry, window: int) -> list[tuple[int, int]]:
        shapes = [(window * percent // 100, entry.max_tokens or MAX_TOKENS[task]) for task, percent in _shapes(entry)]
        return shapes * (entry.rows or ROWS)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        selections = [_select(task, percent, entry, subject) for task, percent in _shapes(entry)]
        return workload_spec("long-context", selections)

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        return Explanation(conversation.row.data["expected"], "The reply lacks some of what was asked for.")

    def verdict(self, conversation: Conversation) -> Verdict:
        task = Haystack(**conversation.row.data)
        hits = found(task, answer_of(conversation.reply() or ""))
        return Verdict({"accuracy": Tally(hits, len(task.expected))}, f"expected {', '.join(task.expected)}")


def _shapes(entry: WorkloadEntry) -> list[tuple[str, int]]:
    part = entry.name.partition(":")[2]
    return [(task, percent) for percent in PERCENTS for task in TASKS if part in ("", task)]


def _select(task: str, percent: int, entry: WorkloadEntry, subject: Subject) -> Selection:
    cap = entry.max_tokens or MAX_TOKENS[task]
    budget = min(subject.window * percent // 100, subject.window - cap)
    wording = TASKS[task](Random(0), 64).prompt
    bucket = new_bucket(f"{task}-{percent}", cap, [wording, budget])
    rows = []
    for index in range(entry.rows or ROWS):
        made = _largest(task, f"{subject.seed}:{bucket.name}:{index}", budget, subject)
        if made is None:
            return not_applicable(bucket, f"The task does not fit {percent}% of the window of {subject.window}.")
        rows.append(Row(id=str(index), bucket=bucket.name, data={"prompt": made.prompt, "expected": made.expected}))
    return Selection(bucket, rows)


def _largest(task: str, seed: str, budget: int, subject: Subject) -> Haystack | None:
    """Return the largest haystack whose rendered prompt stays within ``budget`` tokens."""

    def make(size: int) -> Haystack:
        return TASKS[task](Random(seed), size)

    def tokens(size: int) -> int:
        return subject.prompt_tokens(Generate([user(make(size).prompt)], 1))

    too_large = MIN_SIZE
    while tokens(too_large) <= budget:
        too_large *= 2
    sizes = range(max(MIN_SIZE, too_large // 2), too_large)
    return make(sizes[bisect_right(sizes, budget, lo=1, key=tokens) - 1]) if sizes else None
