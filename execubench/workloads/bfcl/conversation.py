"""A multi-turn conversation: the model calls, the simulators answer, until each turn is done."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any, Literal

from execubench.common.child import Channel
from execubench.schemas.request import Exchange
from execubench.schemas.workload import Row
from execubench.workloads.base import Session
from execubench.workloads.bfcl.data import GRADER_TIMEOUT_S, bfcl_process
from execubench.workloads.tools.calls import Call, ParsedCalls, recorded_calls
from execubench.workloads.tools.functions import ToolChat, names_of, read_calls

# BFCL's limit is 20, and it stops once a turn has passed that.
MAX_CALLING_STEPS = 21
MAX_RESULT_CHARACTERS = 20_000
ERROR = "Error during execution: {reason}."


@dataclass(frozen=True)
class Result:
    outcome: Literal["ran", "refused", "stopped"]
    text: str


@dataclass(frozen=True)
class Step:
    """One reply within a turn."""

    reading: ParsedCalls
    stopped: frozenset[int] = frozenset()
    """Which of its calls passed the time limit when the conversation was held."""


def hold_conversation(row: Row, chat: ToolChat, max_tokens: int, session: Session) -> None:
    """Hold a multi-turn conversation.

    A turn ends with a reply that has no call. A failed request or the step limit ends the conversation.
    """
    with bfcl_process() as simulators:
        for turn, question in enumerate(row.data["turns"]):
            chat = chat.with_question(question)
            results = list[Result]()
            for _ in range(MAX_CALLING_STEPS):
                notes = {"turn": turn, "outcomes": [result.outcome for result in results]}
                exchange = session.ask(chat.ask(max_tokens, notes), recorded_calls)
                if exchange.status != "ok":
                    return
                chat = chat.with_reply(exchange.reply)
                calls = read_calls(exchange.reply, row.data["functions"]).calls
                if not calls:
                    break
                results = [_simulate(call, row, simulators) for call in calls]
                chat = chat.with_results([(call.name, each.text) for call, each in zip(calls, results, strict=True)])
            else:
                return


def _simulate(call: Call, row: Row, simulators: Channel) -> Result:
    offered = names_of(row.data["functions"])
    if reason := refusal(call, offered):
        return Result("refused", ERROR.format(reason=reason))
    request = {"operation": "simulate", "scenario": row.data["scenario"], "call": admitted(call, offered)}
    text = simulators.call(request, GRADER_TIMEOUT_S)
    if text is None:
        return Result("stopped", ERROR.format(reason="the call took too long and was stopped"))
    return Result("ran", text[:MAX_RESULT_CHARACTERS])


def recorded_turns(row: Row, exchanges: Sequence[Exchange]) -> list[list[Step]]:
    """Return the steps of each turn that was reached, read back from the request records."""
    turns: dict[Any, list[Step]] = {}
    for exchange, outcomes in zip(exchanges, _outcomes(exchanges), strict=False):
        if exchange.status == "ok":
            stopped = frozenset(index for index, outcome in enumerate(outcomes) if outcome == "stopped")
            step = Step(read_calls(exchange.reply, row.data["functions"]), stopped)
            turns.setdefault(exchange.notes["turn"], []).append(step)
    return list(turns.values())


def _outcomes(exchanges: Sequence[Exchange]) -> Iterator[Any]:
    """Yield the outcomes of the calls.

    What came of a reply's calls is noted on the request that carries their results.
    """
    yield from (exchange.notes["outcomes"] for exchange in exchanges[1:])
    yield []


def refusal(call: Call, offered: Collection[str]) -> str | None:
    if call.name not in offered:
        return "there is no such function"
    if not all(name.isascii() and name.isidentifier() and not iskeyword(name) for name in call.arguments):
        return "an argument's name is not a plain word"
    return None if call.literal else "arguments must be literal values"


def admitted(call: Call, offered: Collection[str]) -> str | None:
    """Return the call written out afresh from its parts, so that none of the model's own syntax is left.

    This is the one gate between a model's text and BFCL's simulators, which pass what they get to ``eval``. None if
    the call is refused.
    """
    if refusal(call, offered):
        return None
    arguments = [*map(repr, call.positional), *(f"{name}={value!r}" for name, value in call.arguments.items())]
    return f"{call.name}({', '.join(arguments)})"
