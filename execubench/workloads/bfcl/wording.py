"""BFCL's answers and error types in words, for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from execubench.schemas.workload import Row
from execubench.workloads.bfcl.data import IRRELEVANCE, MULTI_TURN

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
