"""BFCL's verdicts, with the steps that its runner takes before it calls a checker, and our own scores beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from execubench.common.child import Channel
from execubench.schemas.workload import Row
from execubench.workloads.base import Tally, Unscored, Verdict
from execubench.workloads.bfcl.conversation import Step, admitted
from execubench.workloads.bfcl.data import GRADER_TIMEOUT_S, IRRELEVANCE, MULTI_TURN, offered_functions
from execubench.workloads.tools.calls import Call, ParsedCalls
from execubench.workloads.tools.functions import names_of, validity

NO_REPLY = "execubench:no_reply"
# By a part of the error type. The first that fits counts.
ERRORS = {
    "no_reply": "The request failed.",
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

    ``reading`` is None if the request failed, which is wrong even where no call is the right answer.
    """
    irrelevant = row.data["part"] == IRRELEVANCE
    beside: dict[str, Tally | Unscored] = {
        "validity": validity([reading] if reading else [], offered_functions(row)),
        "decision_accuracy": Tally(reading is not None and reading.attempted != irrelevant),
    }
    if reading is None:
        own = {"attempted_calls": Unscored("No request succeeded.")} if irrelevant else {"accuracy_lenient": Tally(0)}
        return Graded(NO_REPLY, {**beside, **own})
    official = [call for call in reading.calls if not call.loose]
    if irrelevant:
        error_type = "irrelevance_error:decoder_success" if official else None
        return Graded(error_type, {**beside, "attempted_calls": Tally(reading.attempted)})
    checked = _check(row, official, grader)
    lenient = checked["any_order"] or _check(row, reading.calls, grader)["any_order"]
    error_type = "ast_decoder:decoder_failed" if reading.broken and not official else checked["error_type"]
    return Graded(error_type, {**beside, "accuracy_lenient": Tally(lenient)})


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
    tried = [any(step.reading.attempted for step in turn) for turn in turns]
    right = sum(attempted == bool(answer) for attempted, answer in zip(tried, answers, strict=False))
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
