"""BFCL's parts as rows, and a multi-turn conversation: the model calls and the simulators answer, turn by turn."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from keyword import iskeyword
from typing import Any, Literal

from execubench.common.child import Channel
from execubench.environments import grader_process
from execubench.schemas.request import Exchange
from execubench.schemas.workload import DatasetIdentity, Row
from execubench.workloads.base import Session
from execubench.workloads.replies import whole_reply
from execubench.workloads.tools.calls import Call, ParsedCalls, recorded_calls
from execubench.workloads.tools.functions import Function, ToolChat, names_of, read_calls

IRRELEVANCE = "irrelevance"
MULTI_TURN = "multi_turn_base"
PARTS = ("simple_python", "multiple", "parallel", "parallel_multiple", IRRELEVANCE, MULTI_TURN)
# The grader limits processor time itself. This only ends the wait for one that is stuck.
GRADER_TIMEOUT_S = 600
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}

# BFCL's limit is 20, and it stops once a turn has passed that.
MAX_CALLING_STEPS = 21
MAX_RESULT_CHARACTERS = 20_000
ERROR = "Error during execution: {reason}."


@dataclass(frozen=True)
class Category:
    identity: DatasetIdentity
    rows: list[Row]


def bfcl_process() -> AbstractContextManager[Channel]:
    return grader_process("execubench.isolated.graders.bfcl")


@cache
def load_part(part: str) -> Category:
    with bfcl_process() as grader:
        loaded = grader.call({"operation": "load", "part": part}, GRADER_TIMEOUT_S)
    origin = f"the bfcl-eval {loaded['version']} wheel, BFCL_v4_{part}"
    identity = DatasetIdentity(name=f"bfcl:{part}", sha256=loaded["sha256"], origin=origin, licence="Apache-2.0")
    return Category(identity, [_row(part, record) for record in loaded["rows"]])


def _row(part: str, record: Mapping[str, Any]) -> Row:
    data = {
        "part": part,
        "turns": [message["content"] for (message,) in record["question"]],
        # A multi-turn function also describes its response, which would nearly double the prompt.
        "functions": [{key: each[key] for key in ("name", "description", "parameters")} for each in record["function"]],
        "answers": record["ground_truth"],
    }
    if part == MULTI_TURN:
        data["scenario"] = {key: record[key] for key in ("id", "initial_config", "involved_classes")}
    return Row(id=record["id"], bucket=part, data=data)


def offered_functions(row: Row) -> list[Function]:
    """Return a row's functions as a model is offered them.

    A row keeps BFCL's own type names for the checker. Models are trained on JSON Schema's.
    """
    return [{**function, "parameters": _json_schema(function["parameters"])} for function in row.data["functions"]]


def _json_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    converted = dict(schema)
    if "type" in schema:
        converted["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        converted["properties"] = {name: _json_schema(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        converted["items"] = _json_schema(schema["items"])
    return converted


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
                reply = whole_reply(exchange)
                chat = chat.with_reply(reply)
                calls = read_calls(reply, row.data["functions"]).calls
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
    # What came of a reply's calls is noted on the request that carries their results.
    noted: list[Any] = [*(exchange.notes["outcomes"] for exchange in exchanges[1:]), []]
    for exchange, outcomes in zip(exchanges, noted, strict=False):
        if exchange.status == "ok":
            stopped = frozenset(index for index, outcome in enumerate(outcomes) if outcome == "stopped")
            step = Step(read_calls(whole_reply(exchange), row.data["functions"]), stopped)
            turns.setdefault(exchange.notes["turn"], []).append(step)
    return list(turns.values())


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
