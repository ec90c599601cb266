"""BFCL's checker for the calls of one reply."""

import ast
import sys
from collections import defaultdict
from functools import cache
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

from bfcl_eval.constants.enums import Language

MODEL = "execubench"


@cache
def _checker() -> Any:
    # The real registry imports every model's client, gigabytes in all. The checker asks it one thing: whether the
    # model was shown function names with their dots replaced.
    registry: Any = ModuleType("bfcl_eval.constants.model_config")
    registry.MODEL_CONFIG_MAPPING = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules[registry.__name__] = registry
    return import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")


def check(part: str, functions: list[Any], answers: list[Any], calls: str) -> dict[str, Any]:
    """Check a reply's calls.

    ``calls`` is a Python literal, since the checker tells tuples from lists and JSON does not.
    """
    decoded = ast.literal_eval(calls)
    error_type = _error_type(part, functions, answers, decoded)
    reorder = error_type is not None and "parallel" in part and len(decoded) == len(answers)
    return {"error_type": error_type, "any_order": _pair_up(functions, answers, decoded) if reorder else not error_type}


def _error_type(part: str, functions: list[Any], answers: list[Any], calls: list[Any]) -> str | None:
    try:
        result = _checker().ast_checker(functions, calls, answers, Language.PYTHON, part, MODEL)
    except (AttributeError, KeyError, OverflowError, TypeError):  # It trusts the shape of nested values.
        return "execubench:checker_failed"
    return None if result["valid"] else str(result["error_type"])


def _pair_up(functions: list[Any], answers: list[Any], calls: list[Any]) -> bool:
    """Say whether each answer can have a call of its own. The official checker gives each the first that fits."""
    fitting = [
        [index for index, call in enumerate(calls) if not _error_type("multiple", functions, [answer], [call])]
        for answer in answers
    ]
    taken_by: dict[int, int] = {}

    def place(answer: int, tried: set[int]) -> bool:
        for call in fitting[answer]:
            if call not in tried:
                tried.add(call)
                if call not in taken_by or place(taken_by[call], tried):
                    taken_by[call] = answer
                    return True
        return False

    return all(place(answer, set()) for answer in range(len(answers)))
