"""Seeded long-context tasks in the manner of RULER (Hsieh et al. 2024), at any size."""

import re
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from random import Random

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


def one_needle(random: Random, size: int) -> Haystack:
    return _hide(random, size, distractors=False)


def several_keys(random: Random, size: int) -> Haystack:
    return _hide(random, size, distractors=True)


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
    "needle": one_needle,
    "keys": several_keys,
    "aggregation": aggregation,
}
