"""One model's text under two runtimes, piece by piece."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from execubench.common.text import shared_length
from execubench.engines.base import Generate
from execubench.engines.builtin.toolchain import runner_pins
from execubench.host.local import LocalModel
from execubench.schemas.protocol import Protocol
from execubench.workloads.base import user

PROMPTS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "A baker sells 12 loaves at 3 coins each and buys flour for 9 coins. How many coins are left? Think step by step.",
    "Translate into French: The café opens at dawn.",
    "Write a Python function that reverses a list.",
)


def common_engine(versions: Sequence[str]) -> str | None:
    """Return the engine to name so that all versions get the same one. None if the default will do."""
    return None if set(versions) <= runner_pins().wheels.keys() else "python"


def side_by_side(
    load: Callable[[str], AbstractContextManager[LocalModel]],
    versions: Sequence[str],
    prompts: Sequence[str],
    max_tokens: int,
) -> dict[str, Any]:
    prompts = prompts or PROMPTS
    runtimes = []
    pieces = []
    for version in versions:
        with load(version) as local:
            asks = [Generate([user(each)] if local.model.files.chat_template else each, max_tokens) for each in prompts]
            pieces.append([local.client.pieces(ask, Protocol().request_timeout_s) for ask in asks])
            runtimes.append(local.runtime.model_dump(exclude_none=True))
    replies = [
        {"prompt": prompt, "first_difference": None if a == b else shared_length(a, b), "a": a, "b": b}
        for prompt, a, b in zip(prompts, *pieces, strict=True)
    ]
    model = local.model.identity.model_dump(exclude={"memory"}, exclude_none=True)
    identical = sum(each["first_difference"] is None for each in replies)
    return {"model": model, "a": runtimes[0], "b": runtimes[1], "identical": identical, "replies": replies}


def described(found: dict[str, Any]) -> str:
    lines = []
    for each in found["replies"]:
        at = each["first_difference"]
        lines.append(f"> {each['prompt']}")
        lines.append(f"  both, {len(each['a'][:at])} pieces: {''.join(each['a'][:at])!r}")
        for side in "ab" if at is not None else "":
            lines.append(f"  {found[side]['executorch']} goes on: {' '.join(map(repr, each[side][at:]))}")
    return "\n".join([*lines, f"{found['identical']} of {len(found['replies'])} replies are identical."])
