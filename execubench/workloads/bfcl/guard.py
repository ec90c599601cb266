"""The one gate between a model's text and BFCL's simulators, which pass what they get to ``eval``."""

from collections.abc import Collection
from keyword import iskeyword

from execubench.workloads.tools.calls import Call


def refusal(call: Call, offered: Collection[str]) -> str | None:
    if call.name not in offered:
        return "there is no such function"
    if not all(name.isascii() and name.isidentifier() and not iskeyword(name) for name in call.arguments):
        return "an argument's name is not a plain word"
    return None if call.literal else "arguments must be literal values"


def admitted(call: Call, offered: Collection[str]) -> str | None:
    """Return the call written out afresh from its parts, so that none of the model's own syntax is left.

    None if refused.
    """
    if refusal(call, offered):
        return None
    arguments = [*map(repr, call.positional), *(f"{name}={value!r}" for name, value in call.arguments.items())]
    return f"{call.name}({', '.join(arguments)})"
