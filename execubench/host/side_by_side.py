"""One model's text under two runtimes, piece by piece."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from execubench.engines.base import Ask
from execubench.host.local import local_model
from execubench.schemas.plan import ModelEntry
from execubench.schemas.protocol import Protocol
from execubench.workloads.base import user

PROMPTS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "A baker sells 12 loaves at 3 coins each and buys flour for 9 coins. How many coins are left? Think step by step.",
    "Translate into French: The café opens at dawn.",
    "Write a Python function that reverses a list.",
)


def side_by_side(
    entry: ModelEntry,
    versions: Sequence[str],
    prompts: Sequence[str],
    max_tokens: int,
    threads: int | None,
    store: Path,
) -> dict[str, Any]:
    prompts, runtimes, pieces = prompts or PROMPTS, [], []
    for version in versions:
        with local_model(entry, version, threads, store=store) as local:
            asks = [Ask([user(each)] if local.model.files.chat_template else each, max_tokens) for each in prompts]
            pieces.append([local.client.pieces(ask, Protocol().request_timeout_s) for ask in asks])
            runtimes.append(local.runtime.model_dump(exclude_none=True))
    replies = [
        {"prompt": prompt, "first_difference": _first(a, b), "a": a, "b": b}
        for prompt, a, b in zip(prompts, *pieces, strict=True)
    ]
    model = local.model.identity.model_dump(exclude={"memory"}, exclude_none=True)
    identical = sum(each["first_difference"] is None for each in replies)
    return {"model": model, "a": runtimes[0], "b": runtimes[1], "identical": identical, "replies": replies}


def _first(a: Sequence[str], b: Sequence[str]) -> int | None:
    return next((index for index, (x, y) in enumerate(zip_longest(a, b)) if x != y), None)


def described(found: dict[str, Any]) -> str:
    lines = []
    for each in found["replies"]:
        at = each["first_difference"]
        lines.append(f"> {each['prompt']}")
        lines.append(f"  both, {len(each['a'][:at])} pieces: {''.join(each['a'][:at])!r}")
        for side in "ab" if at is not None else "":
            lines.append(f"  {found[side]['executorch']} goes on: {' '.join(map(repr, each[side][at:]))}")
    return "\n".join([*lines, f"{found['identical']} of {len(found['replies'])} replies are identical."])
