"""Grades BFCL replies that were made anywhere, and counts the dataset."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from execubench.common.child import Channel
from execubench.errors import ExecubenchError
from execubench.schemas.workload import Row
from execubench.workloads.base import Tally
from execubench.workloads.bfcl.conversation import Step
from execubench.workloads.bfcl.data import MULTI_TURN, PARTS, bfcl_process, load_part
from execubench.workloads.bfcl.grading import Graded, grade_multi_turn, grade_single_turn
from execubench.workloads.tools.calls import Call, ParsedCalls, python_call, read_reply
from execubench.workloads.tools.functions import read_calls
from execubench.workloads.tools.literals import UnreadableError, parse_expression, plain, read_literal

WRONG_FORMAT = "ast_decoder:decoder_wrong_output_format"
UNREADABLE_CALL = Call("", {}, literal=False)


class _MalformedError(ValueError):
    pass


def grade_replies(lines: Sequence[Mapping[str, Any]], data_dir: Path | None) -> list[dict[str, Any]]:
    """Grade from ``decoded_repr`` or ``decoded`` where a line has either key, and else from its raw ``response``."""
    rows = {row.id: row for part in PARTS for row in load_part(part).rows}
    for line in lines:
        if not isinstance(line.get("id"), str) or line["id"] not in rows:
            raise ExecubenchError(f"BFCL has no row {line.get('id')!r}. An id reads like simple_python_0.")
    with bfcl_process() as grader:
        return [_result(line, rows[line["id"]], grader) for line in lines]


def _result(line: Mapping[str, Any], row: Row, grader: Channel) -> dict[str, Any]:
    try:
        if not {"response", "decoded", "decoded_repr"} & line.keys():
            raise _MalformedError("it has no `response`")
        graded = (_multi_turn if row.data["part"] == MULTI_TURN else _single_turn)(line, row, grader)
    except _MalformedError as error:
        raise ExecubenchError(f"The line for {row.id} can't be graded: {error}. Fix it.") from None
    extra = {name: each.hits / each.of if isinstance(each, Tally) else None for name, each in graded.beside.items()}
    return {"verdict": {"valid": graded.error_type is None, "error_type": graded.error_type}, "extra": extra}


def _is_decoded(line: Mapping[str, Any]) -> bool:
    return "decoded" in line or "decoded_repr" in line


def _decoded(line: Mapping[str, Any]) -> Any:
    if line.get("decoded_repr") is None:
        return line.get("decoded")
    try:
        return read_literal(str(line["decoded_repr"]))
    except UnreadableError as error:
        raise _MalformedError(f"`decoded_repr` must be a Python literal, and {error}") from None


def _single_turn(line: Mapping[str, Any], row: Row, grader: Channel) -> Graded:
    if not _is_decoded(line):
        return grade_single_turn(row, _read_response(line["response"], row), grader)
    decoded = _decoded(line)
    reading = _read_decoded(decoded)
    graded = grade_single_turn(row, reading, grader)
    error_type = WRONG_FORMAT if graded.error_type and reading.broken and decoded is not None else graded.error_type
    if not isinstance(line.get("response"), str):
        return Graded(error_type, graded.beside)
    # A decoder hides the calls that it failed on, so our own figures come from the text.
    return Graded(error_type, grade_single_turn(row, _read_response(line["response"], row), grader).beside)


def _read_decoded(decoded: Any) -> ParsedCalls:
    """Read calls that are already decoded. BFCL's form is a list of ``{name: arguments}``."""
    try:
        plain(decoded)
    except UnreadableError:
        return ParsedCalls(broken=True)
    if not isinstance(decoded, list) or not all(isinstance(each, dict) and len(each) == 1 for each in decoded):
        return ParsedCalls(broken=True)
    pairs = [pair for each in decoded for pair in each.items()]
    if not all(isinstance(arguments, dict) for _, arguments in pairs):
        return ParsedCalls(broken=True)
    return ParsedCalls(tuple(Call(name, arguments) for name, arguments in pairs))


def _read_response(response: Any, row: Row) -> ParsedCalls:
    """Read raw text, or calls that a server has parsed, which BFCL stores as ``[{name: arguments as JSON text}]``."""
    if isinstance(response, list) and all(isinstance(each, dict) for each in response):
        calls = [{"name": name, "arguments": given} for each in response for name, given in each.items()]
        reading = read_reply(json.dumps(calls).replace("<", r"\u003c"))  # No tag in an argument is the reply's own.
        return ParsedCalls(tuple(Call(call.name, call.arguments) for call in reading.calls), reading.broken)
    if not isinstance(response, str):
        raise _MalformedError("a reply in `response` must be text")
    return read_calls(response, row.data["functions"])


def _multi_turn(line: Mapping[str, Any], row: Row, grader: Channel) -> Graded:
    decoded = _is_decoded(line)
    turns = _decoded(line) if decoded else line["response"]
    if turns is None or isinstance(turns, str):  # BFCL stores the error of a failed conversation in its place.
        return grade_multi_turn(row, [], True, grader)
    if not isinstance(turns, list) or not all(isinstance(turn, list) for turn in turns):
        raise _MalformedError("a conversation must be a list of turns, each a list of steps")
    steps = [[Step(_read_sources(step) if decoded else _read_response(step, row)) for step in turn] for turn in turns]
    return grade_multi_turn(row, steps, False, grader)


def _read_sources(step: Any) -> ParsedCalls:
    if not isinstance(step, list) or not all(isinstance(source, str) for source in step):
        raise _MalformedError("a decoded step must be a list of calls as text")
    return ParsedCalls(tuple(map(_read_source, step)))


def _read_source(source: str) -> Call:
    try:
        return python_call(parse_expression(source))
    except UnreadableError:
        return UNREADABLE_CALL


def dataset_stats(data_dir: Path | None) -> dict[str, Any]:
    parts = {name: load_part(name) for name in PARTS}
    conversations = [row.data for row in parts[MULTI_TURN].rows]
    turns, tools = ([len(data[key]) for data in conversations] for key in ("turns", "functions"))
    return {
        "rows": sum(len(part.rows) for part in parts.values()),
        "parts": {name: {"rows": len(part.rows), "sha256": part.identity.sha256} for name, part in parts.items()},
        "multi_turn": {
            "turns": sum(turns),
            "turns_per_row": {"min": min(turns), "max": max(turns)},
            "functions_per_row": {"min": min(tools), "max": max(tools)},
            "simulators": len({name for data in conversations for name in data["scenario"]["involved_classes"]}),
        },
    }
