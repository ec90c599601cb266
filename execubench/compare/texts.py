"""Where two arms' replies part."""

from collections.abc import Iterator, Sequence

from execubench.models.tokenizer import Tokenizer
from execubench.schemas.comparison import TokenDifference
from execubench.store.raw import RawJob

Replies = dict[str, str]


def replies_of(jobs: Sequence[RawJob]) -> Replies:
    """The first reply of each row, since later turns have other prompts once one reply differs."""
    requests = (each for raw in jobs for each in raw.requests if each.phase == "measure" and each.status == "ok")
    return {
        f"{each.workload} {each.bucket} {each.row}": each.reply
        for each in requests
        if not each.step and not each.execution
    }


def partings(a: Replies, b: Replies) -> Iterator[tuple[str, int]]:
    """Each row whose replies differ, with the characters that they share."""
    return ((row, _shared(a[row], b[row])) for row in a if row in b and a[row] != b[row])


def first_difference(a: Replies, b: Replies, tokenizer: Tokenizer) -> TokenDifference | None:
    """The earliest of any row."""
    found = [
        TokenDifference(
            row=row, characters=characters, token=_shared(tokenizer.encode(a[row]), tokenizer.encode(b[row]))
        )
        for row, characters in partings(a, b)
    ]
    return min(found, key=lambda each: each.token, default=None)


def _shared(a: Sequence[object], b: Sequence[object]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
