"""BFCL, version 4 (the Berkeley Function Calling Leaderboard): five single-turn parts and one multi-turn.

Its verdicts are BFCL's, with the steps that its runner takes before it calls a checker. Our own scores stand beside
them. Replies that were made elsewhere are graded by the same rules.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from execubench.common.child import Channel
from execubench.engines.requests import Generate
from execubench.errors import ExecubenchError
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload
from execubench.workloads.bfcl.conversation import (
    ERROR,
    GRADER_TIMEOUT_S,
    IRRELEVANCE,
    JSON_TYPES,
    MAX_CALLING_STEPS,
    MAX_RESULT_CHARACTERS,
    MULTI_TURN,
    PARTS,
    Step,
    admitted,
    bfcl_process,
    hold_conversation,
    load_part,
    offered_functions,
    recorded_turns,
)
from execubench.workloads.selection import Selection, eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.tools.calls import (
    Call,
    ParsedCalls,
    UnreadableError,
    parse_expression,
    plain,
    python_call,
    read_literal,
    read_reply,
    recorded_calls,
)
from execubench.workloads.tools.functions import Offer, ToolChat, choose_offer, names_of, read_calls, validity
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Unscored, Verdict

NO_REPLY = "execubench:no_reply"
NO_ANSWER = "execubench:no_answer"
# By a part of the error type. The first that fits counts.
ERRORS = {
    "no_reply": "The request failed.",
    "no_answer": "The reply neither calls a function nor declines to.",
    "inference_error": "A request failed.",
    "checker_failed": "BFCL's checker could not judge the calls, which counts as wrong.",
    "decoder_success": "The reply calls a function, though none fits the question.",
    "ast_decoder": "The reply tries a call that can't be read.",
    "wrong_count": "The reply does not make the expected number of calls.",
    "wrong_func_name": "The reply calls another function.",
    "missing_required": "A call lacks an argument that the function requires.",
    "missing_optional": "A call leaves out an argument that the question gives.",
    "unexpected_param": "A call has an argument that the function or the answer does not have.",
    "cannot_find_match": "No call of the reply matches one of the expected calls.",
    "type_error": "An argument has the wrong type.",
    "value_error": "An argument has a wrong value.",
    "empty_turn": "In a turn that needs a call, the model makes none.",
    "force_terminated": "The model kept calling functions, and the conversation was ended.",
    "instance_state_mismatch": "After some turn, the simulated system is not as the expected calls leave it.",
    "execution_response_mismatch": "The calls of some turn do not give the results of the expected ones.",
}

MAX_TOKENS = 512

WRONG_FORMAT = "ast_decoder:decoder_wrong_output_format"
UNREADABLE_CALL = Call("", {}, literal=False)


@dataclass(frozen=True)
class Graded:
    error_type: str | None
    """In BFCL's words. None for a pass."""
    beside: Mapping[str, Tally | Unscored]

    @property
    def verdict(self) -> Verdict:
        return Verdict({"accuracy": Tally(self.error_type is None), **self.beside}, self.error_type)


def grade_single_turn(row: Row, reading: ParsedCalls | None, grader: Channel) -> Graded:
    """Grade one reply.

    ``reading`` is None if the request failed. That is wrong even where no call is the right answer, and so is a reply
    that ends in its reasoning.
    """
    irrelevant = row.data["part"] == IRRELEVANCE
    beside: dict[str, Tally | Unscored] = {
        "validity": validity([reading] if reading else [], offered_functions(row)),
        "decision_accuracy": Tally(reading is not None and _decides(reading, to_call=not irrelevant)),
    }
    if reading is None:
        own = {"attempted_calls": Unscored("No request succeeded.")} if irrelevant else {"accuracy_lenient": Tally(0)}
        return Graded(NO_REPLY, {**beside, **own})
    official = [call for call in reading.calls if not call.loose]
    if irrelevant:
        error_type = "irrelevance_error:decoder_success" if official else NO_ANSWER if reading.unanswered else None
        return Graded(error_type, {**beside, "attempted_calls": Tally(reading.attempted)})
    checked = _check(row, official, grader)
    lenient = checked["any_order"] or _check(row, reading.calls, grader)["any_order"]
    error_type = "ast_decoder:decoder_failed" if reading.broken and not official else checked["error_type"]
    return Graded(error_type, {**beside, "accuracy_lenient": Tally(lenient)})


def _decides(reading: ParsedCalls, *, to_call: bool) -> bool:
    return not reading.unanswered and reading.attempted == to_call


def _check(row: Row, calls: Sequence[Call], grader: Channel) -> Any:
    """Run BFCL's checker. Arguments without a name are dropped, as by BFCL's decoder."""
    request = {key: row.data[key] for key in ("part", "functions", "answers")}
    decoded = repr([{call.name: dict(call.arguments)} for call in calls])
    return grader.call({"operation": "check_calls", **request, "calls": decoded}, GRADER_TIMEOUT_S)


def grade_multi_turn(row: Row, turns: Sequence[Sequence[Step]], failed: bool, grader: Channel) -> Graded:
    """Grade a conversation.

    ``failed`` says that a request did. Turns that were never reached count as wrong decisions.
    """
    answers = row.data["answers"]
    right = sum(
        (any if answer else all)(_decides(step.reading, to_call=bool(answer)) for step in turn)
        for turn, answer in zip(turns, answers, strict=False)
    )
    beside = {
        "validity": validity([step.reading for turn in turns for step in turn], offered_functions(row)),
        "decision_accuracy": Tally(right, len(answers)),
    }
    if failed:
        return Graded("multi_turn:inference_error", beside)
    if len(turns) != len(answers):
        return Graded("multi_turn:force_terminated", beside)
    calls = [[_sources(step, row) for step in turn if step.reading.calls] for turn in turns]
    request = {"operation": "check_conversation", "scenario": row.data["scenario"], "turns": calls, "answers": answers}
    return Graded(grader.call(request, GRADER_TIMEOUT_S), beside)


def _sources(step: Step, row: Row) -> list[str | None]:
    offered = names_of(row.data["functions"])
    return [None if index in step.stopped else admitted(call, offered) for index, call in enumerate(step.reading.calls)]


def error_in_words(error_type: str) -> str:
    said = next((words for part, words in ERRORS.items() if part in error_type), "The calls are not the expected ones.")
    return f"{said} BFCL calls this {error_type}."


def expected_calls(row: Row) -> list[str]:
    answers = row.data["answers"]
    if row.data["part"] == IRRELEVANCE:
        return ["No call"]
    if row.data["part"] == MULTI_TURN:
        return [f"Turn {number}: {'; '.join(calls) or 'no call'}" for number, calls in enumerate(answers, 1)]
    return [_call(name, arguments) for answer in answers for name, arguments in answer.items()]


def _call(name: str, arguments: Mapping[str, Sequence[Any]]) -> str:
    """Write a call with every value that an argument may have. BFCL's empty text means that it may be left out."""
    choices = {
        key: ["(left out)" if each == "" else repr(each) for each in values] for key, values in arguments.items()
    }
    listed = ", ".join(f"{key}={' or '.join(values)}" for key, values in choices.items())
    return f"{name}({listed})"


class Bfcl(Workload):
    offline_grader = __name__
    scores = {
        "accuracy": ScoreDefinition("rows that BFCL's checker passes / rows"),
        "accuracy_lenient": ScoreDefinition(
            "rows that pass with loosely framed calls read too, and parallel calls paired in any order / rows"
        ),
        "validity": ScoreDefinition(
            "replies whose calls all parse, name an offered function and fit its types / replies that try a call"
        ),
        "decision_accuracy": ScoreDefinition("turns that try a call exactly when the reference has one / turns"),
        "attempted_calls": ScoreDefinition(
            "replies that try a call, readable or not, where no function fits / replies", better="lower"
        ),
    }
    settings = frozenset({"max_tokens", "tool_format"})
    parts = PARTS
    sizes = dict(zip(PARTS, [(400, 1), (200, 1), (200, 1), (200, 1), (240, 1), (200, 10)], strict=True))
    nominal_tokens = (2048, MAX_TOKENS)

    def generations(self, row: Row) -> int:
        """Allow time for each turn. A turn of the reference conversations has under two calls, and then a reply."""
        return 3 * len(row.data["turns"]) if row.data["part"] == MULTI_TURN else 1

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        offer = choose_offer(entry.tool_format, subject.require_template())
        chosen = entry.name.partition(":")[2]
        return workload_spec("bfcl", [_select(part, offer, entry, subject) for part in PARTS if chosen in ("", part)])

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        if row.data["part"] == MULTI_TURN:
            hold_conversation(row, _chat(row), bucket.max_tokens, session)
        else:
            session.ask(_opening(row, bucket), recorded_calls)

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        return Explanation(expected_calls(conversation.row), detail and error_in_words(detail))

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        with bfcl_process() as grader:
            return [_grade(conversation, grader).verdict for conversation in conversations]


def _select(name: str, offer: Offer, entry: WorkloadEntry, subject: Subject) -> Selection:
    part = load_part(name)
    loop = [MAX_CALLING_STEPS, MAX_RESULT_CHARACTERS, ERROR] if name == MULTI_TURN else None
    method = [offer.method, JSON_TYPES, loop]
    bucket = new_bucket(offer.bucket_name(name), entry.max_tokens or MAX_TOKENS, method, part.identity)
    rows = [
        Row(id=row.id, bucket=bucket.name, data={**row.data, "offer": asdict(offer)})
        for row in first_rows(part.rows, entry.rows, subject.seed)
    ]
    return eligible(bucket, rows, _opening, subject)


def _chat(row: Row) -> ToolChat:
    return ToolChat(Offer(**row.data["offer"]), offered_functions(row))


def _opening(row: Row, bucket: Bucket) -> Generate:
    return _chat(row).with_question(row.data["turns"][0]).ask(bucket.max_tokens)


def _grade(conversation: Conversation, grader: Channel) -> Graded:
    row = conversation.row
    exchanges = conversation.exchanges
    if row.data["part"] == MULTI_TURN:
        failed = not exchanges or any(exchange.status != "ok" for exchange in exchanges)
        return grade_multi_turn(row, recorded_turns(row, exchanges), failed, grader)
    reply = conversation.reply()
    return grade_single_turn(row, None if reply is None else read_calls(reply, row.data["functions"]), grader)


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
        # No tag in an argument is the reply's own.
        reading = read_reply(json.dumps(calls).replace("<", r"\u003c").replace("/", r"\u002f"))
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
