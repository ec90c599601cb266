"""Where two arms' replies part."""

from collections.abc import Iterator, Sequence

from execubench.common.text import shared_length
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.comparison import TokenDifference
from execubench.store.raw import RawJob

Replies = dict[str, str]


def replies_of(jobs: Sequence[RawJob]) -> Replies:
    """Return the first reply of each row, since later turns have other prompts once one reply differs.

    The repetitions of a speed prompt count as one.
    """
    requests = (each for raw in jobs for each in raw.requests if each.phase == "measure" and each.status == "ok")
    return {
        f"{each.workload} {each.bucket} {each.row}": each.reply
        for each in requests
        if not each.step and not each.execution and (each.workload != "speed" or each.row == "0")
    }


def partings(a: Replies, b: Replies) -> Iterator[tuple[str, int]]:
    """Yield each row whose replies differ, with the characters that they share."""
    return ((row, shared_length(a[row], b[row])) for row in a if row in b and a[row] != b[row])


def first_difference(a: Replies, b: Replies, tokenizer: Tokenizer) -> TokenDifference | None:
    """Return the earliest difference of any row."""
    found = [
        TokenDifference(
            row=row, characters=characters, token=shared_length(tokenizer.encode(a[row]), tokenizer.encode(b[row]))
        )
        for row, characters in partings(a, b)
    ]
    return min(found, key=lambda each: each.token, default=None)
