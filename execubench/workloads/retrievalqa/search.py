"""The search mode: the model may call one tool, once, and gets the row's passages whatever its query."""

from collections.abc import Iterator, Sequence

from execubench.engines.base import Generate
from execubench.schemas.request import ToolCall
from execubench.workloads.base import Session
from execubench.workloads.tools.calls import Call, ParsedCalls
from execubench.workloads.tools.offer import ToolChat
from execubench.workloads.tools.schema import Function, misfit, read_calls

SEARCH: Function = {
    "name": "search",
    "description": "Searches the web and private records, and returns passages. It can be used once.",
    "parameters": {
        "type": "object",
        "properties": {"query": {"type": "string", "description": "What to look for."}},
        "required": ["query"],
    },
}
ERROR = "Error: {reason}. Answer without searching again."
USUAL_CALL = '<tool_call>\n{{"name": "search", "arguments": {{"query": "{question}"}}}}\n</tool_call>'


def read_search(reply: str) -> ParsedCalls:
    """Read a reply's calls to the search tool.

    An answer such as `Titanic (1997)` is a call to Python's grammar, and is not taken for one here.
    """
    reading = read_calls(reply, [SEARCH])
    is_prose = all(call.positional and not call.arguments and call.name != SEARCH["name"] for call in reading.calls)
    return ParsedCalls(broken=reading.broken) if is_prose else reading


def hold_search(chat: ToolChat, passages: str, max_tokens: int, session: Session) -> None:
    """Hold a conversation with the search tool.

    Any attempt at a call gets a result, if only an error, and then one more reply.
    """
    first = session.ask(chat.ask(max_tokens), _recorded_calls)
    reading = read_search(first.reply)
    if first.status == "ok" and reading.attempted:
        results = list(_results(reading.calls, passages)) or [("search", ERROR.format(reason="the call is malformed"))]
        session.ask(chat.with_reply(first.reply).with_results(results).ask(max_tokens), _recorded_calls)


def after_search(chat: ToolChat, question: str, passages: str, max_tokens: int) -> Generate:
    """Return the second request as it will be, near enough to say whether the row fits the window."""
    return chat.with_reply(USUAL_CALL.format(question=question)).with_results([("search", passages)]).ask(max_tokens)


def _results(calls: Sequence[Call], passages: str) -> Iterator[tuple[str, str]]:
    searched = False
    for call in calls:
        reason = "only one search is allowed" if searched else misfit(call, [SEARCH])
        yield call.name, ERROR.format(reason=reason) if reason else passages
        searched = searched or not reason


def _recorded_calls(reply: str) -> list[ToolCall]:
    return [call.record() for call in read_search(reply).calls]
